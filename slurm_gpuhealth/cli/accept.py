"""The `accept` command."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Optional

import click

from slurm_gpuhealth.cli.network import progress_bar
from slurm_gpuhealth.cli.options import json_option, node_set, nodes_option, settings
from slurm_gpuhealth.cli.render import (
    EXIT_STATUSES,
    Cell,
    Styled,
    cell,
    finding_documents,
    print_json,
    print_table,
)
from slurm_gpuhealth.collectors.saved import snapshot_document
from slurm_gpuhealth.model.codec import encode
from slurm_gpuhealth.model.text import printable
from slurm_gpuhealth.network.accept.model import STAGES, Request, describe
from slurm_gpuhealth.network.accept.rules import node_kind
from slurm_gpuhealth.network.accept.run import NodeOutcome, accept_nodes
from slurm_gpuhealth.network.jobs import interruptible
from slurm_gpuhealth.slurm.hostlist import fold
from slurm_gpuhealth.util.files import write_atomically
from slurm_gpuhealth.util.textfile import check_output

_INTERRUPTED = 130
_COLOURS = {"pass": "ok", "fail": "fail", "inconclusive": "warn", "not-checked": "warn"}


@click.command()
@nodes_option("As gpu[01-16].", required=True)
@click.option(
    "--partners",
    metavar="NODESET",
    callback=node_set,
    help="Good, idle nodes that join the network test. A batch of one or two needs them.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 86400, min_open=True),
    metavar="S",
    help="Length of the burn-in. Overrides active.burn_in_seconds.",
)
@click.option("--level", type=click.IntRange(1, 4), help="Overrides accept.dcgm_level.")
@click.option(
    "--skip", type=click.Choice(STAGES[1:]), multiple=True, help="Pass nodes without this stage."
)
@click.option(
    "--device",
    type=click.Choice(["gpu", "cpu"]),
    default="gpu",
    help="cpu tries it out without loading a GPU.",
)
@click.option("--save-baseline", metavar="FILE", help="Save the snapshot of a node that passes.")
@click.option("--drain", is_flag=True, help="Drain the nodes that fail.")
@json_option
def accept(
    nodes: Sequence[str],
    partners: Optional[Sequence[str]],
    seconds: Optional[float],
    level: Optional[int],
    skip: Sequence[str],
    device: str,
    save_baseline: Optional[str],
    drain: bool,
    as_json: bool,
) -> None:
    """Test new or repaired nodes before they enter service.

    Runs the checks, DCGM, a burn-in, RDMA loopback and the network test as Slurm jobs, in about
    half an hour. Run it as root. Drained nodes are tested too, and keep their reasons. Exits 0 if
    all pass, 1 if any fails, and else 3.

    \b
    Examples:
      gpuhealth accept -w 'gpu[233-264]' --save-baseline /etc/slurm/h100.json
      gpuhealth accept -w gpu017 --partners 'gpu[018-020]' --drain
      gpuhealth accept -w gpu017 --seconds 5 --level 1 --skip network
    """
    config = settings()
    if save_baseline == "-":
        raise click.BadParameter("name a file", param_hint="--save-baseline")
    if save_baseline is not None:
        check_output(save_baseline)
    request = Request(
        tuple(stage for stage in STAGES if stage not in skip),
        level or config.accept.dcgm_level,
        seconds or config.active.burn_in_seconds,
        on_cpu=device == "cpu",
    )
    try:
        with interruptible(), progress_bar() as progress:
            outcomes, notes = accept_nodes(config, nodes, partners or (), request, drain, progress)
    except KeyboardInterrupt:
        click.echo("gpuhealth: interrupted; the jobs are cancelled, and the drains stand", err=True)
        click.get_current_context().exit(_INTERRUPTED)
    if save_baseline is not None:
        notes.append(_save_baseline(outcomes, save_baseline))
    result = next(each for each in EXIT_STATUSES if any(n.result == each for n in outcomes))
    if as_json:
        print_json({"result": result, "nodes": list(map(_document, outcomes)), "notes": notes})
    else:
        headings = ("Checks", "DCGM", "Burn-in", "Loopback", "Network", "TFLOP/s", "Max C", "Why")
        print_table(("Node", "Result", *headings), map(_row, outcomes))
        click.echo()
        for line in (*_remarks(outcomes), *notes, *_conclusion(outcomes)):
            click.echo(printable(line))
    click.get_current_context().exit(EXIT_STATUSES[result])


def _save_baseline(outcomes: Sequence[NodeOutcome], path: str) -> str:
    """Save the passing node with the fewest warnings, and return what to tell the admin."""
    good = [node for node in outcomes if node.result == "pass" and node.run.snapshot.shows_gpus]
    if not good:
        return f"{path} is not saved: no node with GPUs passed"
    if len({node_kind(node.run.snapshot) for node in good}) > 1:
        return f"{path} is not saved: the nodes are of several kinds, and each needs its own"
    best = min(good, key=lambda node: len(node.run.findings))
    try:
        document = snapshot_document(best.run.snapshot)
        write_atomically(path, json.dumps(document, indent=2).encode() + b"\n")
    except OSError as error:  # the table took half an hour, and must not be lost to this
        return f"{path} is not saved: {error.strerror}"
    return f"{path} has the snapshot of {best.name}; name it in paths.baseline"


def _document(node: NodeOutcome) -> dict[str, Any]:
    return {
        "name": node.name,
        "result": node.result,
        "why": node.why,
        "stages": {
            name: {"result": stage.result, "why": stage.summary}
            for name, stage in node.run.stages.items()
        },
        "findings": finding_documents(node.run.findings),
        "gpus": [
            {**now._asdict(), "before": encode(before), "changes": changes}
            for now, before, changes in node.gpus
        ],
        "loopback_gbits": node.run.loopback_gbps,
        "drained": node.drained,
    }


def _row(node: NodeOutcome) -> list[Cell]:
    results = (node.result, *(stage.result for stage in node.run.stages.values()))
    slowest = min(filter(None, (gpu.now.matmul_tflops for gpu in node.gpus)), default=None)
    hottest = max(filter(None, (gpu.now.max_c for gpu in node.gpus)), default=None)
    styled = (Styled(each.replace("-", " "), _COLOURS.get(each, "")) for each in results)
    return [node.name, *styled, f"{slowest:g}" if slowest else "-", cell(hottest), node.why]


def _remarks(outcomes: Sequence[NodeOutcome]) -> Iterator[str]:
    """Yield what the table has no room for, once for all the nodes that share it."""
    shared = defaultdict(list)
    for node in outcomes:
        lines = [f"{each.severity}: {describe(each)}; {each.action}" for each in node.run.findings]
        lines += (
            f"{name}: {stage.summary}"
            for name, stage in node.run.stages.items()
            if stage.result != "fail" and stage.summary not in ("", node.why)
        )
        lines += (f"GPU{gpu.now.gpu}: {change}" for gpu in node.gpus for change in gpu.changes)
        for line in lines:
            shared[line].append(node.name)
    return (f"{fold(names)}: {line}" for line, names in shared.items())


def _conclusion(outcomes: Sequence[NodeOutcome]) -> Iterator[str]:
    def named(result: str, drained: bool) -> str:
        return fold([n.name for n in outcomes if (n.result, n.drained) == (result, drained)])

    if names := named("pass", True):
        yield f"Passed, and still drained. To return them: gpuhealth resume --force '{names}'"
    if names := named("pass", False):
        yield f"Passed: {names}"
    if names := named("fail", True):
        yield f"Failed, and out of service: {names}"
    if names := named("fail", False):
        yield f"Failed, and still in service: {names}"
    if names := fold([node.name for node in outcomes if node.result == "inconclusive"]):
        yield f"Inconclusive: {names}"
