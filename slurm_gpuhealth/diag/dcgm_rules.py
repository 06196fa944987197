"""Evaluate a DCGM report. Only a hardware error fails it, and only tests that ran can pass."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Literal, NamedTuple, Optional

from slurm_gpuhealth.checks.external import DCGM
from slurm_gpuhealth.checks.registry import CheckInput
from slurm_gpuhealth.diag.dcgm_design import ByDesign, limits_by_design
from slurm_gpuhealth.diag.dcgm_errors import Limit, Meaning, meaning_of
from slurm_gpuhealth.diag.dcgm_parse import GPU_NAMED, DcgmMessage, DcgmReport, DcgmResult
from slurm_gpuhealth.diag.result import DcgmDetails, DiagnosedTest, DiagResult, Problem, ProblemKind
from slurm_gpuhealth.model.finding import REPAIR_ADVICE, Finding, RepairAction
from slurm_gpuhealth.model.snapshot import Gpu, Snapshot
from slurm_gpuhealth.model.text import pluralize, printable, shorten

# Healthy nodes skip these: they need a package of their own or the full power limit, or DCGM has
# them for few models.
_OPTIONAL_TESTS = (
    "eud",
    "cpu_eud",
    "nvbandwidth",
    "nccl_tests",
    "rist",
    "pulse_test",
    "memory_bandwidth",
    "sm_stress",
    "context_create",
    "targeted_power",
)
# Programs of their own, which fail on healthy nodes for a missing library or a passing load.
_EXTERNAL_TESTS = ("nvbandwidth", "nccl_tests")
_LEVELS = {"memory": 2, "pcie": 2, "context_create": 2, "memtest": 4, "pulse_test": 4}
_TEST_RESULTS: dict[ProblemKind, Literal["fail", "inconclusive", "skip", "warn"]] = {
    "hardware": "fail",
    "unclear": "inconclusive",
    "skipped": "skip",
    "warning": "warn",
}
_KINDS_BY_SEVERITY = tuple(_TEST_RESULTS)
_REPAIRS_BY_SEVERITY = ("replace", "inspect", "reboot", "reset", "power-cap", "wait")
_RUNTIME_ERRORS = (
    ("already running", "another diagnostic is running"),
    ("in use", "the GPUs are busy"),
    ("timeout", "DCGM timed out"),
    ("timed out", "DCGM timed out"),
)
_UNSUPPORTED = (  # which every run on this node will meet
    (r"\bmig\b", "DCGM cannot test GPUs in this MIG layout"),
    ("homogeneous", "DCGM cannot test GPUs of several models"),
    (r"(?:unsupported|incompatible|recommended) (?:cuda|driver)", "DCGM does not fit the driver"),
    ("nvvs binary|find nvvs|plugin director|shared libraries", "a part of DCGM is missing"),
    ("connection to the specified host", "DCGM's host engine cannot be reached"),
)
_BESIDE_A_PASS: dict[ProblemKind, ProblemKind] = {"hardware": "unclear", "skipped": "skipped"}
_BY_DESIGN: dict[Optional[Limit], str] = {
    "pcie": "as the node seems to be wired",
    "power": "under a power cap",
    "bridge": "on a card with no bridge",
}
_MAX_ERROR_CHARS = 4096
_MAX_DETAIL_CHARS = 400


class Request(NamedTuple):
    """What a run was asked to test."""

    level: int = 1
    gpu_count: int = 0


_UNKNOWN_REQUEST = Request()


def evaluate_dcgm(
    report: DcgmReport,
    gpus: Sequence[Gpu] = (),
    baseline: Optional[Snapshot] = None,
    request: Request = _UNKNOWN_REQUEST,
) -> DiagResult:
    """Return the result of a report. No override is applied to its findings yet.

    gpus: the node's own. They turn DCGM's ids into the indices that nvidia-smi shows, and with
    the baseline they tell how the node is built.
    """
    indices = _indices(report.serials, gpus)
    by_index = {gpu.index: gpu for gpu in gpus}
    by_id = by_index | {dcgm_id: by_index[index] for dcgm_id, index in indices.items()}
    node = CheckInput(Snapshot(gpus=tuple(gpus)), baseline)
    by_design = limits_by_design(report.results, by_id, node)
    found = [*_run_problems(report), *_test_problems(report.results, by_design)]
    if all(problem.kind == "warning" for problem in found):
        found += _left_out(report.results, request)
    problems = [
        problem
        if problem.gpu is None
        else problem._replace(gpu=indices.get(problem.gpu, problem.gpu))
        for problem in dict.fromkeys(found)
    ]
    problems.sort(key=_severity_rank)
    levels = [1 if result.software else _LEVELS.get(result.test, 3) for result in report.results]
    level = max(levels, default=None)
    details = DcgmDetails(tuple(problems), _tests(report.results, problems), level, report.version)
    if not problems or problems[0].kind == "warning":
        warnings = len({problem.what for problem in problems})
        suffix = f" with {pluralize(warnings, 'warning')}" if warnings else ""
        return DiagResult("pass", f"level {level} passed{suffix}", dcgm=details)
    summary = _summary(problems[0])
    if problems[0].kind != "hardware":
        return DiagResult("inconclusive", summary, dcgm=details)
    return DiagResult("fail", summary, _faults(problems, summary), details)


def _severity_rank(problem: Problem) -> tuple[int, int]:
    return _KINDS_BY_SEVERITY.index(problem.kind), _REPAIRS_BY_SEVERITY.index(problem.repair_action)


def _faults(problems: Sequence[Problem], summary: str) -> tuple[Finding, ...]:
    """Return a fault for each GPU with a hardware problem, or else one for the node."""
    worst = problems[0].repair_action
    repair: RepairAction = worst if worst in REPAIR_ADVICE else "inspect"
    hardware = [problem for problem in problems if problem.kind == "hardware"]
    critical = any(problem.critical for problem in hardware)
    check = DCGM._replace(action=REPAIR_ADVICE[repair], repair_action=repair, critical=critical)
    gpus = sorted({problem.gpu for problem in hardware if problem.gpu is not None})
    return tuple(check.finding(summary, gpu) for gpu in gpus) or (check.finding(summary),)


def _run_problems(report: DcgmReport) -> Iterator[Problem]:
    for error in report.runtime_errors:
        text = error[:_MAX_ERROR_CHARS].lower()
        passing = next((what for wording, what in _RUNTIME_ERRORS if wording in text), None)
        lasting = next((what for pattern, what in _UNSUPPORTED if re.search(pattern, text)), None)
        what = passing or lasting or "DCGM could not finish the run"
        yield Problem("unclear", None, None, what, "wait", None, _detail(error), what == lasting)
    if report.malformed:
        yield Problem("unclear", None, None, "the result is not laid out as DCGM writes it")
    if not report.results:
        yield Problem("unclear", None, None, "the result lists no test", unsupported=True)


def _left_out(results: Sequence[DcgmResult], request: Request) -> Iterator[Problem]:
    """Yield a problem if a run that found nothing has not put load on every GPU."""
    listed = {result.gpu for result in results if not result.software}
    passed = _hardware_passed(results)
    if None not in passed and (listed or request.level > 1):
        wanted = max(len(listed - {None}), request.gpu_count, 1)
        if len(passed) < wanted:
            what = f"DCGM tested the hardware of {len(passed)} of {pluralize(wanted, 'GPU')}"
            yield Problem("skipped", None, None, what, unsupported=True)


def _hardware_passed(results: Sequence[DcgmResult]) -> set[Optional[int]]:
    return {result.gpu for result in results if not result.software and result.status == "pass"}


def _test_problems(results: Sequence[DcgmResult], by_design: ByDesign) -> Iterator[Problem]:
    ran = any(result.status != "skip" for result in results)
    hardware_ran = bool(_hardware_passed(results))
    limited = {
        gpu
        for result in results
        for message in result.messages
        if meaning_of(message).limits_speed
        for gpu in _affected_gpus(result, message)
    }
    for result in results:
        optional = hardware_ran and result.test in _OPTIONAL_TESTS
        may_skip = optional or (result.software and ran)
        for problem in _problems_of(result, limited, by_design):
            if problem.kind != "skipped":
                yield problem
            else:
                yield problem._replace(kind="warning" if may_skip else "skipped", unsupported=True)


def _problems_of(
    result: DcgmResult, limited: Set[Optional[int]], by_design: ByDesign
) -> Iterator[Problem]:
    """Yield a result's problems. Low speed is no fault on the limited GPUs (None: on all)."""
    for message in result.messages:
        meaning = meaning_of(message)
        kind = _kind_of(meaning, result)
        repair = meaning.repair_action if kind == "hardware" else "wait"
        detail = _detail(message.text)
        for gpu in _affected_gpus(result, message):
            problem = Problem(
                kind, result.test, gpu, meaning.what, repair, message.error_id, detail
            )
            if {(meaning.follows_from, gpu), (meaning.follows_from, None)} & by_design:
                what = f"{meaning.what}, {_BY_DESIGN[meaning.follows_from]}"
                problem = problem._replace(kind="warning", repair_action="wait", what=what)
            elif kind == "hardware" and meaning.low_speed and limited & {None, gpu}:
                what = f"{meaning.what} on a busy or limited GPU"
                problem = problem._replace(kind="unclear", repair_action="wait", what=what)
            yield problem._replace(unsupported=meaning.of_setup, critical=meaning.critical)
    if result.status == "skip" and not result.messages:
        yield Problem("skipped", result.test, result.gpu, "DCGM did not run it")
    elif result.status == "fail" and not result.messages:
        yield Problem("unclear", result.test, result.gpu, "DCGM gave no reason for its Fail")


