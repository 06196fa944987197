"""Give a node's commands -w, and keep them from taking a login node for a compute node."""

import functools
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Optional, cast

import click
from click.core import ParameterSource

from slurm_gpuhealth.cli.options import Command, node_context, nodes_option, settings
from slurm_gpuhealth.cli.render import print_json
from slurm_gpuhealth.collectors.live import take_snapshot
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.text import printable
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.membership import has_gpus, is_outside_slurm

if TYPE_CHECKING:
    from slurm_gpuhealth.fleet.ssh import Outcome

_GRAVEST_FIRST = (1, 2, 3, 0)  # a fault, an error, inconclusive
_NOT_PASSED_ON = ("nodes", "live")


def over_ssh(
    instead: Collection[str] = (), seconds: float = 0, anywhere: bool = False
) -> Callable[[Command], Command]:
    """Add -w to a command that reads or tests the hardware, and so must run on the node.

    instead: the options with which it needs no node. seconds: what it may take beyond a check.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(nodes: Optional[Sequence[str]], **values: Any) -> None:
            context = click.get_current_context()
            elsewhere = [each.opts[-1] for each in _given(context) if each.name in instead]
            if nodes and elsewhere:
                raise click.UsageError(f"-w cannot go with {elsewhere[0]}")
            if nodes:
                run_on_nodes(nodes, seconds)
            if not anywhere and (not elsewhere or values.get("drain")):
                require_node(node_context(), gpus_will_do=not values.get("drain"))
            command(**values)

        return nodes_option("Run it on these nodes, over ssh.")(cast(Command, run))

    return decorate


def require_node(context: Context, gpus_will_do: bool = False) -> Context:
    """Refuse on a host that is no Slurm node. One with GPUs, as a new node, may still be read."""
    if is_outside_slurm(context, expects_slurm=not gpus_will_do):
        said = f"{context.config.node} is not a Slurm node"
        if not (gpus_will_do and has_gpus(take_snapshot(context.config))):
            raise GpuHealthError(f"{said}; name the nodes, as in -w gpu[001-004]")
        click.echo(printable(f"gpuhealth: {said}; this is about its own GPUs"), err=True)
    return context


def run_on_nodes(nodes: Sequence[str], seconds: float = 0) -> NoReturn:
    """Run this command on the nodes, print what each says, and exit with the gravest status."""
    context = click.get_current_context()
    outcomes = ask_nodes(nodes, list(_words(context)), seconds)
    if context.params.get("as_json"):
        documents = [_document(name, outcome) for name, outcome in outcomes.items()]
        print_json({**(documents[0] if len(documents) == 1 else {}), "nodes": documents})
    else:
        for name, outcome in outcomes.items():
            for line in outcome.output.decode(errors="replace").splitlines():
                click.echo(printable(f"{name}: {line}" if len(nodes) > 1 else line))
    statuses = {2 if outcome.status is None else outcome.status for outcome in outcomes.values()}
    context.exit(min(statuses, key=_GRAVEST_FIRST.index))


def ask_nodes(
    nodes: Sequence[str], words: Sequence[str], seconds: float, as_base64: bool = False
) -> "Mapping[str, Outcome]":
    """Pass on the nodes' progress and errors as they come, and name those that gave no answer."""
    from slurm_gpuhealth.fleet.ssh import run_on  # slow to import
    from slurm_gpuhealth.slurm.hostlist import fold

    def show(node: str, line: str) -> None:
        click.echo(printable(f"{node}: {line}"), err=True)

    config = settings()
    outcomes = run_on(config, nodes, words, config.hook_seconds + seconds, show, as_base64)
    if silent := [name for name, outcome in outcomes.items() if outcome.status is None]:
        click.echo(f"gpuhealth: no answer from {fold(silent)}", err=True)
    return outcomes


def _given(context: click.Context) -> Iterator[click.Parameter]:
    for option in context.command.params:
        typed = context.get_parameter_source(option.name or "") == ParameterSource.COMMANDLINE
        if typed and context.params.get(option.name or "") not in (None, ()):
            yield option


def _words(context: click.Context) -> Iterator[str]:
    yield context.command.name or ""
    for option in _given(context):
        if option.name not in _NOT_PASSED_ON:
            value = context.params[option.name or ""]
            for each in value if isinstance(value, tuple) else (value,):
                yield option.opts[-1] + ("" if each is True else f"={each}")


def _document(name: str, outcome: "Outcome") -> dict[str, Any]:
    try:
        return {**json.loads(outcome.output), "name": name, "exit": outcome.status}
    except (ValueError, TypeError):
        return {"name": name, "exit": outcome.status, "error": outcome.error}
