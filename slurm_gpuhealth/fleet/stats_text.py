"""Word the reliability figures, for `gpuhealth stats` and the HTML page."""

from typing import Any

from slurm_gpuhealth.fleet.run_length import RESTART_SECONDS, SAVE_SECONDS, RunLength
from slurm_gpuhealth.fleet.stats import Stats
from slurm_gpuhealth.model.clock import DAY, HOUR, MINUTE
from slurm_gpuhealth.model.text import pluralize

RUN_LENGTH_HEADINGS = ("Job's nodes", "Runs for", "Checkpoint every", "Useful time")

_FEW_FAULTS = 10


def total_rows(stats: Stats) -> list[list[str]]:
    total = stats.total
    repairs = f"{format_hours(total.mttr_hours)}, over {pluralize(total.repairs, 'repair')}"
    repairs = repairs if total.repairs else "no repair has ended" if total.unrepaired else "-"
    still_out = f"; {total.unrepaired:,} still out" if total.unrepaired else ""
    rate = f", or {format_figure(total.faults_per_1000_node_days)} per 1,000 node-days"
    parts = f"{total.gpu_hours_drained:,.1f} drained, {total.gpu_hours_in_jobs:,.1f} in failed jobs"
    return [
        ["Availability", f"{total.availability:.3%}"],
        ["Faults", f"{total.faults:,}{rate if stats.has_rates else ''}"],
        ["MTBF of a node", format_hours(total.mtbf_hours if stats.has_rates else None)],
        ["Time to repair", repairs + still_out],
        ["Jobs interrupted", f"{total.jobs_interrupted:,}"],
        ["GPU-hours lost", f"{total.gpu_hours_lost:,.1f} ({parts})"],
    ]


def run_length_basis(
    faults: int, save: float = SAVE_SECONDS, restart: float = RESTART_SECONDS
) -> str:
    basis = "At this rate" if faults else "With no fault, these are lower bounds (95%)"
    if 0 < faults < _FEW_FAULTS:
        basis = f"Roughly, from only {pluralize(faults, 'fault')}"
    return (
        f"{basis}, if a checkpoint takes {format_hours(save / HOUR)}"
        f" and a restart {format_hours(restart / HOUR)}"
    )


def run_length_row(length: RunLength) -> list[str]:
    nodes, runs, interval, useful = length
    return [f"{nodes:,}", format_hours(runs), format_hours(interval), f"{useful:.1%}"]


def format_figure(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if value >= 10 else f"{value:.2f}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def format_hours(hours: Any) -> str:
    if hours is None:
        return "-"
    seconds = hours * HOUR
    for size, unit in ((DAY, "days"), (HOUR, "h"), (MINUTE, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds:.0f} s"
