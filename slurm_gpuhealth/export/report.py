"""Update this node's fleet report in the state directory, and copy it to the fleet directory."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Optional

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.export import fleet_copy, report_past
from slurm_gpuhealth.export.report_load import with_load
from slurm_gpuhealth.export.report_now import with_findings, with_observed, with_state
from slurm_gpuhealth.export.report_store import Progress, load_stored, store
from slurm_gpuhealth.model.clock import DAY
from slurm_gpuhealth.model.event import RESTORED
from slurm_gpuhealth.model.finding import HealthReport, reason_for
from slurm_gpuhealth.model.report import GpuRecord, OpenJob, Report, Setup, TemperaturePoint
from slurm_gpuhealth.model.snapshot import Gpu, Snapshot
from slurm_gpuhealth.model.state import JobRecord
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.state import reports
from slurm_gpuhealth.state.files import FLEET_REPORT, State
from slurm_gpuhealth.state.history import History, HistoryError
from slurm_gpuhealth.util import log

if TYPE_CHECKING:
    from slurm_gpuhealth.model.drain import DrainRecord


_MAX_OPEN_JOBS = 32


def write_report(context: Context, health: Optional[HealthReport] = None) -> None:
    """Update the report, and copy it to the fleet directory with the node's state and history.

    Raise GpuHealthError or OSError. A mount that hangs blocks at most one process.
    """
    config, state = context.config, context.state
    with state.lock("report", config.limits.file_seconds):
        health = health or state.last_health()
        if config.paths.fleet is None or health is None:
            return
        if not state.has(FLEET_REPORT):
            from slurm_gpuhealth.node.membership import is_outside_slurm

            if is_outside_slurm(context):
                return
        before = fleet_copy.restore(context)  # first, or this report would overwrite the past
        data = store(state, *_updated_report(context, health))
        copy, events = fleet_copy.updated(context, before)

        def write(directory: str) -> None:
            try:  # in this order, so that whoever sees a verdict in the report finds its events
                if copy != before:
                    fleet_copy.write(directory, config.node, copy, events, context.clock.time())
            finally:
                reports.write(directory, config.node, data)

        fleet_copy.in_fleet(context, write)


def own_report(context: Context, health: HealthReport) -> Report:
    """Return this node's current report. This writes nothing, and works for any user."""
    return _updated_report(context, health)[0]


def with_health(
    last: Report, health: HealthReport, drain: "Optional[DrainRecord]", config: Config, now: float
) -> Report:
    """Return the last report, updated with this health check and drain record."""
    snapshot, faults = health.snapshot, health.report.faults
    if drain and not drain.reason_set and not drain.diag_only:
        drain = _without_cleared_faults(drain, health)
    if drain and not (drain.diag_only and faults):
        # Only a drained node pays for this import.
        from slurm_gpuhealth.node.drain_rules import reason_of

        findings, reason = drain.findings, reason_of(drain, config)
    else:
        findings = faults or health.report.findings
        reason = reason_for(findings) if findings else ""
    failed = bool(faults or (drain and not drain.diag_only))
    gpus = _gpus(snapshot, last.gpus, keep_missing=failed or not snapshot.gpus)
    report = last._replace(
        node=config.node,
        time=round(snapshot.taken_at or now, 3),
        status="fail" if failed else "warn" if findings else "ok",
        cause=findings[0].check if findings else "",
        reason=reason,
        step=drain.step if drain else "",
        out_since=round(drain.opened_at, 3) if drain and drain.reason_set else None,
        serial=snapshot.host.serial or last.serial,
        setup=_setup(snapshot, gpus, last.setup),
        gpus=gpus,
    )
    return with_findings(report, health, drain, config)


def with_temperatures(
    report: Report, loaded: Mapping[str, int], series: Sequence[TemperaturePoint]
) -> Report:
    gpus = (
        gpu._replace(loaded_celsius=loaded.get(Gpu(gpu.gpu, uuid=gpu.uuid, bus_id=gpu.bus_id).key))
        for gpu in report.gpus
    )
    return report._replace(gpus=tuple(gpus), temperatures=tuple(series))


def _without_cleared_faults(drain: "DrainRecord", health: HealthReport) -> "Optional[DrainRecord]":
    """Drop faults that have cleared: a drain record stays open until Slurm answers."""
    if not health.snapshot.shows_gpus:
        return drain
    current = {fault.key for fault in (*health.report.faults, *drain.latched_faults)}
    findings = tuple(finding for finding in drain.findings if finding.key in current)
    return drain._replace(findings=findings) if findings else None


