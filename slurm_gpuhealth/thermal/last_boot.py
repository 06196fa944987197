"""Classify how the last boot ended, from its last samples and the logs, and report it once."""

from collections.abc import Collection, Sequence
from itertools import dropwhile, islice, takewhile
from typing import Optional

from slurm_gpuhealth.checks.external import POWER_CUT
from slurm_gpuhealth.collectors.sysfs import read_boot_id
from slurm_gpuhealth.config.schema import Guard
from slurm_gpuhealth.model.clock import DAY
from slurm_gpuhealth.model.codec import encode
from slurm_gpuhealth.model.finding import is_ours
from slurm_gpuhealth.model.slurm import NodeState, SlurmError
from slurm_gpuhealth.model.snapshot import Host, Snapshot
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.drain import reconcile_drain
from slurm_gpuhealth.node.strikes import count_faults, is_repeat_offender
from slurm_gpuhealth.state import documents
from slurm_gpuhealth.state.files import KERNEL_TALLY, LAST_BOOT
from slurm_gpuhealth.thermal import blackbox, files
from slurm_gpuhealth.thermal.alerts import faults_after_overrides, is_memory_short
from slurm_gpuhealth.thermal.kernel_tally import LAST_LINES, with_counts
from slurm_gpuhealth.thermal.model import (
    BlackboxSample,
    KernelLine,
    KernelTally,
    LastBoot,
    LastBootRecord,
    ShutdownEvidence,
)
from slurm_gpuhealth.thermal.shutdown_logs import (
    has_panic_dump,
    journal_evidence,
    last_kernel_lines,
    wtmp_evidence,
)
from slurm_gpuhealth.util import log

_COMMON = 100  # a line printed this often says nothing about one moment
_CAUSES = {
    "heat": "likely heat",
    "memory": "likely out of memory",
    "power": "likely the power supply, as the power brake was on",
    "panic": "the kernel panicked",
    "unknown": "no sign of heat or short memory",
}

_LAST_SAMPLES = 10


def last_boot(context: Context) -> Optional[LastBoot]:
    """Return the stored classification, or else make one. Change nothing."""
    boot_id = read_boot_id(context.config.paths.proc)
    stored = documents.load(context.state.path(LAST_BOOT), LastBootRecord)
    if stored and stored.in_boot == boot_id:
        return stored.last_boot
    return _classify_last_boot(context, boot_id) if boot_id else None


def report_last_boot(context: Context, boot_id: str) -> None:
    """Classify the last boot, store the result and record it. Notify of a fault."""
    boot = _classify_last_boot(context, boot_id)
    # Unless this is stored, the same power cut would be counted at every sample.
    if not files.save(context.state, LAST_BOOT, LastBootRecord(boot_id, boot)) or not boot:
        return
    event = context.event("boot", boot.ending, boot.message, detail=encode(boot))
    if boot.is_fault:
        log.warning(boot.message)
        context.record_and_notify(event, context.config.observe_mode)
        _record_strike(context, boot, boot_id)
    else:
        context.record(event)


def classify_boot(
    samples: Sequence[BlackboxSample],
    evidence: Collection[ShutdownEvidence],
    lines: tuple[KernelLine, ...],
    panic_dump: bool,
    guard: Guard,
) -> LastBoot:
    """Return how a boot ended.

    Samples are ordered by uptime: the clock may have gone back, and a slow write may land late.
    """
    samples = sorted(samples, key=lambda sample: sample.uptime_seconds or 0)
    last = samples[-1]
    boot = LastBoot(last.boot_id, "unknown", None, "", tuple(samples), lines)
    state = _last_state(last)
    stop_requested = last.writer == "guard-end"
    if "clean" in evidence or (stop_requested and "abrupt" not in evidence):
        return boot._replace(ending="clean", message=f"the last boot ended in a shutdown; {state}")
    if panic_dump or any(line.text.startswith("Kernel panic") for line in lines):
        boot = boot._replace(ending="crash", cause="panic")
    elif "abrupt" in evidence or last.writer == "guard":
        boot = _with_cause(boot._replace(ending="power-cut"), last, guard)
    else:
        return boot._replace(message=f"it is unknown how the last boot ended; {state}")
    return boot._replace(message=f"the last boot ended in {_describe_failure(boot)}")


