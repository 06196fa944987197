"""Repair a node: cap a GPU's power, reset it, or reboot."""

from collections.abc import Sequence
from typing import Optional

from slurm_gpuhealth.config.schema import Paths
from slurm_gpuhealth.export.report import write_report
from slurm_gpuhealth.model.clock import HOUR
from slurm_gpuhealth.model.drain import DrainRecord, Phase
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import RepairAction
from slurm_gpuhealth.model.slurm import SlurmError, SlurmUnreachable
from slurm_gpuhealth.model.snapshot import Gpu, Process, Snapshot
from slurm_gpuhealth.model.state import PowerCap
from slurm_gpuhealth.node import drain_rules, limits
from slurm_gpuhealth.node.collect import collect_and_check
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.drain_record import notify_if_stuck, update_record
from slurm_gpuhealth.node.drain_rules import in_phase
from slurm_gpuhealth.node.evaluate import evaluate_node
from slurm_gpuhealth.node.limits import REBOOTING, SAME_SECOND, rebooting_ahead
from slurm_gpuhealth.node.observed import unlatch_after_reset
from slurm_gpuhealth.node.reset_rules import reset_group
from slurm_gpuhealth.recovery.plan import Step, after_reset
from slurm_gpuhealth.recovery.turns import report_abandoned
from slurm_gpuhealth.state.files import RESETTING
from slurm_gpuhealth.util import log
from slurm_gpuhealth.util.command import run
from slurm_gpuhealth.util.procfs import holders, processes

_RESET_SECONDS = 600
_SECONDS = 60


def reset_gpus(paths: Paths, indices: Sequence[int]) -> Optional[str]:
    """Reset these GPUs, or else all and the NVSwitches. Return why it failed, or None."""
    which = ["-i", ",".join(map(str, indices))] if indices else []
    return _failure([paths.nvidia_smi, "--gpu-reset", *which], _RESET_SECONDS)


def set_power_limit(paths: Paths, gpu_key: str, watts: float) -> Optional[str]:
    return _failure([paths.nvidia_smi, "-i", gpu_key, "-pl", f"{watts:.0f}"], _SECONDS)


def running_services(paths: Paths, units: Sequence[str]) -> tuple[str, ...]:
    return tuple(unit for unit in units if not control_service(paths, "is-active", unit))


def control_service(paths: Paths, verb: str, unit: str) -> Optional[str]:
    # A plain stop also ends the units that require this one, as slurmd may, and no start undoes it.
    alone = ["--job-mode=ignore-requirements"] if verb == "stop" else []
    return _failure([paths.systemctl, verb, *alone, "--", unit], _SECONDS)


def _failure(argv: Sequence[str], seconds: float) -> Optional[str]:
    outcome = run(argv, seconds)
    return None if outcome.status == 0 else outcome.error()


# nvidia-smi has these two let go of a GPU that it resets. /proc shortens their names.
_FABRIC_MANAGER = "nv-fabricmanage"
_FABRIC_MANAGER_UNIT = "nvidia-fabricmanager"
_MAKE_WAY = ("nvidia-persiste", _FABRIC_MANAGER)
_LET_GO_SECONDS = 5


def repair(context: Context, record: DrainRecord, step: Step, snapshot: Snapshot) -> bool:
    """Take a repair step. Return whether recovery can go on at once."""
    group = step.gpus
    if step.repair_action == "reset":
        running = processes(context.config.paths.proc)
        group = reset_group(snapshot, group, any(each.name == _FABRIC_MANAGER for each in running))
    gpus = [gpu for gpu in snapshot.gpus if not group or gpu.index in group]
    if _in_use(context, record, [process for gpu in gpus for process in gpu.processes or ()]):
        return False
    if step.repair_action == "power-cap":
        return _cap_power(context, record, gpus)
    return (
        _reset(context, record, group, gpus)
        if step.repair_action == "reset"
        else _reboot(context, record)
    )


def undo_leftovers(context: Context) -> None:
    """Start the services that a reset stopped, also after a kill. No reset may be running."""
    context.state.clear_flag(RESETTING)
    for unit in context.state.persistent().stopped_services:
        failure = control_service(context.config.paths, "start", unit)
        if failure:
            log.error(f"cannot start {unit} again: {failure}")
        with context.state_lock():
            rest = tuple(
                each for each in context.state.persistent().stopped_services if each != unit
            )
            context.state.update_persistent(stopped_services=rest)


def _in_use(context: Context, record: DrainRecord, users: Sequence[Process]) -> bool:
    if users:
        step = f"waits for pid {users[0].pid}, which uses the GPU"
        update_record(context, record, lambda record: record._replace(step=step))
        notify_if_stuck(context)
    return bool(users)


def _begin(
    context: Context,
    record: DrainRecord,
    repair_action: RepairAction,
    phase: Phase,
    step: str,
    gpus: Sequence[int] = (),
) -> DrainRecord:
    return update_record(
        context,
        record,
        lambda record: in_phase(drain_rules.undiagnosed(record), phase, step)._replace(
            attempted_actions=(*record.attempted_actions, repair_action),
            reset_for=record.reset_for if repair_action == "power-cap" else _covered(record, gpus),
        ),
    )


