"""Make other people's text harmless in a reason, a log line or a terminal."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """Return the text as one line, with control and invisible characters escaped."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: max(limit - 3, 0)].rstrip() + "..."


def pluralize(count: int, noun: str) -> str:
    """Return "1 row" or "2 rows"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def spans_of(numbers: Iterable[int]) -> list[tuple[str, int]]:
    """Return each run of consecutive numbers, as "0-2" or "5", with its length."""
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return [(str(low) if low == high else f"{low}-{high}", high - low + 1) for low, high in spans]


def name_ranks(ranks: Iterable[int], most: int = 8) -> str:
    """Return "rank 3" or "ranks 0-2,5", with a count in place of all but the first spans."""
    spans = spans_of(ranks)
    text = ",".join(text for text, _ in spans[:most])
    count, rest = (sum(length for _, length in part) for part in (spans, spans[most:]))
    return f"rank{'' if count == 1 else 's'} {text}" + (f" and {rest} more" if rest else "")
