"""Tell whether a reset or a diagnostic of ours still has the GPUs."""

from slurm_gpuhealth.model.clock import MINUTE, within
from slurm_gpuhealth.model.finding import Finding
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.state.files import RESETTING, LockName

_LONGEST_RESET_SECONDS = 30 * MINUTE


def is_resetting(context: Context) -> bool:
    """Return whether a worker is in a reset now. A killed one leaves its flag, but not its lock."""
    return context.state.has(RESETTING) and _is_locked(context, "worker")


def guard_must_wait(context: Context) -> bool:
    """Return whether the guard must leave NVML to a reset. One that hangs must not blind it."""
    began = context.state.flag_time(RESETTING)
    return within(began, context.clock.time(), _LONGEST_RESET_SECONDS) and is_resetting(context)


def gpu_busy(context: Context, in_worker: bool = False) -> tuple[Finding, ...]:
    """Return a transient fault while no job may have the GPUs."""
    if not in_worker and is_resetting(context):
        message = "a GPU reset is still running"
    elif _is_locked(context, "dcgm"):
        message = "a diagnostic has not stopped yet"
    else:
        return ()
    from slurm_gpuhealth.checks.external import GPU_BUSY

    return (GPU_BUSY.finding(message)._replace(transient=True),)


def _is_locked(context: Context, name: LockName) -> bool:
    if not context.state.has(f"{name}.lock"):
        return False
    lock = context.state.lock(name, 0.1)  # another hook may be asking the same
    with lock as free:
        return not free and not lock.error
