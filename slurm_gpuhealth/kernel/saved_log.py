"""Kernel records from a saved log: dmesg, journalctl, syslog, raw kmsg or Fabric Manager's log."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import dropwhile, takewhile
from typing import Optional

from slurm_gpuhealth.kernel import fabric_manager
from slurm_gpuhealth.kernel.events import kernel_events
from slurm_gpuhealth.kernel.journal import as_lines
from slurm_gpuhealth.kernel.kmsg import FIRST_USER_PRIORITY, MAX_RECORD_BYTES, unescape
from slurm_gpuhealth.kernel.prefilter import KEYWORDS
from slurm_gpuhealth.kernel.storms import fold_storms, likely_in
from slurm_gpuhealth.model.kernel import KernelEvent, KernelRecord

# Dates are known by their digits alone, so that every locale reads the same.
_STAMP = rb"\[(?=[^\]\n]{0,48}\d[.:]\d\d)[^\]\n]{1,64}\]:?"
_ISO_DATE = rb"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d"
_ZONE = rb"(?:Z|[+-]\d\d:?\d\d)"
# A syslog header: a date in a few words, a time of day, and then the host. It is this strict so
# that "kernel:" inside a message, where a user may have put it, is never taken for the tag.
_HEADER = (
    rb"(?:[^\s:'\[]{1,24}[ \t]{1,4}){0,5}(?:[\d-]{10}T)?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?%s?[ \t]{1,4}"
    rb"(?:[\w.<>+-]{1,255}[ \t]{1,4}){0,3}" % _ZONE
)
_HOST = rb"[\w.-]{1,255}\ "
_FORMS = rb"""
    (?P<kmsg>\d{1,4}),(?P<sequence>\d{1,20}),\d{1,20}(?:,[^;\n]{0,128})?;
  | (?:<(?P<priority>\d{1,4})>)?
    (?: %(stamp)s (?:\ %(host)s (?:kernel:|(?P<process>[^\s\[]{1,64}\[\d{1,10}\]:\ (?!segfault))))?
      | %(iso)s,\d{1,9}%(zone)s?(?!\S)(?!\ %(host)s kernel:)         # dmesg --time-format iso
      | (?P<facility>[a-z0-9]{3,8})\ {0,8}:\ {0,8}                   # dmesg -x, Talos
        (?:emerg|alert|crit|err|error|warn|warning|notice|info|debug)\ {0,8}:
        (?:\ {1,8}%(iso)s[,.]\d{1,9}%(zone)s)?
      | 1\ \S{1,40}\ \S{1,255}\ (?P<program>\S{1,48})\ (?:-|\d{1,10})\ \S{1,32}
        \ (?:-|(?:\[[^\]\n]{0,512}\]){1,8})(?!\S)                    # RFC 5424
      | %(header)s kernel(?:\[0?\])?:                                # syslog, journalctl
      | (?:\d{9,11}\.\d{1,9}\ )?(?:%(host)s)?kernel:                 # the same with no date
      | %(header)s (?=NVRM:\ )                                       # the same with no tag
      | \d{1,9}\.\d{6}\]?(?=\ )                                      # a stamp that lost a bracket
      | %(header)s (?<!:\d\d\ )(?<!Z\ )(?P<tag>[^\s:]{1,64}):\       # the line of another program
      | %(iso)s(?:\.\d{1,9})?%(zone)s?
      | (?<=\d>)
    )
    (?:\ {0,8}%(stamp)s){0,2}(?:\[\ {0,8}[TC]\d{1,10}\])?
""" % {b"iso": _ISO_DATE, b"zone": _ZONE, b"stamp": _STAMP, b"header": _HEADER, b"host": _HOST}
# Quoting, and the label that clush, pdsh, grep or Talos puts first.
_MARGIN = rb"[ \t>]{0,128}(?![ \t>])"
_LABEL = rb"(?:[\w./-]{1,128}:(?:\d{1,10}:)?\ ?)??"
_PREFIX = re.compile(_MARGIN + _LABEL + rb"(?:" + _FORMS + rb")", re.VERBOSE)
_TIME = re.compile(rb"(" + _ISO_DATE + rb")(?:[.,]\d{1,9})?(" + _ZONE + rb")")
_INDENT = (b" ", b"\t")
_KMSG_METADATA = (b" SUBSYSTEM=", b" DEVICE=")
_MAX_RECORD_LINES = 16
_DRIVERS_LINE = re.compile(rb"[a-z][\w-]{1,32}(?: \S{1,32})?: ")  # as `dmesg -t` shows it
# What only the kernel's lines have. Other logs have a date and a host too.
_KERNELS_OWN = re.compile(
    rb"kernel(?:\[0?\])?: | kernel - |NVRM: |Linux version \d"
    rb"|kern ?: |\[[ +\d]{1,12}\.\d{6}\]|:\d\d \d{4}\] |:\d\d,\d{6}[+-]|\d,\d{1,20},[-+c][,;]"
)
_KERNELS_WORDS = (b"kernel: ", b"NVRM: ")
_FABRIC_MANAGERS_WORDS = (b"] [tid ", b"nv-fabricmanager[")
_SAMPLE_BYTES = 1 << 16
_FABRIC_MANAGER = re.compile(rb"(?:nv-fabricmanager|nvidia-fabricmanager-start\.sh)\[\d+\]")
_NEEDLES = [keyword.encode() for keyword in (*KEYWORDS, *fabric_manager.KEYWORDS)]


class SavedLog:
    """A saved log's text, as blocks of whole records. It can be read once."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        # These are known once it has been read.
        self.has_kernel_records = False
        self.has_records = False  # of the kernel or of Fabric Manager
        self.foreign = False  # it has text, but in no form of log that we read

    def __iter__(self) -> Iterator[bytes]:
        is_log = False
        for block in _whole_records(as_lines(self._blocks)):
            sample = block[:_SAMPLE_BYTES]
            if not self.has_kernel_records:
                self.has_kernel_records = bool(_KERNELS_OWN.search(sample)) or any(
                    words in block for words in _KERNELS_WORDS
                )
                self.has_records |= self.has_kernel_records or any(
                    words in block for words in _FABRIC_MANAGERS_WORDS
                )
            if not is_log and sample.strip():
                is_log = self.has_records or _looks_like_a_log(sample)
                self.foreign = not is_log
            yield block

    def events(self) -> list[KernelEvent]:
        """Return the events of all the boots that it holds."""
        events = kernel_events(records_in(self))
        if events:
            self.has_records, self.foreign = True, False
        return events


