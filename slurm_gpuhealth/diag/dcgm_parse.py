"""Parse the output of `dcgmi diag -j`, from DCGM 2, 3 and 4."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Optional

from slurm_gpuhealth.collectors.smi.parse import slug
from slurm_gpuhealth.collectors.smi.paste import plain_lines, without_prefix
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.text import printable, shorten
from slurm_gpuhealth.util.document import refuse_many_values

GPU_NAMED = re.compile(r"\bGPU (\d{1,3})\b")  # in a message

_ROOTS = ("DCGM GPU Diagnostic", "DCGM Diagnostic")
_DCGM_KEY = re.compile(r'"DCGM|"Overall Result"|"iterations"')
_OBJECT_START = re.compile(r'\{\s{0,200}"')
_PREFIXED_ROOT = re.compile(r' *([\w.-]{1,255}:)\s+"DCGM (?:GPU )?Diagnostic"')
_MAX_FALSE_STARTS = 100
_MAX_GPU_ID = 255  # DCGM writes "no GPU" as -1, signed or not
_OLD_TEST_NAMES = {"gpu_memory": "memory", "eud_test": "eud", "cpu_eud_test": "cpu_eud"}
_STATUSES = {"pass": "pass", "fail": "fail", "warn": "warn", "skip": "skip", "not_run": "skip"}

Json = dict[str, Any]


class DcgmMessage(NamedTuple):
    text: str
    error_id: Optional[int] = None  # given from DCGM 3.2 on
    error_category: Optional[int] = None


class DcgmResult(NamedTuple):
    """One test on one GPU, or on the node."""

    test: str  # as DCGM 4 spells it, as in "targeted_power"
    software: bool  # one of level 1's checks, which put no load on the GPU
    gpu: Optional[int]  # DCGM's id, which need not be nvidia-smi's index
    status: str  # "pass", "fail", "warn" or "skip"
    messages: tuple[DcgmMessage, ...] = ()


class DcgmReport(NamedTuple):
    results: tuple[DcgmResult, ...] = ()
    version: Optional[str] = None
    serials: Mapping[int, str] = {}  # by DCGM's id
    runtime_errors: tuple[str, ...] = ()  # why a run could not finish
    malformed: bool = False  # whole JSON, but not in a layout that DCGM writes


def parse_result(text: str, name: str) -> DcgmReport:
    """Return all the runs that the text holds, as one report."""
    refuse_many_values(text, name)
    try:
        reader = _Reader()
        for document in _documents(_unwrapped(text)):
            reader.add(document)
        if not reader.found:
            raise GpuHealthError(_no_result_reason(text))
        return reader.report()
    except GpuHealthError as error:
        raise GpuHealthError(printable(f"{name}: {error}")) from None


def name_of_test(shown: str) -> str:
    """Return a test's name as DCGM 4 spells it."""
    name = slug(shown)[:40] or "unnamed"
    return _OLD_TEST_NAMES.get(name, name)


