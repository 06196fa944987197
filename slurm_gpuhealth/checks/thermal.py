"""Check temperatures, slowdowns and power limits."""

from slurm_gpuhealth.checks.registry import (
    NOT_CHECKED,
    CheckInput,
    Fault,
    GpuResult,
    check,
    each_gpu,
)
from slurm_gpuhealth.model.gpu_models import vendor_of
from slurm_gpuhealth.model.snapshot import Gpu

_NEAR_LIMIT_C = 3
_NEAR_SLOWDOWN_C = 5
_HOT_WITHOUT_LIMIT_C = 90
_USUAL_MEMORY_LIMIT_C = 95
ABSURD_C = 200


@check(
    "power-brake",
    "The power supply holds the GPU's clocks down",
    "check the power supplies and cables",
    severity="fail",
    repair_action="inspect",
    category="power_thermal",
    degraded=True,
    priority=70,
)
@each_gpu
def power_brake(gpu: Gpu, node: CheckInput) -> GpuResult:
    if gpu.slowdowns is None:
        return NOT_CHECKED
    return "the power brake holds its clocks down" if "power-brake" in gpu.slowdowns else None


@check(
    "hw-slowdown",
    "The GPU cuts its clocks to protect itself",
    "check its cooling",
    severity="fail",
    repair_action="power-cap",
    category="power_thermal",
    degraded=True,
    priority=70,
)
@each_gpu
def hardware_slowdown(gpu: Gpu, node: CheckInput) -> GpuResult:
    if gpu.slowdowns is None:
        return NOT_CHECKED
    if "hw-thermal" in gpu.slowdowns:
        return f"hardware thermal slowdown{_at(gpu)}"
    # The brake sets this bit as well.
    alone = "hw-slowdown" in gpu.slowdowns and "power-brake" not in gpu.slowdowns
    return f"hardware slowdown{_at(gpu)}" if alone else None


@check(
    "sw-thermal",
    "The driver lowers the clocks for heat",
    "check its cooling",
    repair_action="power-cap",
    category="power_thermal",
    degraded=True,
)
@each_gpu
def software_slowdown(gpu: Gpu, node: CheckInput) -> GpuResult:
    if gpu.slowdowns is None:
        return NOT_CHECKED
    return f"the driver slows it for heat{_at(gpu)}" if "sw-thermal" in gpu.slowdowns else None


@check(
    "gpu-hot",
    "The GPU is within a few degrees of its limit",
    "check its cooling",
    repair_action="power-cap",
    category="power_thermal",
    degraded=True,
)
@each_gpu
def gpu_hot(gpu: Gpu, node: CheckInput) -> GpuResult:
    heat = gpu.thermal
    if heat.margin_c is not None and abs(heat.margin_c) < ABSURD_C:
        near = heat.margin_c <= _NEAR_LIMIT_C
        return f"{heat.margin_c} C left to its limit{_at(gpu)}" if near else None
    if heat.gpu_c is None or heat.gpu_c >= ABSURD_C:
        return NOT_CHECKED
    if heat.slowdown_c:
        near = heat.gpu_c >= heat.slowdown_c - _NEAR_SLOWDOWN_C
        return f"at {heat.gpu_c} C, and slows down at {heat.slowdown_c} C" if near else None
    return f"at {heat.gpu_c} C" if heat.gpu_c >= _HOT_WITHOUT_LIMIT_C else None


@check(
    "memory-hot",
    "The GPU's memory is within a few degrees of its limit",
    "check its cooling",
    repair_action="power-cap",
    category="power_thermal",
    degraded=True,
)
@each_gpu
def memory_hot(gpu: Gpu, node: CheckInput) -> GpuResult:
    celsius, limit = gpu.thermal.memory_c, gpu.thermal.memory_max_c or _USUAL_MEMORY_LIMIT_C
    if celsius is None or celsius >= ABSURD_C:
        return NOT_CHECKED
    return f"memory at {celsius} C of {limit} C" if celsius >= limit - _NEAR_LIMIT_C else None


@check(
    "power-limit",
    "The power limit is not the default, nor the baseline's",
    "set it back",
    degraded=True,
)
@each_gpu
def power_limit(gpu: Gpu, node: CheckInput) -> GpuResult:
    limit, default = gpu.thermal.power_limit_w, gpu.thermal.default_power_limit_w
    if not limit or not default:
        return NOT_CHECKED
    baseline_gpu = node.baseline_gpu(gpu)
    if abs(limit - default) < 1 or (baseline_gpu and baseline_gpu.thermal.power_limit_w == limit):
        return None
    due = (baseline_gpu and baseline_gpu.thermal.power_limit_w) or default
    command = f"run nvidia-smi -i {gpu.index} -pl {due:g}"
    return Fault(
        f"power limit is {limit:g} W, the default {default:g} W",
        action=command if vendor_of(gpu.vendor).nvidia_smi else None,
    )


def _at(gpu: Gpu) -> str:
    return "" if gpu.thermal.gpu_c is None else f" at {gpu.thermal.gpu_c} C"
