"""Set and verify a cap on the GPUs' clocks, for models that have no power limit."""

import time
from typing import Literal, NamedTuple, Optional

from slurm_gpuhealth.collectors.sysfs import read_boot_id
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.state.files import CLOCK_CAP
from slurm_gpuhealth.thermal import files
from slurm_gpuhealth.thermal.alerts import exceeds_cap
from slurm_gpuhealth.thermal.controls import set_clocks
from slurm_gpuhealth.thermal.model import GpuHeat
from slurm_gpuhealth.thermal.reader import GpuFeed

GB10_MHZ = 2000
_NO_CAP = "no clock cap is set up for this node"
_VERIFY_SECONDS = 1.5
_INTERVAL_SECONDS = 0.05
_EXCEEDED_SHARE = 0.5  # as a load ends, the clock is back up before the load reads low


class CapResult(NamedTuple):
    result: Literal["set", "lifted", "unchanged", "pass", "fail", "inconclusive"]
    mhz: Optional[int]
    message: str


def cap_clocks(context: Context, mhz: Optional[int]) -> CapResult:
    """Cap the clocks at mhz. None means the configured cap, and 0 lifts it."""
    config = context.config
    if mhz is None and config.guard.clock_cap_mhz == 0:  # it needs no driver to say so
        return CapResult("unchanged", None, _NO_CAP)
    gpus = _readings(context, 0)[0]
    if mhz is None:
        mhz = _configured(context, gpus)
        if not mhz:
            return CapResult("unchanged", None, _NO_CAP)
    if not gpus:
        raise GpuHealthError("cannot set the GPU clocks: NVML lists no GPU")
    change = f"capped at {mhz} MHz until the next boot" if mhz else "no longer capped"
    if config.observe_mode:
        return CapResult(
            "unchanged", mhz or None, f"observe mode: the GPU clocks would be {change}"
        )
    limits = {gpu.index: mhz or None for gpu in gpus}
    failure = set_clocks(limits, config.limits.probe_seconds).failure
    if failure:
        raise GpuHealthError(f"cannot set the GPU clocks: {failure}")
    cap = files.ClockCap(read_boot_id(config.paths.proc) or "", mhz) if mhz else None
    files.save(context.state, CLOCK_CAP, cap)
    message = f"the GPU clocks are {change}"
    context.record(context.event("action", "clock-cap", message))
    context.flush()
    return CapResult("set" if mhz else "lifted", mhz or None, message)


def verify_cap(context: Context, mhz: Optional[int]) -> CapResult:
    """Check that no GPU under load runs above the cap."""
    seen = _readings(context, _VERIFY_SECONDS)
    boot_id = read_boot_id(context.config.paths.proc) or ""
    cap = mhz or files.active_cap(context.state, boot_id) or _configured(context, seen[0])
    if not cap:
        return CapResult("inconclusive", None, _NO_CAP)
    loaded: dict[str, list[GpuHeat]] = {}
    for gpu in (gpu for gpus in seen for gpu in gpus if exceeds_cap(gpu, cap) is not None):
        loaded.setdefault(gpu.label, []).append(gpu)
    if not loaded:
        message = "no GPU is under load, and an idle clock says nothing of the cap; run some work"
        return CapResult("inconclusive", cap, message)
    for label, readings in loaded.items():
        over = [gpu.clock_mhz for gpu in readings if exceeds_cap(gpu, cap)]
        if len(over) > len(readings) * _EXCEEDED_SHARE:
            return CapResult(
                "fail", cap, f"{label} runs at {over[-1]} MHz, above the cap of {cap} MHz"
            )
    return CapResult("pass", cap, f"the cap of {cap} MHz holds under load on {', '.join(loaded)}")


def _configured(context: Context, gpus: list[GpuHeat]) -> Optional[int]:
    chosen = context.config.guard.clock_cap_mhz
    return GB10_MHZ if chosen is None and any(gpu.is_gb10 for gpu in gpus) else chosen


def _readings(context: Context, seconds: float) -> list[list[GpuHeat]]:
    """Return a first reading, and those that follow it within the seconds."""
    timeout = context.config.limits.probe_seconds
    feed = GpuFeed(_INTERVAL_SECONDS, timeout)
    deadline = time.monotonic() + timeout
    readings: list[list[GpuHeat]] = []
    try:
        while time.monotonic() < deadline and not feed.failed:
            if feed.wait(_INTERVAL_SECONDS):
                deadline = deadline if readings else time.monotonic() + seconds
                readings.append([gpu.heat for gpu in feed.gpus])
        if not readings:
            raise GpuHealthError(f"NVML {feed.error or 'gives no answer'}")
    finally:
        feed.close()
    return readings
