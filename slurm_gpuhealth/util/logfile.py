"""A log of any size, streamed however it was saved."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain

from slurm_gpuhealth.util.textfile import (
    CHUNK_BYTES,
    MAX_UNPACKED_BYTES,
    clean_block,
    encoding_of,
    read_chunks,
)

BLOCK_BYTES = CHUNK_BYTES
OVERLAP_BYTES = 1024

# In `journalctl -o export`, a value that is not one line of text comes after its length.
_COUNTED_FIELD = rb"(?s)\n([A-Z_][A-Z0-9_]{0,63})\n(.{4})\0{4}"
_COUNTED_FIELD_BYTES = 74


def read_blocks(path: str) -> Iterator[bytes]:
    """Yield cleaned blocks of a file, or of standard input for "-"."""
    return blocks_of(read_chunks(path, MAX_UNPACKED_BYTES, any_plain_size=True))


def blocks_of(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield a file's chunks as cleaned blocks of UTF-8.

    A block ends at a line end unless the file ends or the line is longer than a block. The block
    after such a cut repeats its last OVERLAP_BYTES. Invalid UTF-8 is passed on as it is.
    """
    head = next(chunks, b"")
    chunks = chain([head], chunks)
    encoding = encoding_of(head)
    if encoding != "utf_8":
        chunks = (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))
    elif b"\n__CURSOR=" in b"\n" + head[:4096]:
        chunks = _indent_counted_values(chunks)
    yield from filter(None, map(clean_block, _cut_at_line_ends(chunks)))


def _indent_counted_values(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Write a journal's counted values as its verbose form does, with further lines indented.

    Only the length tells a user's lines from journald's fields, and cleaning would destroy it.
    """
    counted, rest, left = re.compile(_COUNTED_FIELD), b"", 0
    for chunk in chunks:
        data, at, parts = rest + chunk, 0, []
        while True:
            value = data[at : at + left]
            at, left = at + len(value), left - len(value)
            parts.append(value.replace(b"\r", b"\n").replace(b"\n", b"\n" + b" " * 8))
            field = counted.search(data, at)
            if not field:
                break
            parts += (data[at : field.end(1)], b"=")
            at, left = field.end(), int.from_bytes(field[2], "little")
        end = max(at, len(data) - _COUNTED_FIELD_BYTES)
        rest = data[end:]
        yield b"".join((*parts, data[at:end]))
    yield rest


def _cut_at_line_ends(chunks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        # A carriage return at the very end may be the first half of a CRLF.
        end = data.rfind(b"\n") + 1
        end = max(end, data.rfind(b"\r", end, len(data.rstrip(b"\r"))) + 1)
        if end:
            yield data[:end]
        elif len(data) >= BLOCK_BYTES:
            yield data[: _character_start(data, len(data) - 1)]
            end = _character_start(data, len(data) - OVERLAP_BYTES - 4)
        rest = data[end:]
    yield rest


def _character_start(data: bytes, position: int) -> int:
    for start in range(position, position - 4, -1):
        if data[start] & 0xC0 != 0x80:
            return start
    return position
