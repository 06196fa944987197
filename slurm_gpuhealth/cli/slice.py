"""The `slice` and `blocks` commands."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Optional

import click

from slurm_gpuhealth.cli.options import (
    Command,
    Parsed,
    json_option,
    live_option,
    parse_duration,
    settings,
)
from slurm_gpuhealth.cli.render import Styled, format_time, print_json, print_table, report_missing
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.fleet import slices
from slurm_gpuhealth.fleet.slice_plan import kind_of
from slurm_gpuhealth.model.slices import Block, Slice
from slurm_gpuhealth.model.text import pluralize, printable, shorten
from slurm_gpuhealth.slurm.hostlist import fold

_STATUS_OF = {"healthy": "ok", "degraded": "warn", "out": "fail"}


@click.group("slice")
def slice_group() -> None:
    """Reserve fully healthy blocks for a user, and keep them healthy.

    A slice is a Slurm reservation. Creating, repairing or deleting one takes root or a Slurm
    operator.

    \b
    Examples:
      gpuhealth slice create pretrain --blocks 4 --user alice
      sbatch --reservation=pretrain train.sh
      gpuhealth slice repair
    """


def _dry_run_option(command: Command) -> Command:
    return click.option("--dry-run", is_flag=True, help="Only say what would be done.")(command)


@slice_group.command()
@click.argument("name")
@click.option(
    "--blocks", "count", type=click.IntRange(1), required=True, metavar="N", help="How many."
)
@click.option(
    "--user", "users", required=True, multiple=True, metavar="USER", help="Repeat it for several."
)
@click.option("--partition", metavar="NAME", help="Take only blocks of this partition.")
@click.option(
    "--for",
    "seconds",
    type=Parsed(parse_duration),
    metavar="TIME",
    help="Such as 14d.  [default: 365d]",
)
@live_option
@_dry_run_option
@json_option
def create(
    name: str,
    count: int,
    users: Sequence[str],
    partition: Optional[str],
    seconds: Optional[float],
    live: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Reserve N healthy blocks that no other reservation holds.

    Idle blocks come first. Jobs that already run on a chosen block go on to their end. With too
    few blocks, it reserves nothing and exits 2.

    \b
    Example:
      gpuhealth slice create pretrain --blocks 4 --user alice --for 14d
    """
    if seconds is not None and not 0 < seconds <= slices.LONGEST_SECONDS:
        raise click.BadParameter("from 1m to 365d", param_hint="--for")
    config = settings()
    survey = _survey(config, live)
    made = slices.create_slice(config, survey, name, count, users, partition, seconds, dry_run)
    if as_json:
        print_json({**_slice_json(made), "dry_run": dry_run})
        return
    _echo(
        f"{'Would reserve' if dry_run else 'Reserved'} {_names_of(made.blocks)}"
        f" ({fold(made.reservation.nodes)}) as {name} for {', '.join(users)},"
        f" until {format_time(made.reservation.end_time)}."
    )
    if busy := [block for block in made.blocks if block.busy]:
        _echo(f"Running jobs must end first on {_names_of(busy)}.")
    if len(set(map(kind_of, made.blocks))) > 1:
        _echo("The blocks differ in size, GPUs or partitions: too few of one kind are free.")
    if not dry_run:
        _echo(f"Use it with: sbatch --reservation={name}")


@slice_group.command("list")
@json_option
def list_slices(as_json: bool) -> None:
    """List the slices and their health."""
    config = settings()
    found = slices.read_slices(config, _survey(config))
    if as_json:
        print_json({"slices": [_slice_json(reserved) for reserved in found]})
    elif found:
        _print_slices(found)
    else:
        click.echo("There are no slices.")


@slice_group.command()
@click.argument("name")
@json_option
def show(name: str, as_json: bool) -> None:
    """Show one slice, block by block."""
    config = settings()
    (found,) = slices.read_slices(config, _survey(config), name)
    if as_json:
        print_json(_slice_json(found))
    else:
        _print_slices([found])
        click.echo()
        _print_blocks(found.blocks, {block.name: [name] for block in found.blocks})


@slice_group.command()
@click.argument("name", required=False)
@live_option
@_dry_run_option
@json_option
def repair(name: Optional[str], live: bool, dry_run: bool, as_json: bool) -> None:
    """Swap each block with a fault for a healthy spare; in every slice if none is named.

    Without a spare it says so, changes nothing and exits 0, which suits a timer. A node that is
    only stale, rebooting or under test moves nothing. Running jobs are left alone. In observe
    mode it is a dry run.
    """
    config = settings()
    dry_run = dry_run or config.observe_mode
    repairs = slices.repair_slices(config, _survey(config, live), name, dry_run)
    if as_json:
        print_json({"slices": [_repair_json(result) for result in repairs], "dry_run": dry_run})
    elif not repairs:
        click.echo("There are no slices.")
    for result in repairs:
        if result.error:
            _echo(f"gpuhealth: {result.slice.reservation.name}: {result.error}", err=True)
        elif not as_json:
            for line in _repair_lines(result, dry_run):
                _echo(f"{result.slice.reservation.name}: {line}")
    click.get_current_context().exit(2 if any(result.error for result in repairs) else 0)