def _covered(record: DrainRecord, gpus: Sequence[int]) -> tuple[Optional[int], ...]:
    """Return the GPUs whose faults have had a reset, once these, or else all, have."""
    at_fault = [finding.gpu for finding in record.findings]
    return tuple(dict.fromkeys((*record.reset_for, *(gpus or at_fault))))


def _cap_power(context: Context, record: DrainRecord, gpus: Sequence[Gpu]) -> bool:
    config = context.config
    _begin(context, record, "power-cap", "drained", "power cap")
    for gpu in gpus:
        limit, default = gpu.thermal.power_limit_w, gpu.thermal.default_power_limit_w
        watts = (default or 0) * config.recovery.power_cap_percent / 100
        if not limit or not watts or limit <= watts:
            continue
        # It outlasts the diagnostic and the probation, and is stored first, so that it ends.
        hours = config.recovery.probation_hours + 1
        with context.state_lock():
            caps = (
                *context.state.persistent().power_caps,
                PowerCap(gpu.key, limit, context.clock.time(), hours * HOUR),
            )
            if not context.state.update_persistent(power_caps=caps):
                continue
        failure = set_power_limit(config.paths, gpu.key, watts)
        said = f"capped at {watts:.0f} W for {hours:g} h" if not failure else f"no cap: {failure}"
        context.record_and_notify(context.event("action", "power-cap", said, gpu.index))
    update_record(
        context,
        record,
        lambda record: record._replace(
            latched_faults=tuple(
                each for each in record.latched_faults if each.repair_action != "power-cap"
            )
        ),
    )
    return True


def _reset(
    context: Context, record: DrainRecord, group: Sequence[int], gpus: Sequence[Gpu]
) -> bool:
    config = context.config
    try:
        context.state.set_flag(RESETTING)
        # A reset of all GPUs resets the NVSwitches, which Fabric Manager must then set up again.
        wanted = (*config.recovery.stop_for_reset, *(() if group else (_FABRIC_MANAGER_UNIT,)))
        units = running_services(config.paths, tuple(dict.fromkeys(wanted)))
        with context.state_lock():
            stored = not units or context.state.update_persistent(stopped_services=units)
        for unit in units if stored else ():
            control_service(config.paths, "stop", unit)
        if _in_use(context, record, _last_holders(context, gpus)):
            return False
        _begin(context, record, "reset", "resetting", limits.RESETTING, group)
        failure = reset_gpus(config.paths, group)
    finally:
        undo_leftovers(context)
    which = ", ".join(f"GPU{index}" for index in group) or "all GPUs"
    said = f"reset of {which} failed: {failure}" if failure else f"{which} reset"
    context.record(context.event("action", "reset", said, group[0] if len(group) == 1 else None))
    # Reads what the kernel logged up to now, which the reset has dealt with too.
    evaluate_node(context, *collect_and_check(context), "recovery")
    if not failure:
        unlatch_after_reset(context, [gpu.index for gpu in gpus])

    def ended(record: DrainRecord) -> DrainRecord:
        record = record._replace(reset_failed=bool(failure))
        if failure:
            return in_phase(record, "drained", "reset failed")
        return in_phase(after_reset(record, group), "drained", "reset")

    update_record(context, record, ended)
    return True


def _last_holders(context: Context, gpus: Sequence[Gpu]) -> list[Process]:
    """Return who has the GPUs open, after a moment for our guard and hooks to let go."""
    minors = [gpu.minor for gpu in gpus if gpu.minor is not None]
    deadline = context.clock.monotonic() + _LET_GO_SECONDS
    while True:
        found = holders(context.config.paths.proc, minors)
        found = [each for each in found if each.name not in _MAKE_WAY]
        if not found or context.clock.monotonic() > deadline:
            return found
        context.clock.sleep(0.25)


def _reboot(context: Context, record: DrainRecord) -> bool:
    config = context.config

    def has_turn() -> bool:
        nodes = context.slurm.nodes()
        report_abandoned(context, nodes)
        ahead = rebooting_ahead(nodes, config, context.clock.time())
        return ahead < config.recovery.max_reboots_at_once

    turn = has_turn()
    if turn:  # claimed in the reason first, since other nodes may have seen the same room
        update_record(context, record, lambda record: record._replace(step=REBOOTING))
        context.clock.sleep(SAME_SECOND)
    if not turn or not has_turn():
        update_record(
            context, record, lambda record: record._replace(step="waits its turn to reboot")
        )
        return False
    record = update_record(
        context,
        record,
        lambda record: in_phase(record, "rebooting", REBOOTING)._replace(
            attempted_actions=(*record.attempted_actions, "reboot"),
            reset_for=_covered(record, ()),
            reboot_unconfirmed=True,
            reboot_asked_at=context.clock.time(),
        ),
    )
    context.record(context.event("action", "reboot", "asked Slurm to reboot the node"))
    try:  # now, since a diskless node keeps only what is in the fleet directory
        write_report(context)
    except (GpuHealthError, OSError) as error:
        log.error(str(error))
    try:
        context.slurm.reboot(config.node, drain_rules.reason_of(record, config))
    except SlurmUnreachable:
        raise
    except SlurmError as error:
        log.error(f"Slurm refused the reboot: {error}")
        update_record(
            context,
            record,
            lambda record: drain_rules.needing_person(record, "Slurm refused the reboot"),
        )
    else:
        update_record(context, record, lambda record: record._replace(reboot_unconfirmed=False))
    return True
