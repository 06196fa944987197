"""The commands `guard`, `clock-cap`, `blackbox` and `thermal`."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Optional

import click

from slurm_gpuhealth.cli.options import given_config, json_option, node_context, since_option
from slurm_gpuhealth.cli.remote import over_ssh
from slurm_gpuhealth.cli.render import format_time, print_json, print_table
from slurm_gpuhealth.model.codec import encode
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.text import printable
from slurm_gpuhealth.node.settings import open_context
from slurm_gpuhealth.thermal.blackbox import samples
from slurm_gpuhealth.thermal.clock_cap import cap_clocks, verify_cap
from slurm_gpuhealth.thermal.last_boot import last_boot
from slurm_gpuhealth.thermal.model import BlackboxSample, LastBoot
from slurm_gpuhealth.thermal.profile import LEVELS_C, SensorProfile, thermal_report
from slurm_gpuhealth.thermal.service import run_guard
from slurm_gpuhealth.thermal.undo import undo_if_unguarded

_EXIT_STATUS = {"fail": 1, "inconclusive": 3}

_TABLE_ROWS = 30
_PLOT_COLUMNS, _PLOT_ROWS = 72, 10
_HEADINGS = ("Time", "GPU C", "Zone C", "Peak C", "W", "MHz", "Use %", "Load", "Free MiB", "Notes")

_HOTTER_C = 10  # than its siblings, before we say so


@click.command()
@click.option("--undo", is_flag=True, help="Only undo a dead guard's limits and pauses.")
def guard(undo: bool) -> None:
    """Watch the temperatures, and slow or pause work before the node overheats.

    It runs until it is stopped, and writes the black box. On a GB10 it acts in stages from 89 C.
    On other models it records and warns, until guard.profile says otherwise. However it ends,
    paused work continues and limits are restored.

    \b
    Examples:
      systemctl enable --now /opt/gpuhealth/etc/systemd/gpuhealth-guard.service
      gpuhealth guard --config test.toml
    """

    context = open_context(given_config())
    context.flush()
    if not undo:
        run_guard(context, _echo)
        return
    done = undo_if_unguarded(context)
    if done is None:
        raise GpuHealthError("a guard is running; stop it, and it undoes its limits and pauses")
    click.echo(
        "Nothing is throttled or paused." if done else "The GPU clocks could not be restored yet."
    )
    click.get_current_context().exit(0 if done else 1)


@click.command("clock-cap")
@click.option("--mhz", type=click.IntRange(100, 100_000), metavar="N", help="The highest clock.")
@click.option("--lift", "--clear", "lift", is_flag=True, help="Take the cap off.")
@click.option("--verify", is_flag=True, help="Change nothing: see whether it holds under load.")
@json_option
@over_ssh()
def clock_cap(mhz: Optional[int], lift: bool, verify: bool, as_json: bool) -> None:
    """Cap the GPU clocks until the next boot, or verify the cap.

    The cap is guard.clock_cap_mhz: by default 2000 on a GB10, and none elsewhere. --verify exits
    1 if a GPU under load runs above it, and 3 if no GPU is under load: an idle GB10 shows its
    full clock, capped or not.

    \b
    Examples:
      gpuhealth clock-cap
      gpuhealth clock-cap --mhz 1800
      gpuhealth clock-cap --verify
    """

    if lift and (verify or mhz):
        raise click.UsageError("--lift goes with neither --mhz nor --verify")
    context = node_context()
    capped = verify_cap(context, mhz) if verify else cap_clocks(context, 0 if lift else mhz)
    if as_json:
        print_json(capped._asdict())
    else:
        click.echo(capped.message)
    click.get_current_context().exit(_EXIT_STATUS.get(capped.result, 0))


@click.command()
@since_option()
@click.option("--last-boot", "before_boot", is_flag=True, help="Only the boot before this one.")
@click.option(
    "--limit",
    type=click.IntRange(0, 1 << 32),
    metavar="N",
    help=f"The newest N samples; 0 for all. [default: {_TABLE_ROWS}; all with --since or --json]",
)
@json_option
@over_ssh()
def blackbox(
    since: Optional[float], before_boot: bool, limit: Optional[int], as_json: bool
) -> None:
    """Show the node's heat and load minute by minute, and how its last boot ended.

    The table has the hottest GPU and zone, the GPUs' total power, their lowest clock and their
    highest use. --json has every sensor.

    \b
    Examples:
      gpuhealth blackbox
      gpuhealth blackbox --last-boot
      gpuhealth blackbox --since 7d --json > n1.json
    """
    context = node_context()
    boot = last_boot(context)
    found = samples(context, since)
    if before_boot:
        found = (sample for sample in found if boot and sample.boot_id == boot.boot_id)
    if limit is None and since is None and not as_json:
        limit = _TABLE_ROWS
    records = list(islice(found, limit or None))[::-1]
    if as_json:
        plain = [{**encode(sample), "hottest_c": sample.hottest_c} for sample in records]
        print_json({"node": context.config.node, "samples": plain, "last_boot": encode(boot)})
        return
    if records:
        print_table(_HEADINGS, map(_row, records, [None, *records]))
        click.echo("\n".join(["", *_plot(records)]))
    else:
        click.echo("No samples. `gpuhealth guard` and the periodic hook write them.")
    if boot:
        _show_boot(boot)


@click.command()
@since_option()
@click.option(
    "--beside",
    "files",
    multiple=True,
    metavar="FILE",
    type=click.Path(),
    help="Another node's `gpuhealth blackbox --json`. May be given again.",
)
@json_option
@over_ssh()
def thermal(since: Optional[float], files: Sequence[str], as_json: bool) -> None:
    """Show how hot this node runs, and propose alarm levels.

    For each GPU and thermal zone: the share of time above each temperature, under load and idle,
    from the black box. The proposed levels lie above all that the sensor has reached.

    \b
    Examples:
      gpuhealth thermal
      gpuhealth thermal --since 7d --beside n2.json --beside n3.json
    """
    report = thermal_report(node_context(), since, files)
    if as_json:
        print_json(encode(report))
        return
    if not report.sensors:
        click.echo("No samples. `gpuhealth guard` and the periodic hook write them.")
        return
    names = [
        f"{profile.node} {profile.sensor}" if files else profile.sensor
        for profile in report.sensors
    ]
    named = list(zip(names, report.sensors))
    levels = (f">{level} C" for level in LEVELS_C)
    print_table(("Sensor", "When", "Hours", "Median", "Max", *levels), _shares(named))
    click.echo()
    print_table(("Sensor", "Beside siblings", "Warn at", "Alarm at", "Note"), _proposals(named))
    if report.throttled_percent:
        click.echo(
            f"\nThe guard was at one of its stages in {report.throttled_percent:g}% of the samples."
            " That is not normal running: repair the cooling before you use these levels."
        )


def _echo(line: str) -> None:
    try:
        click.echo(printable(line))
    except OSError:
        pass  # a terminal that has gone is no reason to stop guarding


def _row(record: BlackboxSample, before: Optional[BlackboxSample]) -> list[str]:
    gpus = record.gpus
    watts = [gpu.power_w for gpu in gpus if gpu.power_w is not None]
    numbers = (
        max((gpu.celsius for gpu in gpus if gpu.celsius is not None), default=None),
        max(record.zones.values(), default=None),
        record.peak_c,
        sum(watts) if watts else None,
        min((gpu.clock_mhz for gpu in gpus if gpu.clock_mhz is not None), default=None),
        max((gpu.utilisation for gpu in gpus if gpu.utilisation is not None), default=None),
        record.load,
        record.memory_free_mib,
    )
    notes = [
        *(["new boot"] if before and before.boot_id != record.boot_id else []),
        *(["guard ended"] if record.writer == "guard-end" else []),
        *([f"stage {record.stage}"] if record.stage != "normal" else []),
        *sorted({name for gpu in gpus for name in gpu.slowdowns or ()}),
        *(f"{name} {why}" for name, why in record.left_out.items()),
    ]
    cells = ("-" if number is None else f"{number:.1f}".removesuffix(".0") for number in numbers)
    return [format_time(record.time), *cells, ", ".join(notes)]


def _plot(records: Sequence[BlackboxSample]) -> Iterator[str]:
    """Plot the hottest sensor. A column that stands for several samples shows their highest."""
    size = math.ceil(len(records) / _PLOT_COLUMNS)
    groups = [records[start : start + size] for start in range(0, len(records), size)]
    peaks = [max(sample.peak_c or 0 for sample in group) for group in groups]
    if not any(peaks):
        return
    top, bottom = math.floor(max(peaks)), math.floor(min(filter(None, peaks)))
    step = math.ceil((top - bottom) / (_PLOT_ROWS - 1)) or 1
    for level in range(top, bottom - step, -step):
        bars = "".join("#" if peak and peak >= level else " " for peak in peaks)
        yield f"{level:>3} C |{bars}".rstrip()
    firsts = [group[0].boot_id for group in groups]
    axis = "".join("-" if now == was else "B" for now, was in zip(firsts, [firsts[0], *firsts]))
    yield f"      +{axis}"
    span = f"{format_time(records[0].time)} to {format_time(records[-1].time)}"
    yield f"       hottest sensor, {span}{'; B is a boot' if 'B' in axis else ''}"


def _show_boot(boot: LastBoot) -> None:
    message = printable(boot.message)
    click.echo(f"\n{message[0].upper()}{message[1:]}.")
    if boot.samples:
        click.echo(f"Its last sample is of {format_time(boot.samples[-1].time)}.")
    if boot.kernel_lines and boot.ending != "clean":
        rows = ((f"{line.count:,}", line.text) for line in boot.kernel_lines)
        print_table(("Times in that boot", "Last kernel lines"), rows)


def _shares(named: Sequence[tuple[str, SensorProfile]]) -> Iterator[list[str]]:
    for when in ("loaded", "idle"):
        for name, profile in named:
            spread = getattr(profile, when)
            if spread:
                figures = (f"{spread.hours:.1f}", f"{spread.median_c:g}", f"{spread.max_c:g}")
                yield [name, when, *figures, *(f"{n:g}%" for n in spread.percent_above.values())]


def _proposals(named: Sequence[tuple[str, SensorProfile]]) -> Iterator[list[str]]:
    for name, profile in named:
        above = profile.above_siblings_c
        notes = [
            *(
                ["runs hotter than its siblings: check its cooler"]
                if (above or 0) >= _HOTTER_C
                else []
            ),
            *([] if profile.warn_c else ["needs an hour under load"]),
        ]
        levels = (f"{level} C" if level else "-" for level in (profile.warn_c, profile.alarm_c))
        yield [name, "-" if above is None else f"{above:+g} C", *levels, "; ".join(notes)]
