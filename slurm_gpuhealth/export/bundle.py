"""Build the archive for a vendor ticket. A part that cannot be collected is listed as missing."""

import json
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, Optional

from slurm_gpuhealth import __version__
from slurm_gpuhealth.collectors.saved import snapshot_document
from slurm_gpuhealth.config.shown import shown_settings
from slurm_gpuhealth.export import bundle_archive, redact, vendor_tools
from slurm_gpuhealth.export.bundle_summary import SummaryData, event_line, finding_line, summary
from slurm_gpuhealth.kernel.kmsg import read_since
from slurm_gpuhealth.kernel.prefilter import may_matter
from slurm_gpuhealth.model.clock import DAY, utc_stamp, utc_text
from slurm_gpuhealth.model.codec import encode
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.finding import CheckReport, HealthReport
from slurm_gpuhealth.model.kernel import KernelRecord
from slurm_gpuhealth.model.snapshot import Driver, Snapshot
from slurm_gpuhealth.model.text import printable, shorten
from slurm_gpuhealth.node.check import check_node
from slurm_gpuhealth.node.collect import collect_and_check
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.timeline import own_past, timeline
from slurm_gpuhealth.state.files import DCGM_RESULTS, RESETTING
from slurm_gpuhealth.util import log
from slurm_gpuhealth.util.files import list_directory, write_atomically
from slurm_gpuhealth.util.textfile import check_output

Progress = Callable[[str], AbstractContextManager[object]]

FORMAT, VERSION = "gpuhealth-bundle", 1
_TIMELINE_DAYS, _TIMELINE_EVENTS = 30, 5000
_KERNEL_SECONDS = 5
_KERNEL_HEAD, _KERNEL_TAIL = 500, 1000  # lines: a storm must not push out what began it
_KERNEL_WORDS = ("nvidia", "nvswitch", "pcieport", "Hardware Error", "EDAC", "Linux version")
_MAX_TEXT_BYTES = 2 << 20
_KEPT_REPORT_BYTES, _MAX_REPORT_BYTES = 30 << 20, 256 << 20
_BUG_REPORT = "nvidia-bug-report.log"


class BundleOptions(NamedTuple):
    job_output: bool = False
    bug_report_bytes: int = _MAX_REPORT_BYTES  # 0: none


class Bundle(NamedTuple):
    data: bytes
    files: tuple[str, ...]
    missing: dict[str, str]  # the reason, by the name of the part


def keep_bundle(context: Context, health: HealthReport) -> str:
    """Store a bundle in the state directory and return its path.

    Raise GpuHealthError or OSError if it cannot be written.
    """
    builder = _BundleBuilder(context, BundleOptions(False, _KEPT_REPORT_BYTES), nullcontext)
    evidence = builder.add_volatile_evidence(health)
    earlier = bundle_archive.kept_evidence(context.state)
    try:  # before the bug report, which can take a broken node down
        bundle_archive.keep_evidence(context.state, evidence)
    except OSError as error:
        log.error(f"later bundles will lack this snapshot: {error}")
    bundle = builder.finish(health, earlier)
    return bundle_archive.keep_archive(context.state, f"{builder.name}.tar.gz", bundle.data)


def make_bundle(
    context: Context, output: Optional[str], options: BundleOptions, progress: Progress
) -> Bundle:
    """Check the node now and return its bundle. Write it to output, if one is given."""
    if output is not None:
        check_output(output)
    builder = _BundleBuilder(context, options, progress)
    health = builder.check_health()
    builder.add_volatile_evidence(health)
    bundle = builder.finish(health, bundle_archive.kept_evidence(context.state))
    if output is not None:
        try:
            write_atomically(output, bundle.data, 0o600, durable=True)
        except OSError as error:
            raise GpuHealthError(f"{output}: {error.strerror}") from None
    return bundle


