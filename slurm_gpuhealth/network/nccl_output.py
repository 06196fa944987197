"""Read the table of nccl-tests or rccl-tests, in every form since the first release."""

import re
from itertools import takewhile
from typing import NamedTuple, Optional

from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.text import printable, shorten
from slurm_gpuhealth.network.model import Result
from slurm_gpuhealth.util.textfile import clean_text, read_text

_MAX_LINE = 600
# Of srun --label, Open MPI's --tag-output, MPICH's -prepend-rank, and a quoted mail.
_PREFIX = re.compile(r"^(?: {0,8}\d{1,6}: |\[[\d,]{1,30}\](?:<std\w{3}>:| )|(?:> ?){1,8})", re.M)
# A row is printed in pieces, so one of these lines can stand in the middle of it.
_DEBUG = re.compile(
    r"(?:\[[\d :.-]{1,40}\] )?[\w.-]{1,64}:\d{1,9}:\d{1,9} \[\d{1,3}\] (?:\S{1,200} ){0,2}"
    r"NCCL (INFO|WARN)"
)
_ROW = re.compile(r"(?<![\w.])(\d{1,18})\s+\d{1,18}\s+[a-z]\w{1,15}\s+(?:[a-z]{2,12}\s+)?(.*)")
_VALUE = re.compile(r"N/A|-?\d{1,18}(?:\.\d{1,9})?(?:e[+-]\d\d)?\*?", re.ASCII)
_RANK = re.compile(
    r"Rank\s+(\d{1,9})\s+(?:Group\s+(\d{1,9})\s+)?(?:Pid\s+\d+\s+)?on\s+(\S+)\s+device\s+\d+"
    r"\s+\[\S*\]\s*(.*)"
)
_SIZES = re.compile(r"maxBytes (\d{1,18}) step: (\d{1,18})\((factor|bytes)\)")
_OUT_OF_BOUNDS = re.compile(r"Out of bounds values\s*:\s*(\d{1,18})")
_FAILURE = re.compile(r"Test (?:NCCL |CUDA |HIP )?(?:failure|timeout).*")
_LAST_LINE = re.compile(r"(?<=Avg bus bandwidth)")
_SIGNS = ("nThread", "busbw", "Using devices", "NCCL WARN")


class Table(NamedTuple):
    size: int = 0  # the largest, in bytes
    busbw_gbps: Optional[float] = None  # at that size, out of place; the lowest if there are many
    complete: bool = False
    wrong: bool = False
    ranks: int = 0  # 0 if it lists none
    model: str = ""
    separate: bool = False  # each host ran a test of its own
    failure: str = ""  # the program's own words
    timed_out: bool = False  # by its own -T

    @property
    def problem(self) -> str:
        """Return why its speed says nothing, or ""."""
        if self.separate:
            return (
                "each node ran a test of its own: build all_reduce_perf with MPI=1, and give srun"
                " its --mpi"
            )
        if self.failure or self.complete:
            return self.failure
        return "the output is cut off" if self.size else "the output has no row of results"


class SavedRun(NamedTuple):
    result: Result
    summary: str
    busbw_gbps: Optional[float] = None
    size_bytes: Optional[int] = None
    ranks: Optional[int] = None


def parse_table(text: str) -> Table:
    """Parse the output of one run, of all its tasks."""
    rows: list[tuple[int, float, float]] = []
    ranks, first_hosts, models, failures = set(), set(), set(), []
    out_of_bounds: list[int] = []
    for line in _lines(text):
        if rank := _RANK.search(line):
            ranks.add(rank[1])
            models.add(" ".join(rank[4].split()))
            if int(rank[1]) == 0:
                first_hosts.add(rank[3])
        elif count := _OUT_OF_BOUNDS.search(line):
            out_of_bounds.append(int(count[1]))
        elif failure := _FAILURE.search(line):
            failures.append(failure[0].strip())
        elif row := _row(line):
            rows.append(row)
    size = max((row[0] for row in rows), default=0)
    # The older column "error" is a rounding error, and only the last lines judge that.
    counted = "#wrong" in text and any(row[2] >= 1 for row in rows)
    return Table(
        size=size,
        busbw_gbps=min((row[1] for row in rows if row[0] == size), default=None),
        complete=bool(size) and (bool(out_of_bounds) or _is_last_size(size, text)),
        wrong=counted or any(out_of_bounds),
        ranks=len(ranks),
        model=shorten(printable(", ".join(sorted(models))), 100),
        separate=len(first_hosts) > 1,
        failure=shorten(printable(failures[0]), 200) if failures else "",
        timed_out=bool(failures) and failures[0].startswith("Test timeout"),
    )


