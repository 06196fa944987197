"""Rewrite the forms of journalctl that list each field as its `short-iso` form."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

Entry = dict[str, Any]

_JSON_START = re.compile(rb"^[ \t>\x1e\[]{0,16}(?:data: )?(?=\{)", re.MULTILINE)
# Formatted with the widest margin. A value's further lines have at least six blanks more.
_FIELDS_START = rb"(?m)^(?=[ \t>]{0,%d}(?![ \t>])[^\[=\n]{0,80}\[s=\w{1,32}[;\]]|__CURSOR=)"
_JSON_KEY = re.compile(rb'"(?:_TRANSPORT|__CURSOR|__REALTIME_TIMESTAMP|SYSLOG_IDENTIFIER)" ?:')
# A value goes on in the lines that are indented further.
_FIELD = re.compile(r"^([ \t>]{0,16})(\w{1,64})=(.*(?:\n\1[ \t].*)*)", re.MULTILINE)
# A pasted export gives a value of several lines after a length that has lost its zero bytes.
_COUNTED_MESSAGE = re.compile(
    r"^MESSAGE\n.[\x01-\x08]?(.*?)(?=\n[A-Z_]\w{0,63}=|\Z)", re.MULTILINE | re.DOTALL
)
_CURSOR_TIME = re.compile(r";t=([0-9a-f]{1,16});")
_HEAD_BYTES = 4096
_MAX_ENTRY_BYTES = 1 << 17
_DECODER = json.JSONDecoder(strict=False)


def as_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the blocks, rewritten if they are journalctl's json, verbose or export form."""
    first = next(blocks, b"")
    head, blocks = first[:_HEAD_BYTES], chain([first], blocks)
    if _JSON_START.search(head) and _JSON_KEY.search(head):
        yield from _rewritten(blocks, _JSON_START, _from_json)
    elif (start := re.search(_FIELDS_START % 16, head)) and b"MESSAGE" in head:
        line = head[start.start() :]
        margin = len(line) - len(line.lstrip(b" \t>"))
        yield from _rewritten(blocks, re.compile(_FIELDS_START % (margin + 5)), _from_fields)
    else:
        yield from blocks


def _rewritten(
    blocks: Iterator[bytes], start: "re.Pattern[bytes]", parse: Callable[[str], Entry]
) -> Iterator[bytes]:
    held, boot = b"", None
    for block in chain(blocks, [b""]):
        texts = start.split(held + block)
        held = texts.pop()[:_MAX_ENTRY_BYTES] if block else b""
        lines = []
        for text in texts:
            entry = (
                parse(text[:_MAX_ENTRY_BYTES].decode(errors="replace")) if b"MESS" in text else {}
            )
            if entry.get("_BOOT_ID", boot) != boot:
                boot = entry["_BOOT_ID"]
                lines.append("-- Reboot --\n")
            lines.append(_line(entry) if entry else "")
        if any(lines):
            yield "".join(lines).encode(errors="replace")


def _from_json(text: str) -> Entry:
    try:
        entry = _DECODER.raw_decode(text)[0]
        if isinstance(entry["MESSAGE"], list):  # the bytes of a message that is not plain text
            entry["MESSAGE"] = bytes(entry["MESSAGE"]).decode(errors="replace")
        return dict(entry)
    except (ValueError, TypeError, KeyError, RecursionError):
        return {}


def _from_fields(text: str) -> Entry:
    entry = {name: value.rstrip() for _, name, value in reversed(_FIELD.findall(text))}
    if len(text.encode()) >= _MAX_ENTRY_BYTES:  # it is cut off, maybe before its sender is named
        entry.setdefault("_TRANSPORT", "")
    if counted := _COUNTED_MESSAGE.search(text):
        entry["MESSAGE"] = counted[1].rstrip()
    if cursor := _CURSOR_TIME.search(text.partition("\n")[0]):
        entry.setdefault("__REALTIME_TIMESTAMP", int(cursor[1], 16))
    return entry


def _line(entry: Entry) -> str:
    """Return the entry as a line. Only journald sets _TRANSPORT, so no user can claim it."""
    tag = str(entry.get("SYSLOG_IDENTIFIER"))
    from_kernel = entry.get("_TRANSPORT", tag) == "kernel"
    if from_kernel and str(entry.get("SYSLOG_FACILITY", 0)) == "0":
        tag = "kernel"
    elif tag == "nv-fabricmanager":
        tag += "[1]"
    else:
        return "00:00:00 host user: -\n"
    date = "00:00:00"
    with suppress(KeyError, TypeError, ValueError, OverflowError, OSError):
        when = time.gmtime(int(entry["__REALTIME_TIMESTAMP"]) // 1_000_000)
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", when)
    # The bar keeps a further line from passing for a record of its own.
    return f"{date} host {tag}: " + str(entry.get("MESSAGE", "")).replace("\n", "\n | ") + "\n"