class _Reader:
    def __init__(self) -> None:
        self.found = False
        self._results: list[DcgmResult] = []
        self._version: Optional[str] = None
        self._serials: dict[int, str] = {}
        self._runtime_errors: list[str] = []
        self._malformed = False

    def report(self) -> DcgmReport:
        return DcgmReport(
            tuple(dict.fromkeys(self._results)),
            self._version,
            self._serials,
            tuple(dict.fromkeys(self._runtime_errors)),
            self._malformed,
        )

    def add(self, document: Json) -> None:
        if "Overall Result" not in document and not _holds_runs(document.get("iterations")):
            self._run(document)
            return
        self.found = True
        for run in self._objects(document.get("iterations")):
            self._run(run)
        failed = any(result.status == "fail" for result in self._results)
        if document.get("Overall Result") == "Fail" and not (failed or self._runtime_errors):
            self._runtime_errors.append(str(document.get("warning", "an iteration failed")))

    def _run(self, run: Json) -> None:
        root = next((run[key] for key in _ROOTS if key in run), None)
        if root is None:
            # DCGM 4 leaves the root out when no test ran.
            self.found |= "entity_groups" in run and "metadata" in run
            return
        self.found = True
        if not isinstance(root, dict):
            self._malformed = True
            root = {"test_categories": root}
        for holder in (run, root, run.get("metadata")):
            if isinstance(holder, dict) and isinstance(holder.get("version"), str):
                self._version = shorten(printable(holder["version"]), 40) or None
        if root.get("runtime_error"):
            self._runtime_errors.append(str(root["runtime_error"]))
        self._read_serials(run)
        for category in self._objects(root.get("test_categories")):
            for test in self._objects(category.get("tests")):
                self._test(test, software=category.get("category") == "Deployment")

    def _read_serials(self, run: Json) -> None:
        by_id = run.get("GPU Device Serials")
        pairs = list(by_id.items()) if isinstance(by_id, dict) else []
        for group in filter(_is_gpu, self._objects(run.get("entity_groups"))):
            entities = self._objects(group.get("entities"))
            pairs += [(entity.get("entity_id"), entity.get("serial_num")) for entity in entities]
        for key, serial in pairs:
            gpu = _whole_number(key)
            real = isinstance(serial, str) and serial.isalnum()  # not "<<<NOT_SUPPORTED>>>"
            if gpu is not None and real and self._serials.setdefault(gpu, serial) != serial:
                raise _several_hosts()

    def _test(self, test: Json, software: bool) -> None:
        name = name_of_test(str(test.get("name", "")))
        results = [
            DcgmResult(name, software, gpu, self._status(entry), self._messages(entry))
            for entry in self._objects(test.get("results"))
            for gpu in _gpus(entry)
        ]
        summary = test.get("test_summary")
        if isinstance(summary, dict):
            # It may repeat the GPUs' own errors; keep only the others.
            known = {message for result in results for message in result.messages}
            new = tuple(message for message in self._messages(summary) if message not in known)
            status = self._status(summary)
            unexplained = status == "fail" and all(result.status != "fail" for result in results)
            if new or unexplained or not results:
                results.append(DcgmResult(name, software, None, status, new))
        self._results += results

    def _status(self, entry: Json) -> str:
        status = _STATUSES.get(slug(str(entry.get("status"))))
        self._malformed |= status is None
        return status or "skip"

    def _messages(self, entry: Json) -> tuple[DcgmMessage, ...]:
        warnings = entry.get("warnings") or []
        if isinstance(warnings, str):
            return (_message({**entry, "warning": warnings}),)
        listed = warnings if isinstance(warnings, list) else [warnings]
        spelled = [
            {"warning": warning} if isinstance(warning, str) else warning for warning in listed
        ]
        return tuple(map(_message, self._objects(spelled)))

    def _objects(self, value: Any) -> list[Json]:
        """Return a list's objects. DCGM leaves a null for each GPU that skipped a test."""
        listed = value if isinstance(value, list) else []
        objects = [item for item in listed if isinstance(item, dict)]
        if value is not None and (
            value is not listed or len(objects) + listed.count(None) < len(listed)
        ):
            self._malformed = True
        return objects


def _unwrapped(text: str) -> str:
    lines = plain_lines(text)
    hosts = {match[1] for line in lines if (match := _PREFIXED_ROOT.match(line))}
    if len(hosts) > 1:
        raise _several_hosts()
    for host in hosts:
        lines = [without_prefix(line, host) for line in lines]
    return "\n".join(lines)


def _several_hosts() -> GpuHealthError:
    return GpuHealthError("holds results of several hosts; save one host in each file")


def _documents(text: str) -> Iterator[Json]:
    decoder = json.JSONDecoder(strict=False)
    position = false_starts = 0
    while start := _OBJECT_START.search(text, position):
        try:
            document, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            position = max(error.pos, start.end())
            false_starts += 1
            if _DCGM_KEY.search(text, start.start(), position + len('"Overall Result"')):
                cause = f"the result is cut off or damaged at line {error.lineno}"
                raise GpuHealthError(f"{cause}; save all of `dcgmi diag -j`") from None
            if false_starts > _MAX_FALSE_STARTS:
                raise GpuHealthError(_no_result_reason(text)) from None
        except (RecursionError, ValueError):  # too deep, or a number too long
            raise GpuHealthError(_no_result_reason(text)) from None
        else:
            yield document


def _no_result_reason(text: str) -> str:
    if not text.strip():
        return "the file is empty"
    return "not the output of `dcgmi diag` or `dcgmi diag -j`"


def _holds_runs(value: Any) -> bool:
    runs = value if isinstance(value, list) else []
    return any(isinstance(run, dict) and root in run for run in runs for root in _ROOTS)


def _message(entry: Json) -> DcgmMessage:
    return DcgmMessage(
        str(entry.get("warning") or entry.get("warnings") or ""),
        _whole_number(entry.get("error_id")) or None,
        _whole_number(entry.get("error_category")) or None,
    )


def _is_gpu(entity: Json) -> bool:
    return bool(entity.get("entity_group", "GPU") == "GPU")


def _gpus(entry: Json) -> list[Optional[int]]:
    named = next((entry[key] for key in ("entity_id", "gpu_id", "gpu_ids") if key in entry), "")
    parts = named if isinstance(named, list) else str(named).split(",")
    numbers = map(_whole_number, parts[:_MAX_GPU_ID] if _is_gpu(entry) else [])
    return [gpu for gpu in numbers if gpu is not None and gpu <= _MAX_GPU_ID] or [None]


def _whole_number(value: Any) -> Optional[int]:
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None