def _kind_of(meaning: Meaning, result: DcgmResult) -> ProblemKind:
    """Weigh a message by the status beside it. A Pass that did not do its work proves nothing."""
    if meaning.untested:
        return "unclear"
    if result.status in ("pass", "warn"):
        return _BESIDE_A_PASS.get(meaning.kind, "warning")
    external = result.test in _EXTERNAL_TESTS and (meaning.unknown or meaning.of_setup)
    if external or (result.status == "skip" and meaning.kind != "hardware"):
        return "skipped"
    return meaning.kind


def _affected_gpus(result: DcgmResult, message: DcgmMessage) -> Sequence[Optional[int]]:
    if result.gpu is not None and not result.software:
        return [result.gpu]
    # Before DCGM 4, a software check has one result, which names the last GPU at most.
    return [int(gpu) for gpu in GPU_NAMED.findall(message.text)] or [result.gpu]


def _indices(serials: Mapping[int, str], gpus: Sequence[Gpu]) -> dict[int, int]:
    """Map DCGM's ids to indices by serial, except where two GPUs on a module share one."""
    theirs, ours = Counter(serials.values()), Counter(gpu.serial for gpu in gpus)
    by_serial = {gpu.serial: gpu.index for gpu in gpus}
    return {
        dcgm_id: by_serial[serial]
        for dcgm_id, serial in serials.items()
        if theirs[serial] == ours[serial] == 1
    }


def _tests(results: Sequence[DcgmResult], problems: list[Problem]) -> tuple[DiagnosedTest, ...]:
    worst = {problem.test: problem.kind for problem in reversed(problems)}
    ran = {result.test for result in results if result.status != "skip"}
    tests = []
    for name in dict.fromkeys(result.test for result in results):
        if name not in worst:
            tests.append(DiagnosedTest(name, "pass"))
        else:
            tests.append(DiagnosedTest(name, _TEST_RESULTS[worst[name]] if name in ran else "skip"))
    return tuple(tests)


def _summary(problem: Problem) -> str:
    if problem.test is None:
        return problem.what
    test = problem.test.removesuffix("_test").replace("_", " ")
    verb = {"hardware": "failed", "skipped": "was skipped"}.get(problem.kind, "proved nothing")
    return f"{test} test {verb}: {problem.what}"


def _detail(text: str) -> Optional[str]:
    return shorten(printable(" ".join(text.split())), _MAX_DETAIL_CHARS) or None
