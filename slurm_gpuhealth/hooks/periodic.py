"""The periodic hook: check an idle or busy node, and run the housekeeping that is due."""

from collections.abc import Sequence
from typing import Optional

from slurm_gpuhealth.checks.overrides import active_silences
from slurm_gpuhealth.collectors.live import LiveProbe
from slurm_gpuhealth.collectors.nvml import NvmlProbe
from slurm_gpuhealth.collectors.sysfs import read_boot_id
from slurm_gpuhealth.export.publish import publish
from slurm_gpuhealth.model.clock import HOUR, MINUTE, within
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import Finding, HealthReport
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.node.busy import is_resetting
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.recovery.new_gpu import diagnose_new_gpu, notice_new_gpus
from slurm_gpuhealth.state.files import REQUESTS, RESETTING
from slurm_gpuhealth.util import log

_FRESH_BOOT_SECONDS = 30 * MINUTE


def periodic(context: Context, nvml: Optional[NvmlProbe] = None) -> None:
    state = context.state
    lock = state.lock("periodic")
    with lock as locked:
        if not locked and not lock.error:
            return
        if state.has(RESETTING) and context.config.observing and not is_resetting(context):
            from slurm_gpuhealth.recovery.actions import undo_leftovers

            undo_leftovers(context)  # no worker will
        if state.has(RESETTING):  # a health check would hold the GPU open, or find it missing
            context.wake_worker()
            return
        if state.has_drain_record() and _last_reader_is_stuck(context):
            log.warning(
                "periodic: skipped; the last run's NVML reader is still stuck in the driver"
            )
            if last := state.last_health():
                _watch_jobs(context, last.snapshot, ())
            return
        if context.config.paths.fleet:
            _follow_fleet(context)
        probe = LiveProbe(context.config, nvml=nvml, with_inforom=True)
        # Imported while the probe's children work.
        from slurm_gpuhealth.hooks.bmc import with_bmc
        from slurm_gpuhealth.hooks.cuda_test import watch_fabric_manager, with_due_test, with_retest
        from slurm_gpuhealth.node.collect import collect_and_check
        from slurm_gpuhealth.node.evaluate import evaluate_node
        from slurm_gpuhealth.thermal.periodic import on_periodic

        health, node = collect_and_check(context, probe, "periodic")
        health = with_retest(context, health)
        watch_fabric_manager(context, health.snapshot)
        evaluation = with_due_test(context, evaluate_node(context, health, node, "periodic"))
        if evaluation.faults:
            log.warning(f"periodic: {evaluation.summary}")
        suspect_events = [event for event in evaluation.events if event.effect == "diagnose"]
        if evaluation.suspects or suspect_events:
            from slurm_gpuhealth.kernel.events import finding_of
            from slurm_gpuhealth.recovery.request import request_diagnostic_for

            suspect = (
                finding_of(suspect_events[0], health.snapshot)
                if suspect_events
                else evaluation.suspects[0]
            )
            summary = request_diagnostic_for(context, health.snapshot, suspect)
            log.info(f"periodic: {suspect.check}: {summary}")
        on_periodic(context, health)
        _watch_jobs(context, health.snapshot, evaluation.faults)
        _run_housekeeping(context, health)
        persistent = state.persistent()
        if state.has(REQUESTS) and state.requests().validation:
            context.start("validate")  # which wakes the worker when it ends
        elif state.has_drain_record() or persistent.stopped_services or persistent.stopped_jobs:
            context.wake_worker()
        if state.pending_requeues():
            context.start("requeue")
        health = with_bmc(context, evaluation.health)  # last, since a BMC is slow
    publish(context, health)
    log.lap("publish")


def _follow_fleet(context: Context) -> None:
    """Get a lost state back and take new requests, before anything is decided without them."""
    from slurm_gpuhealth.export.fleet_copy import restore
    from slurm_gpuhealth.recovery.fleet_requests import take_requests

    try:
        with context.state.lock("report", context.config.limits.file_seconds):
            restore(context)
        take_requests(context)
    except GpuHealthError as error:
        log.error(f"periodic: {error}")


def _watch_jobs(context: Context, snapshot: Snapshot, faults: Sequence[Finding]) -> None:
    job_ids = context.state.job_ids()
    context.state.forget_watched_but(job_ids)
    if not job_ids:
        return
    from slurm_gpuhealth.hooks.running_jobs import watch_jobs

    try:
        watch_jobs(context, snapshot, faults)
    except Exception as error:  # the node's recovery and its report must not depend on it
        log.error(f"periodic: internal error with running jobs: {type(error).__name__}: {error}")


def _last_reader_is_stuck(context: Context) -> bool:
    """Return whether the last NVML reader is still stuck in the driver.

    Each further health check would leave one more process that cannot be killed.
    """
    health, proc = context.state.last_health(), context.config.paths.proc
    if not health or health.snapshot.host.boot_id != read_boot_id(proc):
        return False
    pid = health.snapshot.driver.stuck_pid
    if pid is None:
        return False
    from slurm_gpuhealth.util.procfs import read_stat

    stat = read_stat(proc, pid)
    record = context.state.drain_record() if stat and stat.state == "D" else None
    return bool(record and record.reason_set)


def _run_housekeeping(context: Context, health: HealthReport) -> None:
    persistent, now = context.state.persistent(), context.clock.time()
    boot_id = read_boot_id(context.config.paths.proc)
    booted = persistent.boot_id != boot_id
    caps_due = any(not within(cap.since, now, cap.seconds) for cap in persistent.power_caps)
    if caps_due or len(active_silences(persistent.silences, now)) < len(persistent.silences):
        from slurm_gpuhealth.hooks.housekeeping import expire

        expire(context, health)
    if booted or not within(persistent.tidied_at, now, HOUR):
        from slurm_gpuhealth.hooks.housekeeping import compare_with_slurm

        # At the first run on a node, only the uptime tells whether it has just booted.
        uptime = health.snapshot.host.uptime_seconds
        fresh = booted and (persistent.boot_id is not None or (uptime or 0) < _FRESH_BOOT_SECONDS)
        compare_with_slurm(context, health, boot_id, fresh)
        diagnose_new_gpu(context, health.snapshot)
    notice_new_gpus(context, health.snapshot)
    failed_at = persistent.start_failed_at
    healthy = health.snapshot.shows_gpus and not health.report.faults
    if failed_at and within(failed_at, now, HOUR) and healthy and not context.config.observing:
        from slurm_gpuhealth.hooks.housekeeping import lift_late_prolog_error

        lift_late_prolog_error(context, failed_at)
    if context.config.active.idle_hours:
        from slurm_gpuhealth.hooks.idle_tests import start_if_due

        start_if_due(context)
