"""Evaluate what was read of the GPUs while a burn-in loaded them. This is pure."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Optional

from slurm_gpuhealth.checks.external import STRESS_COUNTERS, STRESS_ERROR, STRESS_HOT
from slurm_gpuhealth.checks.thermal import ABSURD_C
from slurm_gpuhealth.diag.stress_model import StressResult
from slurm_gpuhealth.model.finding import Finding
from slurm_gpuhealth.model.snapshot import Gpu

_TOO_HOT_WITHOUT_LIMIT_C = 95
_THERMAL_SLOWDOWNS = frozenset(("sw-thermal", "hw-thermal"))  # the power cap is what load is for
_COUNTERS = {
    "link_errors": "link errors",
    "link_recoveries": "link recoveries",
    "pcie_replays": "PCIe replays",
}


def too_hot(gpu: Gpu) -> Optional[str]:
    """Return why the load must end at once, or None."""
    heat = gpu.thermal
    limit = heat.slowdown_c or _TOO_HOT_WITHOUT_LIMIT_C
    if heat.gpu_c is not None and limit <= heat.gpu_c < ABSURD_C:
        return f"reached {heat.gpu_c} C"
    if heat.margin_c is not None and -ABSURD_C < heat.margin_c < 0:
        return f"went {-heat.margin_c} C past its limit"
    if heat.memory_max_c and heat.memory_max_c < (heat.memory_c or 0) < ABSURD_C:
        return f"reached {heat.memory_c} C in its memory"
    return "slowed down in hardware for heat" if "hw-thermal" in (gpu.slowdowns or ()) else None


def load_findings(readings: Sequence[Gpu]) -> Iterator[Finding]:
    """Yield the findings in one GPU's readings, of which the first is from before the load."""
    first, last = readings[0], readings[-1]
    slowed = [gpu for gpu in readings if _THERMAL_SLOWDOWNS.intersection(gpu.slowdowns or ())]
    if why := too_hot(last):
        yield STRESS_HOT.finding(f"{why}, so the burn-in was stopped", last.index)
    elif len(slowed) > 1:  # a single reading may be a spike before the fans catch up
        hottest = _hottest(readings)
        seen = f"slowed for heat in {len(slowed)} of {len(readings)} readings under load"
        yield STRESS_HOT.finding(seen + (f", at up to {hottest} C" if hottest else ""), last.index)
    before, after = first.memory, last.memory
    if count := _growth(before.volatile_uncorrectable, after.volatile_uncorrectable):
        yield STRESS_ERROR.finding(f"uncorrectable ECC errors under load: {count}", last.index)
    grown = {
        "correctable ECC errors": _growth(before.volatile_correctable, after.volatile_correctable),
        **{
            words: _growth(first.counters.get(name), last.counters.get(name))
            for name, words in _COUNTERS.items()
        },
    }
    if counts := ", ".join(f"{words} +{count}" for words, count in grown.items() if count):
        yield STRESS_COUNTERS.finding(f"under load: {counts}", last.index)


def with_readings(result: StressResult, readings: Sequence[Gpu]) -> StressResult:
    """Add the GPU's highest temperature, and its usual power and clock once it is warm."""
    warm = [gpu.thermal for gpu in readings[len(readings) // 2 :]]
    watts = [heat.power_w for heat in warm if heat.power_w]
    clocks = [heat.clock_mhz for heat in warm if heat.clock_mhz]
    return result._replace(
        max_c=_hottest(readings),
        power_w=round(median(watts)) if watts else None,
        clock_mhz=round(median(clocks)) if clocks else None,
    )


def _hottest(readings: Sequence[Gpu]) -> Optional[int]:
    read = (gpu.thermal.gpu_c for gpu in readings)
    return max((celsius for celsius in read if celsius and celsius < ABSURD_C), default=None)


def _growth(before: Optional[int], after: Optional[int]) -> int:
    return 0 if before is None or after is None else max(after - before, 0)
