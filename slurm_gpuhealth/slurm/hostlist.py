"""Host lists such as gpu[001-480], expanded and folded."""

import re
from collections.abc import Iterable, Iterator

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException
from ClusterShell.RangeSet import RangeSet, RangeSetException

from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.text import printable, shorten

MAX_NAMES = 100_000

_MAX_NAME_LENGTH = 255
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_PIECE = re.compile(r"(?P<text>[\w.-]+)|\[(?P<ranges>[\d,/-]+)\]|(?P<joint>[,!&^])", re.ASCII)
_LAST_NUMBER = re.compile(r"(.*\D)?(\d+)(\D*)", re.ASCII)
_LONG_NUMBER = re.compile(r"\d{19}")
_DIGITS_THEN_RANGES = re.compile(r"(?<![\d\]])(\d+)\[([\d,/-]+)\]")
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18})(?:/([1-9]\d{0,17}))?)?")


def is_name(text: str) -> bool:
    """Tell whether the text is one node's name, and not a list, an option or junk."""
    return len(text) <= _MAX_NAME_LENGTH and _NAME.fullmatch(text) is not None


def expand(text: str) -> tuple[str, ...]:
    """Return each name once, in order. Commas or spaces separate items; ! removes names."""
    text = ",".join(text.replace(",", " ").split())
    if not text or is_name(text):
        return (text,) if text else ()
    _check_size(text)
    try:
        return tuple(
            NodeSet(_DIGITS_THEN_RANGES.sub(_spelled_out, text), resolver=RESOLVER_NOGROUP)
        )
    except (NodeSetException, RangeSetException, ValueError, AssertionError):
        raise _malformed(text) from None


def fold(names: Iterable[str]) -> str:
    """Return the shortest host list of the names. An invalid name is kept, as printable text."""
    distinct = set(names)
    if len(distinct) > MAX_NAMES:
        raise GpuHealthError(f"more than the limit of {MAX_NAMES:,} node names")
    odd = {name for name in distinct if not is_name(name) or _LONG_NUMBER.search(name)}
    folded = str(NodeSet.fromlist(_in_runs(distinct - odd), resolver=RESOLVER_NOGROUP))
    return ",".join(part for part in (folded, *map(printable, sorted(odd))) if part)


def _in_runs(names: Iterable[str]) -> Iterator[str]:
    """Join consecutive names first, since ClusterShell is slow to parse each of 10,000."""
    runs: list[list[str]] = []  # each its head, tail, first and last number
    for name in sorted(names, key=lambda name: (len(name), name)):
        match = _LAST_NUMBER.fullmatch(name)
        if match is None:
            yield name
            continue
        head, number, tail = match[1] or "", match[2], match[3]
        last = runs[-1] if runs else None
        if (
            last
            and last[:2] == [head, tail]
            and int(last[3]) + 1 == int(number)
            and len(last[3]) == len(number)
        ):
            last[3] = number
        else:
            runs.append([head, tail, number, number])
    yield from (f"{head}[{first}-{last}]{tail}" for head, tail, first, last in runs)


def _spelled_out(match: "re.Match[str]") -> str:
    """Spell out n1[8-11], which is four nodes to Slurm and n18 to n111 to ClusterShell."""
    ranges = (RangeSet(span).striter() for span in match[2].split(","))
    return f"[{','.join(match[1] + number for numbers in ranges for number in numbers)}]"


def _check_size(text: str) -> None:
    """Refuse a list that is too large, before ClusterShell expands it."""
    total, product, position, length = 0, 1, 0, 0
    while position < len(text):
        piece = _PIECE.match(text, position)
        if piece is None:
            raise _malformed(text)
        position = piece.end()
        length += len(piece["text"] or "0")
        if piece["joint"]:
            total, product, length = total + product, 1, 0
        elif piece["ranges"]:
            product *= sum(_range_size(span, text) for span in piece["ranges"].split(","))
        if length > _MAX_NAME_LENGTH:
            raise _malformed(text)
        if total + product > MAX_NAMES:
            raise GpuHealthError(f"{_shown(text)}: more than the limit of {MAX_NAMES:,} node names")


def _range_size(item: str, text: str) -> int:
    match = _RANGE.fullmatch(item)
    if match is None or int(match[2] or match[1]) < int(match[1]):
        raise _malformed(text)
    return (int(match[2] or match[1]) - int(match[1])) // int(match[3] or 1) + 1


def _malformed(text: str) -> GpuHealthError:
    return GpuHealthError(f"{_shown(text)}: not a list of nodes such as gpu[01-16],login1")


def _shown(text: str) -> str:
    return shorten(printable(text[:100]), 60)
