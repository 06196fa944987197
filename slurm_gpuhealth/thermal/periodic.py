"""The periodic hook's share of the guard's work, on a node where no guard runs."""

import time

from slurm_gpuhealth.model.finding import HealthReport
from slurm_gpuhealth.model.snapshot import Gpu
from slurm_gpuhealth.model.state import ActiveAlerts
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.state.files import GUARD_ALERTS, GUARD_UNDO
from slurm_gpuhealth.thermal import alerts
from slurm_gpuhealth.thermal.blackbox import recent_temperatures
from slurm_gpuhealth.thermal.model import GpuHeat, GpuReading, HostResources
from slurm_gpuhealth.thermal.recorder import record_sample, sample_of
from slurm_gpuhealth.thermal.sensors import find_zones, read_resources, read_scratch, read_sensors


def on_periodic(context: Context, health: HealthReport) -> None:
    """Undo what a dead guard left, write a sample and update the alerts, unless a guard runs."""
    config, state = context.config, context.state
    with state.lock("guard") as unguarded:
        if unguarded and state.has(GUARD_UNDO):
            # Rare, so a healthy run should not pay for the import.
            from slurm_gpuhealth.thermal.undo import load_applied_limits, undo

            undo(context, load_applied_limits(context))
    if not unguarded:
        return
    gpus = [GpuReading(_heat_of(gpu)) for gpu in health.snapshot.gpus]
    scratch = read_scratch(config.guard.scratch)
    resources = read_resources(config.paths.proc)._replace(scratch_free_percent=scratch)
    reading = read_sensors(find_zones(config.paths.sysfs), gpus, config.guard.ignore_sensors)
    record_sample(context, sample_of(context, reading._replace(resources=resources)))
    if state.has(GUARD_ALERTS) or any(alerts.resource_findings(resources, (), config.guard)):
        _update_alerts(context, resources)


def _heat_of(gpu: Gpu) -> GpuHeat:
    heat = gpu.thermal
    values = (heat.gpu_c, heat.power_w, heat.clock_mhz, gpu.utilisation, gpu.slowdowns)
    return GpuHeat(gpu.index, gpu.name, gpu.uuid, *values)


def _update_alerts(context: Context, resources: HostResources) -> None:
    guard, before = context.config.guard, context.state.guard_alerts(time.time())
    recent = [celsius for _, celsius in recent_temperatures(context)]
    hold = alerts.remaining_hold(before, time.time(), recent, resources, guard)
    findings = (*hold, *alerts.resource_findings(resources, before.findings, guard))
    alerts.save_alerts(context, ActiveAlerts(findings, before.stopped_at))
    for event in alerts.change_events(context, before.findings, findings):
        context.record_and_notify(event, context.config.observe_mode)
    faults = alerts.faults_after_overrides(context, findings)
    if faults != alerts.faults_after_overrides(context, before.findings):
        alerts.update_drain(context, faults)
