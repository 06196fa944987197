"""Parse the table that `dcgmi diag` prints without -j, from DCGM 1 to 4."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.diag.dcgm_parse import (
    GPU_NAMED,
    DcgmMessage,
    DcgmReport,
    DcgmResult,
    name_of_test,
)
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.text import printable, shorten
from slurm_gpuhealth.util.textfile import clean_text

# Whatever a shell, a mail or a logger puts before a line is its margin.
_MARGIN = r"(?P<margin>[^|]{0,300}?)"
_ROW = re.compile(_MARGIN + r"\| (?P<name>[^|]{0,40})\|(?P<cell>.{0,200})")
_RULE = re.compile(r"[+|]-{5}(?: {1,2}(?P<category>\w{1,20}) {1,2})?-{1,40}\+-{20,60}[+|]")
_HOST = re.compile(r" *([A-Za-z][\w.-]{0,254}): *")
_STATUS = r"(?P<status>Pass|Fail|Warn|Skip|Not Run)"
_OF_TEST = re.compile(_STATUS + r"(?: - (?:All|GPUs?: (?P<gpus>[\d, ]+)))?")
_OF_ENTITY = re.compile(r"(?P<entity>[A-Za-z]{1,12})(?P<gpus>\d{1,3}): " + _STATUS)
_NOTE = re.compile(r"(?P<kind>Error|Warning|Info)(?:: (?:GPU(?P<gpu>\d{1,3})|\w{1,16}))?")
_RUNTIME_ERROR = re.compile(
    r"^[ >]{0,20}(Error: Unable to (?:complete|run) diagnostic.{0,400})", re.MULTILINE
)
_STATUSES = {"Pass": "pass", "Fail": "fail", "Warn": "warn", "Skip": "skip", "Not Run": "skip"}
_SOFTWARE_TESTS = re.compile(
    "software|(?:deny|black)list|nvml|cuda|permissions|persistence|environment|page_|graphics"
    "|inforom|fabric"
)
_CELL_CHARS = 45  # dcgmi cuts a message into pieces of this length, even inside a word
_MAX_ROWS = 20_000
_MAX_TEST_ROWS = 1000


class _Test(NamedTuple):
    name: str
    software: bool
    statuses: dict[Optional[int], str]  # by GPU; None is the test as a whole
    notes: list[tuple[str, Optional[int], list[str]]]  # the kind, the GPU and the text's pieces


def parse_table(text: str, name: str) -> Optional[DcgmReport]:
    """Return all the tables that the text holds as one report, or None if it has none."""
    text = clean_text(text)
    lines = [line for line in text.split("\n") if "|" in line or "-+-" in line]
    errors = tuple(dict.fromkeys(_RUNTIME_ERROR.findall(text)))
    rows = [row for line in lines[:_MAX_ROWS] if (row := _ROW.match(line))]
    if not any(_is_heading(row) or _starts_test(row) for row in rows):
        return DcgmReport(runtime_errors=errors) if errors and "{" not in text else None
    if len(lines) > _MAX_ROWS:
        raise GpuHealthError(f"{name}: longer than the limit of {_MAX_ROWS:,} rows")
    if len({host[1] for row in rows if (host := _HOST.fullmatch(row["margin"]))}) > 1:
        raise GpuHealthError(f"{name}: holds results of several hosts; save one host in each file")
    closing = _RULE.search(lines[-1])
    if not closing or closing["category"]:  # what it shows can fail it, but not pass it
        errors += ("the table is cut off",)
    versions = (_cell(row).strip() for row in rows if row["name"].strip() == "DCGM Version")
    return DcgmReport(
        tuple(dict.fromkeys(result for test in _tests(lines) for result in _results(test))),
        shorten(printable(next(versions, "")), 40) or None,
        runtime_errors=errors,
    )


def _cell(row: "re.Match[str]") -> str:
    return row["cell"].rstrip(" |`")


def _is_heading(row: "re.Match[str]") -> bool:
    return (row["name"].strip(), _cell(row).strip()) == ("Diagnostic", "Result")


def _starts_test(row: "re.Match[str]") -> bool:
    name = row["name"].strip()
    return bool(name and not _NOTE.fullmatch(name) and _OF_TEST.fullmatch(_cell(row).strip()))


def _tests(lines: Sequence[str]) -> list[_Test]:
    tests: list[_Test] = []
    test, category, pieces = None, None, None
    for line in lines:
        rule, row = _RULE.search(line), _ROW.match(line)
        if rule:
            test, category = None, rule["category"]
        if rule or not row:
            continue
        label, cell = row["name"].strip(), _cell(row)
        if _starts_test(row):
            name = name_of_test(label)
            software = category == "Deployment" if category else bool(_SOFTWARE_TESTS.match(name))
            test = _Test(name, software, {}, [])
            tests.append(test)
        elif test is None and label in ("Error", "Warning"):  # an excerpt without its test's row
            test = _Test("unnamed", category == "Deployment", {None: "fail"}, [])
            tests.append(test)
        elif test is None or len(test.notes) > _MAX_TEST_ROWS:
            continue
        note = _NOTE.fullmatch(label)
        status = _OF_ENTITY.fullmatch(cell.strip()) or _OF_TEST.fullmatch(cell.strip())
        if note:
            pieces = [cell]
            test.notes.append((note["kind"], int(note["gpu"]) if note["gpu"] else None, pieces))
        elif status:
            pieces = None
            if status.groupdict().get("entity", "GPU") == "GPU":
                gpus = [int(gpu) for gpu in re.findall(r"\d{1,3}", status["gpus"] or "")]
                for gpu in gpus or (None,):
                    test.statuses[gpu] = _STATUSES[status["status"]]
        elif pieces is not None and not label:
            pieces.append(cell)
    return tests


def _results(test: _Test) -> Iterator[DcgmResult]:
    messages: dict[Optional[int], list[DcgmMessage]] = {}
    unpassed = [gpu for gpu, status in test.statuses.items() if status != "pass"]
    for kind, named, pieces in test.notes:
        text = _joined(pieces)
        for gpu in _subjects(test, named, text, unpassed) if kind != "Info" else ():
            messages.setdefault(gpu, []).append(DcgmMessage(text))
    whole = test.statuses.get(None)
    # The row of the whole test adds nothing where its GPUs' own rows or messages explain it.
    explained = any(gpu is not None for gpu in messages) or any(
        gpu is not None and status == whole for gpu, status in test.statuses.items()
    )
    for gpu in {**test.statuses, **messages}:
        if gpu is not None or None in messages or not explained:
            status = test.statuses.get(gpu) or whole or "fail"
            yield DcgmResult(test.name, test.software, gpu, status, tuple(messages.get(gpu, ())))


def _subjects(
    test: _Test, named: Optional[int], text: str, unpassed: Sequence[Optional[int]]
) -> Sequence[Optional[int]]:
    """Return the GPUs that a message is about. Before DCGM 4, only its own words tell."""
    if named is not None or test.software:
        return [named]
    first = GPU_NAMED.search(text)
    if first and test.statuses.get(int(first[1])) != "pass":
        return [int(first[1])]
    return [None] if None in test.statuses else unpassed or [None]


def _joined(pieces: Sequence[str]) -> str:
    """Join a message. A piece that does not fill its cell ended with a space."""
    cells = (piece.removeprefix(" ") for piece in pieces)
    return " ".join("".join(cell.ljust(_CELL_CHARS) for cell in cells).split())
