"""Send a request to nodes through the fleet directory, and print what became of each."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, Optional

import click

from slurm_gpuhealth.cli.render import print_json, report_missing
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.fleet import requests
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.report import Fleet, FleetNode
from slurm_gpuhealth.model.request import Request
from slurm_gpuhealth.model.text import printable
from slurm_gpuhealth.slurm.hostlist import fold


class Result(NamedTuple):
    name: str
    done: bool  # or under way
    message: str


def address(
    config: Config,
    fleet: Fleet,
    make: Callable[[Sequence[FleetNode]], Request],
    promise: str,
    excuse: Callable[[FleetNode], Optional[Result]] = lambda node: None,
    wait: bool = False,
) -> list[Result]:
    """Send one request to those of the fleet's nodes that can take it and have no excuse."""
    requests.directory_of(config)
    report_missing(fleet)
    results: dict[str, Result] = {}
    asked = []
    for node in fleet.nodes:
        obstacle = requests.obstacle(node, fleet)
        result = Result(node.name, False, obstacle) if obstacle else excuse(node)
        if result is None:
            asked.append(node)
            silent = "; it does not report now" if node.status == "stale" else ""
            result = Result(node.name, True, promise + silent)
        results[node.name] = result
    request = requests.send(config, make(asked)) if asked else None
    if request and wait:
        click.echo(f"Waiting for {request.nodes}; Ctrl-C leaves the request in place.", err=True)
        for name, answer in requests.await_answers(config, request):
            results[name] = Result(name, answer.result == "done", answer.message)
            click.echo(printable(f"{name}: {answer.message}"), err=True)
    return list(results.values())


def require_slurm(fleet: Fleet) -> Fleet:
    if not fleet.has_slurm:
        raise GpuHealthError(fleet.slurm_error)
    return fleet


def print_results(results: Iterable[Result]) -> None:
    """Print one line for the nodes that fared alike."""
    alike: dict[tuple[bool, str], list[str]] = {}
    for name, done, message in results:
        alike.setdefault((done, message), []).append(name)
    for (done, message), names in alike.items():
        line = printable(f"{fold(names)}: {message}")
        click.echo(line if done else f"gpuhealth: {line}", err=not done)


def finish(results: Sequence[Result], as_json: bool, **more: Any) -> NoReturn:
    """Print the results, and exit with 1 if a node was left as it was."""
    if as_json:
        print_json({**more, "nodes": [result._asdict() for result in results]})
    else:
        print_results(results)
    click.get_current_context().exit(0 if all(result.done for result in results) else 1)