def records_in(blocks: Iterable[bytes]) -> Iterator[KernelRecord]:
    """Yield the records of a SavedLog's blocks that may matter, in order.

    A storm comes as its first record, with `repeats`. A record has a time, in whole seconds,
    only where the log gives a date and a time zone.
    """
    for block in blocks:
        lines = block.split(b"\n")
        present = likely_in(lines, _NEEDLES)
        if present:
            yield from _records(lines, present)


def record_text(line: bytes) -> bytes:
    """Return a line without its prefix, or nothing if the kernel did not write it."""
    prefix = _PREFIX.match(line)
    if prefix is None:
        return line.lstrip(b" \t>")
    return line[prefix.end() :].lstrip() if _is_from_kernel(prefix) else b""


def _looks_like_a_log(sample: bytes) -> bool:
    if b"-- No entries --" in sample or any(needle in sample for needle in _NEEDLES):
        return True
    lines = sample.split(b"\n", 200)[:200]
    return any(_PREFIX.match(line) or _DRIVERS_LINE.match(line) for line in lines)


def _whole_records(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield blocks that end with a newline, and keep each record's lines together."""
    held = b""
    inside_line = False
    for block in blocks:
        start = 0
        if inside_line:
            start = block.find(b"\n") + 1
            if not start:
                continue
        inside_line = not block.endswith(b"\n")
        data = held + block[start:] + (b"\n" if inside_line else b"")
        last = _start_of_last_record(data)
        yield data[:last]
        held = data[last:]
    yield held


def _start_of_last_record(data: bytes) -> int:
    start = len(data)
    for _ in range(_MAX_RECORD_LINES):
        start = data.rfind(b"\n", 0, max(start - 1, 0)) + 1
        if not data.startswith(_INDENT, start):
            return start
    return len(data)


def _records(lines: list[bytes], needles: Sequence[bytes]) -> Iterator[KernelRecord]:
    wanted = _holding(lines, needles)
    # Two lines that look alike may go on differently.
    indented = {index - 1 for index, line in enumerate(lines) if line[:1] in _INDENT and line}
    longer = {index for index in wanted & indented if _is_continuation(lines[index + 1])}
    folded = [*fold_storms(lines, sorted(wanted - longer)), *((index, 1) for index in longer)]
    for index, repeats in sorted(folded):
        line = lines[index]
        prefix = _PREFIX.match(line)
        if prefix is None:
            if not _continues_a_record(lines, index):
                yield KernelRecord(_text(line.lstrip(b" \t>")), repeats=repeats)
        elif _is_from_kernel(prefix):
            text = line[prefix.end() :]
            if prefix["kmsg"]:
                yield KernelRecord(_text(unescape(text)), None, int(prefix["sequence"]), repeats)
                continue
            if index in longer:
                further = takewhile(_is_continuation, lines[index + 1 : index + _MAX_RECORD_LINES])
                text = b"\n".join([text, *map(bytes.strip, further)])
            date = _TIME.search(prefix[0])
            yield KernelRecord(_text(text), _epoch(*date.groups()) if date else None, None, repeats)
        elif _FABRIC_MANAGER.match(prefix["tag"] or prefix["process"] or b""):
            yield KernelRecord(
                f"{fabric_manager.TAG} {_text(line[prefix.end() :])}", repeats=repeats
            )


def _holding(lines: list[bytes], needles: Sequence[bytes]) -> set[int]:
    others: Sequence[int] = range(len(lines))
    for needle in needles:
        others = [index for index in others if lines[index].find(needle) < 0]
    return set(range(len(lines))).difference(others)


def _is_from_kernel(prefix: "re.Match[bytes]") -> bool:
    return (
        int(prefix["kmsg"] or prefix["priority"] or 0) < FIRST_USER_PRIORITY
        and prefix["program"] in (None, b"kernel")
        and prefix["facility"] in (None, b"kern")
        and prefix["process"] is None
        and prefix["tag"] is None
    )


def _is_continuation(line: bytes) -> bool:
    """Tell whether the line continues a record: dmesg and journalctl indent such lines."""
    return (
        line.startswith(_INDENT) and not line.startswith(_KMSG_METADATA) and not _PREFIX.match(line)
    )


def _continues_a_record(lines: list[bytes], index: int) -> bool:
    if not lines[index].startswith(_INDENT):
        return False
    above = reversed(lines[max(index - _MAX_RECORD_LINES, 0) : index])
    return _PREFIX.match(next(dropwhile(_is_continuation, above), b"")) is not None


def _text(raw: bytes) -> str:
    return raw[:MAX_RECORD_BYTES].strip().decode(errors="replace")


@lru_cache(maxsize=64)
def _epoch(date: bytes, zone: bytes) -> Optional[float]:
    offset = b"+00:00" if zone == b"Z" else zone[:3] + b":" + zone[-2:]
    try:
        return datetime.fromisoformat((date + offset).decode()).timestamp()
    except ValueError:
        return None