def judge_file(path: str, min_gbps: Optional[float]) -> SavedRun:
    """Judge saved output. Of several runs in one file, the worst counts."""
    parts = _LAST_LINE.split(clean_text(read_text(path)))
    tables = [(parse_table(part), part) for part in parts]
    runs = [
        _judge(table, min_gbps)
        for table, part in tables
        if table.size or table.failure or any(sign in part for sign in _SIGNS)
    ]
    if not runs:
        raise GpuHealthError(f"{path}: not the output of all_reduce_perf or another of nccl-tests")
    order = ("fail", "inconclusive", "pass")
    worst = min(runs, key=lambda run: (order.index(run.result), run.busbw_gbps or 0))
    of_many = f" (the worst of {len(runs)} runs)" if len(runs) > 1 else ""
    return worst._replace(summary=worst.summary + of_many)


def speed(gbps: float) -> str:
    return f"{gbps:.0f}" if gbps >= 10 else f"{gbps:.2g}"


def _judge(table: Table, min_gbps: Optional[float]) -> SavedRun:
    gbps = None if table.problem else table.busbw_gbps
    run = SavedRun("fail", "the results are wrong", gbps, table.size or None, table.ranks or None)
    if table.wrong:
        return run
    if gbps is None or table.ranks == 1:
        why = table.problem or "one rank sends nothing, so it has no bus bandwidth"
        return run._replace(result="inconclusive", summary=why)
    figure = f"{speed(gbps)} GB/s at {table.size / (1 << 20):g} MiB"
    if min_gbps and gbps < min_gbps:
        return run._replace(summary=f"{figure}, under the floor of {min_gbps:g}")
    unjudged = "" if min_gbps else "; with no floor (--min-gbps), its speed is not judged"
    return run._replace(result="pass", summary=figure + unjudged)


def _lines(text: str) -> list[str]:
    """Return the lines without launchers' prefixes and NCCL's log, and with split rows joined."""
    lines: list[str] = []
    begun = ""
    for line in _PREFIX.sub("", text).split("\n"):
        line = line[:_MAX_LINE]
        if debug := "NCCL " in line and _DEBUG.search(line):
            # A warning begins with a newline of its own.
            if debug[1] == "WARN" and lines and _ROW.search(lines[-1]) and not _row(lines[-1]):
                begun = lines.pop()
            begun = f"{begun} {line[: debug.start()]}".rstrip()[:_MAX_LINE]
        elif line.strip():
            lines.append(" ".join(f"{begun} {line}".split()))
            begun = ""
    return lines


def _row(line: str) -> Optional[tuple[int, float, float]]:
    """Return the size, the bus bandwidth and the most wrong values of a row.

    After an optional root, it has two halves that each begin with time, algbw, busbw and #wrong.
    """
    row = _ROW.search(line)
    values = list(takewhile(_VALUE.fullmatch, row[2].split())) if row else []
    values = values[len(values) % 2 :]
    if not row or len(values) < 8 or values[2] == "N/A":
        return None
    numbers = [0 if value == "N/A" else float(value.rstrip("*")) for value in values]
    return int(row[1]), numbers[2], max(numbers[3], numbers[len(numbers) // 2 + 3])


def _is_last_size(size: int, text: str) -> bool:
    sizes = _SIZES.search(text)
    if not sizes:
        return False
    step = int(sizes[2])
    return (size * step if sizes[3] == "factor" else size + step) > int(sizes[1])