def _gpus(
    snapshot: Snapshot, last: Sequence[GpuRecord], keep_missing: bool
) -> tuple[GpuRecord, ...]:
    """List the GPUs. Keep the record of one that stopped answering: an RMA needs its serial."""
    known = {record.bus_id: record for record in last if record.bus_id}
    records = [
        _record(gpu)
        for gpu in snapshot.gpus
        if not (gpu.lost and (gpu.bus_id in known or _is_known_by_index(gpu, last)))
    ]
    if keep_missing or len(records) < len(snapshot.gpus):
        present = {record.bus_id for record in records}
        gone = (record for bus_id, record in known.items() if bus_id not in present)
        records += [record._replace(missing=True, celsius=None) for record in gone]
    return tuple(sorted(records, key=lambda record: record.gpu))


def _is_known_by_index(gpu: Gpu, last: Sequence[GpuRecord]) -> bool:
    return gpu.bus_id is None and any(record.gpu == gpu.index and record.bus_id for record in last)


def _record(gpu: Gpu) -> GpuRecord:
    celsius = gpu.thermal.gpu_c
    return GpuRecord(
        gpu.index,
        gpu.name,
        gpu.uuid,
        gpu.serial,
        gpu.bus_id,
        gpu.slot,
        gpu.vbios,
        gpu.pcie.max_gen,
        gpu.pcie.width,
        None if gpu.links is None else sum(link.up for link in gpu.links),
        celsius if celsius and celsius > 0 else None,
        missing=gpu.lost is not None,
    )


def _setup(snapshot: Snapshot, gpus: Sequence[GpuRecord], last: Setup) -> Setup:
    host, ports = snapshot.host, snapshot.rdma_ports
    return Setup(
        model=_joined(gpu.model for gpu in gpus),
        gpus=len(gpus),
        product=host.product,
        driver=snapshot.driver.version or last.driver,  # one that hangs does not give it
        vbios=_joined(gpu.vbios for gpu in gpus),
        bios=host.bios,
        kernel=host.kernel,
        nic_firmware=_joined(port.firmware for port in ports or ()),
        rdma_ports_up=sum(bool(port.active) for port in ports) if ports else None,
    )


def _joined(values: Iterable[Optional[str]]) -> Optional[str]:
    return ", ".join(sorted({value for value in values if value})) or None


def _updated_report(context: Context, health: HealthReport) -> tuple[Report, Progress]:
    config, state, now = context.config, context.state, time.time()
    report, progress = load_stored(state) or (Report(config.node, 0), Progress())
    # A later run may have overtaken this one.
    if (health.snapshot.taken_at or now) < report.time - 0.001 < now:
        health = state.last_health() or health
    health, drain = with_observed(health, context), state.drain_record()
    report = with_state(with_health(report, health, drain, config, now), drain, context)
    try:
        history = History(state, config.limits.history_days)
        delta = history.since(progress.cursor, report_past.window_start(now), now - DAY)
    except HistoryError as error:
        log.warning(f"history unavailable, reporting without new events: {error}")
        delta = None
    if delta:
        new = [event for event in delta.events if RESTORED not in event.detail]
        report, weeks = report_past.with_events(report, progress.weeks, new, config.policy, now)
        progress = Progress(delta.cursor, weeks)
        report = with_temperatures(report, delta.loaded_celsius, delta.temperatures)
    jobs = [
        job for job in map(state.job, state.job_ids()[-_MAX_OPEN_JOBS:]) if job and not job.stopped
    ]
    boot_id = health.snapshot.host.boot_id
    open_jobs = tuple(_open_job(state, job, boot_id or job.boot_id) for job in jobs)
    running = [job for job, run in zip(jobs, open_jobs) if not run.cut_off]
    return with_load(report, health.snapshot, running)._replace(open_jobs=open_jobs), progress


def _open_job(state: State, record: JobRecord, boot_id: str) -> OpenJob:
    job = OpenJob(record.id, round(record.started_at), record.boot_id != boot_id)
    watched = state.watched(record)
    if not watched or not watched.quiet:
        return job
    last, seconds = watched.quiet.last, round(watched.quiet.seconds, 1)
    return job._replace(quiet_seconds=seconds, waits=last.waits, pids=" ".join(map(str, last.pids)))