@slice_group.command()
@click.argument("name")
@json_option
def delete(name: str, as_json: bool) -> None:
    """Give a slice's blocks back. It never deletes another kind of reservation."""
    gone = slices.delete_slice(settings(), name)
    if as_json:
        print_json({"name": name, "nodes": gone.nodes})
    else:
        _echo(f"Deleted {name}, which held {fold(gone.nodes)}.")


@click.command()
@live_option
@json_option
def blocks(live: bool, as_json: bool) -> None:
    """Show each block of nodes as healthy, degraded or out.

    A block is a rack, an NVLink domain or a TPU sub-block, from Slurm's topology or from
    [fleet.blocks] in the config. It is degraded while any node is faulty, drained, down or
    stale, and out when no node can work. Warnings do not count.

    \b
    Examples:
      gpuhealth blocks
      gpuhealth blocks --live --json
    """
    config = settings()
    survey = _survey(config, live, needs_slurm=False)
    held = slices.holders(config, survey)
    if as_json:
        listed = [
            {**_block_json(block), "reservations": held.get(block.name, [])}
            for block in survey.blocks
        ]
        print_json({"blocks": listed})
        return
    _print_blocks(survey.blocks, held)
    states = Counter(block.state for block in survey.blocks)
    spare = sum(block.state == "healthy" and block.name not in held for block in survey.blocks)
    click.echo(
        f"\n{pluralize(len(survey.blocks), 'block')}: {states['healthy']} healthy"
        f" ({spare} not reserved), {states['degraded']} degraded, {states['out']} out"
    )


def _echo(line: str, err: bool = False) -> None:
    click.echo(printable(line), err=err)


def _names_of(items: Sequence[Block]) -> str:
    return fold(block.name for block in items)


def _state(state: str) -> Styled:
    return Styled(state, _STATUS_OF[state])


def _problem(block: Block) -> str:
    """Return the block's most serious reason, with all the nodes that have it."""
    reasons = block.faults or block.unverified
    if not reasons:
        return ""
    first = next(iter(reasons.values()))
    alike = [node for node, why in reasons.items() if why == first]
    more = len(block.faults) + len(block.unverified) - len(alike)
    return f"{fold(alike)}: {shorten(first, 120)}" + (f" (+{more} more)" if more else "")


def _print_blocks(items: Sequence[Block], held: Mapping[str, Sequence[str]]) -> None:
    rows = (
        (
            block.name,
            _state(block.state),
            f"{block.good}/{len(block.nodes)}",
            fold(block.nodes),
            ",".join(held.get(block.name, "-")),
            _problem(block),
        )
        for block in items
    )
    print_table(("Block", "State", "Good", "Nodes", "Reserved", "Why"), rows)


def _print_slices(items: Sequence[Slice]) -> None:
    rows = (
        (
            reserved.reservation.name,
            _state(reserved.state),
            ",".join(reserved.reservation.users),
            _names_of(reserved.blocks),
            fold(reserved.reservation.nodes),
            format_time(reserved.reservation.end_time),
        )
        for reserved in items
    )
    print_table(("Slice", "State", "Users", "Blocks", "Nodes", "Until"), rows)


def _repair_lines(done: slices.Repair, dry_run: bool) -> list[str]:
    lines = []
    for faulty, spare in done.swaps:
        if spare is None:
            lines.append(f"no healthy spare for {faulty.name}, so it stays; {_problem(faulty)}")
            continue
        verb = "would swap" if dry_run else "swapped"
        lines.append(
            f"{verb} {faulty.name} for {spare.name} ({fold(spare.nodes)}); {_problem(faulty)}"
        )
        if spare.busy:
            lines.append(f"running jobs must end first on {spare.name}")
        if faulty.busy:
            lines.append(f"jobs that run on {faulty.name} stay there; requeue them to move them")
    for block in done.slice.blocks:
        if block.unverified and not block.faults:
            lines.append(f"{block.name} stays, as no fault is known; {_problem(block)}")
    return lines or ["healthy"]


def _block_json(block: Block) -> dict[str, Any]:
    keys = ("name", "state", "nodes", "busy", "faults")
    return {**{key: getattr(block, key) for key in keys}, "doubts": block.unverified}


def _slice_json(reserved: Slice) -> dict[str, Any]:
    keys = ("name", "users", "nodes", "start_time", "end_time")
    return {
        **{key: getattr(reserved.reservation, key) for key in keys},
        "state": reserved.state,
        "blocks": [_block_json(block) for block in reserved.blocks],
    }


def _repair_json(done: slices.Repair) -> dict[str, Any]:
    swaps = [swap for swap in done.swaps if not done.error]
    return {
        "name": done.slice.reservation.name,
        "swaps": [{"from": faulty.name, "to": spare.name} for faulty, spare in swaps if spare],
        "no_spare": [faulty.name for faulty, spare in done.swaps if not spare],
        "error": done.error or None,
    }


def _survey(config: Config, live: bool = False, needs_slurm: bool = True) -> slices.Survey:
    survey = slices.survey(config, live, needs_slurm)
    if survey.fleet.uses_reports or not survey.fleet.has_slurm:  # Slurm's state alone is enough
        report_missing(survey.fleet)
    return survey