class _BundleBuilder:
    def __init__(self, context: Context, options: BundleOptions, progress: Progress) -> None:
        self._context, self._options, self._progress = context, options, progress
        self._made_at = time.time()
        self._files: dict[str, bytes] = {}
        self._missing: dict[str, str] = {}
        # Whoever opens a GPU makes its reset fail.
        self._skip_reason = "a GPU is being reset" if context.state.has(RESETTING) else None
        node = re.sub(r"[^\w.-]", "_", context.config.node, flags=re.ASCII)[:64]
        self.name = f"gpuhealth-{node}-{utc_stamp(self._made_at)}"

    def check_health(self) -> HealthReport:
        # The part's name is a key in manifest.json.
        with self._part("a live health check"), self._progress("Checking the node"):
            if self._skip_reason:
                raise GpuHealthError(f"{self._skip_reason}; using the last stored health check")
            with self._part("some checks"):
                return check_node(self._context, None)
            # This continues without a baseline that is unusable.
            return collect_and_check(self._context)[0]
        unknown = HealthReport(Snapshot(driver=Driver("unknown")), CheckReport())
        return self._context.state.last_health() or unknown

    def add_volatile_evidence(self, health: HealthReport) -> bundle_archive.Evidence:
        """Collect and return what a reset or a reboot would erase."""
        snapshot = health.snapshot if self._options.job_output else redact.snapshot(health.snapshot)
        evidence = bundle_archive.Evidence(
            snapshot, tuple(map(finding_line, health.report.findings))
        )
        with self._part("kernel.log"):
            evidence = evidence._replace(kernel_log=self._kernel_excerpt())
        with self._part("nvidia-smi.txt"):
            evidence = evidence._replace(nvidia_smi=self._nvidia_smi(snapshot))
        self._add_evidence("", evidence)
        return evidence

    def finish(self, health: HealthReport, earlier: list[bundle_archive.Evidence]) -> Bundle:
        state = self._context.state
        history_events: list[Event] = []
        with self._part("timeline.txt"), self._progress("Reading the history"):
            history_events = self._add_timeline()
        for number, evidence in enumerate(earlier, 1):
            stamp = utc_stamp(evidence.snapshot.taken_at or 0)
            self._add_evidence(f"earlier/{number:02}-{stamp}/", evidence)
        with self._part("dcgm"):
            self._add_dcgm_results()
        drain = state.drain_record()
        if drain:
            self._add_json("case.json", {"version": VERSION, **encode(drain)})
        self._add_json("config.json", shown_settings(self._context.config))
        with self._part(_BUG_REPORT):
            self._add_bug_report(health.snapshot)
        known = [source.snapshot for source in (*earlier, state.last_health()) if source]
        return self._pack(
            SummaryData(
                self._context.config.node, self._made_at, health, drain, history_events, known
            )
        )

    @contextmanager
    def _part(self, name: str) -> Iterator[None]:
        """Record an error in the block as the reason why this part is missing."""
        try:
            yield
        except (GpuHealthError, OSError) as error:
            self._missing[name] = str(error)

    def _add_json(self, name: str, document: object) -> None:
        self._files[name] = json.dumps(document, indent=2).encode() + b"\n"

    def _add_evidence(self, folder: str, evidence: bundle_archive.Evidence) -> None:
        self._add_json(f"{folder}snapshot.json", snapshot_document(evidence.snapshot))
        texts = {
            "findings.txt": "".join(f"{printable(line)}\n" for line in evidence.findings),
            "kernel.log": evidence.kernel_log,
            "nvidia-smi.txt": evidence.nvidia_smi,
        }
        self._files.update((folder + name, text.encode()) for name, text in texts.items() if text)

    def _kernel_excerpt(self) -> str:
        path = self._context.config.paths.kmsg
        shown = str if self._options.job_output else redact.kernel_line
        head: list[KernelRecord] = []
        tail: deque[KernelRecord] = deque(maxlen=_KERNEL_TAIL)
        cursor, count, deadline = None, 0, time.monotonic() + _KERNEL_SECONDS
        while True:
            read = read_since(path, cursor, "")
            if not read.readable:
                raise GpuHealthError(f"{path} cannot be read")
            for record in read.records:
                if may_matter(record.text) or any(word in record.text for word in _KERNEL_WORDS):
                    count += 1
                    (head if count <= _KERNEL_HEAD else tail).append(record)
            cursor = read.cursor
            if not read.more or time.monotonic() > deadline:
                break
        if read.more or count > _KERNEL_HEAD + _KERNEL_TAIL:
            self._missing["kernel.log"] = (
                f"the first {len(head)} and last {len(tail)} of the {count} lines that were read"
            )
        return "".join(
            f"{utc_text(record.time)} {self._context.config.node} kernel: "
            f"{shorten(shown(printable(record.text)), 500)}\n"
            for record in (*head, *tail)
        )

    def _nvidia_smi(self, snapshot: Snapshot) -> str:
        if self._skip_reason or snapshot.driver.state == "hung":
            raise GpuHealthError(f"not run: {self._skip_reason or 'the driver hangs'}")
        config = self._context.config
        with self._progress("Running nvidia-smi -q"):
            output = vendor_tools.query_gpus(config.paths.nvidia_smi, config.limits.probe_seconds)
        if output.error:
            self._missing["nvidia-smi.txt"] = output.error
        text = output.data[:_MAX_TEXT_BYTES].decode(errors="replace")
        return text if self._options.job_output else redact.smi_text(text)

    def _add_timeline(self) -> list[Event]:
        """Add the timeline. Return all faults, actions and diagnostics, however old."""
        history = self._context.history
        history_events = history.events(("fault", "action", "dcgm"), limit=_TIMELINE_EVENTS)
        since = self._made_at - _TIMELINE_DAYS * DAY
        recent = timeline(own_past(self._context), since, None, _TIMELINE_EVENTS)
        # On a busy node, jobs would crowd out the kernel's lines.
        recent += history.events(("kernel",), since, limit=_TIMELINE_EVENTS)
        distinct = {repr(event): event for event in (*history_events, *recent)}
        events = sorted(distinct.values(), key=lambda event: event.time)
        if not self._options.job_output:
            events = list(map(redact.event, events))
        self._files["timeline.txt"] = "".join(f"{event_line(event)}\n" for event in events).encode()
        plain = [event._asdict() for event in events]
        self._add_json("timeline.json", {"version": VERSION, "events": plain})
        return history_events

    def _add_dcgm_results(self) -> None:
        folder = self._context.state.path(DCGM_RESULTS)
        names = [] if os.path.islink(folder) else list_directory(folder)
        if not names:
            raise GpuHealthError("no diagnostic's result is stored")
        for name in names:
            data = bundle_archive.read_plain_file(os.path.join(folder, name), _MAX_TEXT_BYTES)
            if data is None:
                self._missing[f"dcgm/{name}"] = "not a plain file that can be read"
            else:
                self._files[f"dcgm/{name}"] = data

    def _add_bug_report(self, snapshot: Snapshot) -> None:
        limit = self._options.bug_report_bytes
        if self._skip_reason or not limit:
            raise GpuHealthError(f"not run: {self._skip_reason or 'not requested'}")
        safe_mode = snapshot.driver.state in ("hung", "slow", "crashed")
        with self._progress("Running nvidia-bug-report, which can take minutes"):
            output = vendor_tools.bug_report(
                self._context.config.paths.bug_report, safe_mode, limit
            )
        if output.error:
            self._missing[_BUG_REPORT] = output.error
        if output.data:
            self._files[_BUG_REPORT + output.suffix] = output.data

    def _pack(self, data: SummaryData) -> Bundle:
        page = summary(data, self._missing, self._contents())
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "made_by": f"slurm-gpuhealth {__version__}",
            "made_at": self._made_at,
            "node": data.node,
            "job_output": self._options.job_output,
            "files": list(self._files),
            "missing": self._missing,
        }
        files = {
            "summary.txt": page.encode(),
            "manifest.json": json.dumps(manifest, indent=2).encode() + b"\n",
            **self._files,
        }
        return Bundle(
            bundle_archive.archive(self.name, files, self._made_at), tuple(files), self._missing
        )

    def _contents(self) -> Iterator[str]:
        yield from self._files
        if any(name.startswith("earlier/") for name in self._files):
            yield "Under earlier/ is the node as it was at each drain, before any repair."
        if not self._options.job_output:
            yield "Users' output and process names are left out."
        if any(name.startswith(_BUG_REPORT) for name in self._files):
            yield "The bug report is as NVIDIA's script wrote it, and may name processes."
        for path in bundle_archive.kept_archives(self._context.state):
            yield f"An earlier archive is on the node: {path}"