def is_planned_outage(node: NodeState) -> bool:
    """Return whether an admin has drained the node, or Slurm powers it up or reboots it."""
    return (node.drained and not is_ours(node.reason)) or node.rebooting or "POWER" in node.state


def _describe_failure(boot: LastBoot) -> str:
    what = "a crash" if boot.ending == "crash" else "a power cut or crash"
    message = f"{what}: {_CAUSES[boot.cause or 'unknown']}; {_last_state(boot.samples[-1])}"
    lines = boot.kernel_lines
    if lines and lines[-1].count >= _COMMON:
        message += f"; its last kernel line is no clue: it came {lines[-1].count:,} times"
    return message


def _with_cause(boot: LastBoot, last: BlackboxSample, guard: Guard) -> LastBoot:
    slowdowns = {name for gpu in last.gpus for name in gpu.slowdowns or ()}
    if (last.peak_c or 0) >= guard.slow_c or "hw-thermal" in slowdowns:
        return boot._replace(cause="heat")
    if is_memory_short(last.memory_free_mib, last.memory_total_mib, guard.memory_percent):
        return boot._replace(cause="memory")
    return boot._replace(cause="power" if "power-brake" in slowdowns else "unknown")


def _last_state(last: BlackboxSample) -> str:
    hottest = sorted(last.temperatures.items(), key=lambda pair: -pair[1])[:3]
    parts = [f"{name} at {celsius:g} C" for name, celsius in hottest]
    if last.peak_c != last.hottest_c:
        parts.append(f"a peak of {last.peak_c:g} C")
    if last.memory_free_mib is not None:
        parts.append(f"{last.memory_free_mib} MiB free")
    return f"last seen: {', '.join(parts) or 'no readings'}"


def _classify_last_boot(context: Context, boot_id: str) -> Optional[LastBoot]:
    config, guard = context.config, context.config.guard
    records = blackbox.newest_first(context.state)
    earlier = dropwhile(lambda sample: sample.boot_id in (boot_id, ""), records)
    last = next(earlier, None)
    if last is None:
        return None
    same_boot = takewhile(lambda sample: sample.boot_id == last.boot_id, earlier)
    samples = [last, *islice(same_boot, _LAST_SAMPLES - 1)][::-1]
    started = [sample.time - sample.uptime_seconds for sample in samples if sample.uptime_seconds]
    evidence = (
        wtmp_evidence(guard.wtmp, started),
        journal_evidence(guard.journalctl, last.boot_id, last.uptime_seconds),
    )
    tally = documents.load(context.state.path(KERNEL_TALLY), KernelTally)
    if tally is None or tally.boot_id != last.boot_id:
        tally = KernelTally()
    lines = last_kernel_lines(guard.journalctl, last.boot_id, LAST_LINES)
    panicked = has_panic_dump(config.paths.sysfs, last.time)
    counted = with_counts(lines or tally.last_lines, tally)
    return classify_boot(samples, evidence, counted, panicked, guard)


def _record_strike(context: Context, boot: LastBoot, boot_id: str) -> None:
    """Count a power cut, and drain only a repeat offender: the mains fail too."""
    recovery = context.config.recovery
    message = _describe_failure(boot)
    faults = faults_after_overrides(context, [POWER_CUT.finding(message)])
    if not faults or _is_planned_now(context):
        return
    category = "power_thermal" if boot.ending == "power-cut" else "system_software"
    event = context.event("fault", POWER_CUT.name, message, detail={"category": category})
    past = context.past_events(("fault", "action"), event.time - recovery.repeat_days * DAY)
    context.record(event)
    count = count_faults(event, past, recovery)
    if is_repeat_offender(count, recovery):
        snapshot = Snapshot(host=Host(boot_id=boot_id))
        with context.state_lock():
            log.warning(reconcile_drain(context, faults, snapshot, strikes=count).summary)
        context.wake_worker()


def _is_planned_now(context: Context) -> bool:
    try:
        return is_planned_outage(context.slurm.node(context.config.node))
    except SlurmError:
        return False
