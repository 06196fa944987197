"""Count kernel lines by their kind, so that a line printed all day is not taken for a cause."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence

from slurm_gpuhealth.kernel.kmsg import Cursor, read_since
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.state import documents
from slurm_gpuhealth.state.files import KERNEL_TALLY
from slurm_gpuhealth.thermal import files
from slurm_gpuhealth.thermal.model import KernelLine, KernelTally

LAST_LINES = 5

_MAX_KINDS = 2000
_LINE_LENGTH = 300
_NUMBER = re.compile(r"\b(?:0x)?[0-9a-f]{8,16}\b|0x[0-9a-fA-F]+|\d+")


def update_tally(context: Context, boot_id: str) -> None:
    """Count the lines that the kernel has printed since the last call."""
    tally = documents.load(context.state.path(KERNEL_TALLY), KernelTally)
    if tally is None or tally.boot_id != boot_id:
        tally = KernelTally(boot_id)
    cursor = Cursor(boot_id, tally.sequence, tally.offset, tally.mark)
    while (read := read_since(context.config.paths.kmsg, cursor, boot_id)).cursor != cursor:
        cursor = read.cursor or cursor
        tally = add_to_tally(tally, [record.text for record in read.records])
        tally = tally._replace(**cursor._asdict())
        files.save(context.state, KERNEL_TALLY, tally)
        if not read.more:
            return


def add_to_tally(tally: KernelTally, lines: Sequence[str]) -> KernelTally:
    counts = Counter(tally.counts)
    for line, times in Counter(lines).items():
        counts[_kind(line)] += times
    last = (*tally.last_lines, *(line[:_LINE_LENGTH] for line in lines[-LAST_LINES:]))
    return tally._replace(
        counts=dict(counts.most_common(_MAX_KINDS)), last_lines=last[-LAST_LINES:]
    )


def with_counts(lines: Sequence[str], tally: KernelTally) -> tuple[KernelLine, ...]:
    """Return the last line of each kind, with how often that kind was printed."""
    seen = Counter(map(_kind, lines))
    last: dict[str, str] = {}
    for line in reversed(lines):
        last.setdefault(_kind(line), line)
    return tuple(
        KernelLine(line[:_LINE_LENGTH], max(tally.counts.get(kind, 0), seen[kind]))
        for kind, line in reversed(last.items())
    )


def _kind(line: str) -> str:
    shape = _NUMBER.sub("0", line[:_LINE_LENGTH].partition("\n")[0].strip())
    return f"{zlib.crc32(shape.encode(errors='replace')):x}"
