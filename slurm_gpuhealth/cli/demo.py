"""The `demo` command."""

import shlex
import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Optional

import click

from slurm_gpuhealth.cli.options import json_option
from slurm_gpuhealth.cli.render import health_document, print_findings, print_health, print_json
from slurm_gpuhealth.demo.fleet import simulate_fleet, suggestions
from slurm_gpuhealth.demo.hang import HungJob, hung_job
from slurm_gpuhealth.demo.jobs import NODE, JobEnd, JobStart, job_ends, job_starts
from slurm_gpuhealth.demo.slow_link import NODES, SlowLink, slow_link
from slurm_gpuhealth.model.text import pluralize, shorten


@click.command()
@click.option(
    "--fleet", is_flag=True, help="Make a simulated cluster to try the fleet commands on."
)
@click.option("--dir", "directory", metavar="DIR", help="Where; by default a new temporary one.")
@click.option("--nodes", default=256, show_default=True, metavar="N", help="How many it has.")
@json_option
def demo(fleet: bool, directory: Optional[str], nodes: int, as_json: bool) -> None:
    """See it work on a simulated node, with no GPU, Slurm or root.

    \b
    Examples:
      gpuhealth demo
      gpuhealth demo --fleet --dir fleet-demo
    """
    if fleet:
        _fleet(directory or tempfile.mkdtemp(prefix="gpuhealth-fleet-"), nodes, as_json)
    elif directory:
        raise click.UsageError("--dir goes with --fleet")
    else:
        _node(as_json)


def _fleet(directory: str, nodes: int, as_json: bool) -> None:
    config = simulate_fleet(directory, nodes)
    suggested = suggestions(nodes)
    if as_json:
        commands = [f"gpuhealth {suggestion.arguments}" for suggestion in suggested]
        print_json({"simulated": True, "config": config, "commands": commands})
        return
    click.echo(f"This is a simulated cluster of {nodes} nodes, with injected faults. Try:\n")
    click.echo(f"  export GPUHEALTH_CONFIG={shlex.quote(config)}")
    for suggestion in suggested:  # not a table: wrapping would spoil a pasted command
        click.echo(f"  gpuhealth {suggestion.arguments}  # {suggestion.shows}")


def _node(as_json: bool) -> None:
    starts, ends = list(job_starts()), list(job_ends())
    hung, link = hung_job(), slow_link()
    if as_json:
        print_json(
            {
                "simulated": True,
                "job_starts": [
                    {"title": start.title, **health_document(start.health), "slurm": start.commands}
                    for start in starts
                ],
                "job_ends": [
                    {"title": end.title, "category": end.verdict.category, "slurm": end.commands}
                    for end in ends
                ],
                "hang": {
                    "causes": [sample.hang.cause for sample in hung.samples if sample.hang],
                    "culprit_ranks": hung.verdict.culprit_ranks,
                },
                "slow_link": {"summary": link.report.summary, "slurm": link.commands},
            }
        )
        return
    click.echo("This is a simulated 8-GPU node. The checks and the policy are the real ones;")
    click.echo("nothing on this machine or in Slurm is read or changed.")
    scenarios = [
        *((start.title, partial(_show_start, start)) for start in starts),
        *((end.title, partial(_show_end, end)) for end in ends),
        ("A job hangs while its GPUs show 100% use", partial(_show_hang, hung)),
        (f"One of {len(NODES)} nodes has a slow network link", partial(_show_link, link)),
    ]
    for number, (title, show) in enumerate(scenarios, 1):
        click.secho(f"\n{number}. {title}\n", bold=True)
        show()
    click.echo("\nOn a real node, run `gpuhealth check`, and then `gpuhealth install`.")


def _show_start(scenario: JobStart) -> None:
    if scenario.health.report.findings:
        print_findings(scenario.health.report.findings)
    else:
        print_health(scenario.health, NODE)
    _labelled("Slurm commands (not run)", scenario.commands or ["none"])
    click.echo(
        "The job starts." if scenario.starts else "The job never starts here, and runs elsewhere."
    )


def _show_end(scenario: JobEnd) -> None:
    _labelled("Its output", [shorten(line, 96) for line in scenario.output], gap=False)
    _labelled("The kernel log", scenario.kernel_log or ["nothing"], gap=False)
    verdict = scenario.verdict
    _labelled("The verdict", [f"{verdict.category}: {verdict.cause}", verdict.advice])
    _labelled("Slurm commands (not run)", scenario.commands or ["none"], gap=False)
    if scenario.message:
        _labelled("Its owner would read", scenario.message, gap=False)


def _show_hang(job: HungJob) -> None:
    lines = [
        f"minute {minute:2}: {watts} W a GPU" + (f"; the job {hang.cause}" if hang else "")
        for minute, watts, hang in job.samples
    ]
    _labelled("The periodic checks", lines, gap=False)
    verdict = job.verdict
    _labelled("After its timeout, PyTorch's dumps show", [*verdict.evidence, verdict.advice])
    click.echo("A hang proves no fault, so the node stays in service.")


def _show_link(link: SlowLink) -> None:
    lines = []
    for number, group in groupby(link.report.tests, lambda test: test.round):
        tests = list(group)
        slowest = min(tests, key=lambda test: test.busbw_gbps or 0)
        lines.append(
            f"round {number}: {pluralize(len(tests), 'all-reduce')}; the slowest is on"
            f" {' and '.join(slowest.nodes)}, at {slowest.busbw_gbps:.0f} GB/s"
        )
    _labelled("gpuhealth network-test --drain", lines, gap=False)
    _labelled("The verdict", [link.report.summary])
    _labelled("Slurm commands (not run)", link.commands or ["none"], gap=False)


def _labelled(label: str, lines: Sequence[str], gap: bool = True) -> None:
    click.echo("\n" * gap + f"{label}:" + "".join(f"\n  {line}" for line in lines))
