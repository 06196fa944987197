"""The `metrics` and `bundle` commands."""

import base64
import os
import sys
from collections.abc import Sequence
from typing import Optional

import click

from slurm_gpuhealth.cli.options import json_option, node_context, nodes_option
from slurm_gpuhealth.cli.progress import ticking
from slurm_gpuhealth.cli.remote import ask_nodes, over_ssh, require_node
from slurm_gpuhealth.cli.render import print_json
from slurm_gpuhealth.cli.requests import Result, finish
from slurm_gpuhealth.export.bundle import BundleOptions, make_bundle
from slurm_gpuhealth.export.metrics import metrics_text
from slurm_gpuhealth.model.clock import HOUR
from slurm_gpuhealth.model.text import pluralize, printable
from slurm_gpuhealth.node.check import check_node
from slurm_gpuhealth.util.files import write_atomically


@click.command()
@over_ssh()
def metrics() -> None:
    """Print this node's health in the Prometheus text format.

    It checks the node now, and exits 0 whatever it finds. With paths.textfile set, each periodic
    run writes the same for node_exporter.

    \b
    Examples:
      gpuhealth metrics
      gpuhealth metrics | grep ^gpuhealth_finding
    """
    context = node_context()
    click.echo(metrics_text(context, check_node(context, None)), nl=False)


@click.command()
@click.option(
    "-o",
    "--output",
    metavar="F.tar.gz",
    required=True,
    help="The archive to write; - is standard output.",
)
@click.option("--job-output", is_flag=True, help="Keep lines of jobs' output and process names.")
@click.option(
    "--no-bug-report",
    is_flag=True,
    help="Skip nvidia-bug-report, which is slow and may name users' processes.",
)
@nodes_option("Get it from these nodes, over ssh. For several, --output is a directory.")
@json_option
def bundle(
    output: str,
    nodes: Optional[Sequence[str]],
    job_output: bool,
    no_bug_report: bool,
    as_json: bool,
) -> None:
    """Pack this node's evidence into one archive for a vendor ticket.

    It holds a summary, serials and versions, snapshots from now and from before each repair, a
    kernel excerpt, the timeline, DCGM's results and NVIDIA's own reports. What cannot be gathered
    is listed in the summary. Run it as root.

    \b
    Examples:
      gpuhealth bundle --output gpu017.tar.gz
      gpuhealth bundle -w 'gpu[017,042]' --output ticket-4711
    """
    piped = output == "-"
    if piped and (as_json or sys.stdout.isatty()):
        raise click.UsageError("--output - needs a pipe or a file, and cannot go with --json")
    if nodes and piped:
        raise click.UsageError("with -w, --output is a file, or a directory for several nodes")
    if nodes:
        flags = {"--job-output": job_output, "--no-bug-report": no_bug_report}
        finish(_fetch(nodes, output, [flag for flag, given in flags.items() if given]), as_json)
    context = require_node(node_context(), gpus_will_do=True)
    options = BundleOptions(job_output, 0) if no_bug_report else BundleOptions(job_output)
    made = make_bundle(context, None if piped else output, options, ticking)
    if piped:
        click.echo(made.data, nl=False)
    if as_json:
        print_json({"output": output, "files": made.files, "missing": made.missing})
        return
    for name, why in made.missing.items():
        click.echo(printable(f"Missing or incomplete: {name}: {why}"), err=True)
    size = f"{pluralize(len(made.files), 'file')}, {len(made.data) / 1000:,.0f} kB"
    done = f"Packed {size}" if piped else f"Wrote {output} ({size})"
    click.echo(printable(f"{done}; summary.txt comes first."), err=piped)


def _fetch(nodes: Sequence[str], output: str, flags: Sequence[str]) -> list[Result]:
    if len(nodes) > 1:
        os.makedirs(output, exist_ok=True)
    results = []
    for name, outcome in ask_nodes(nodes, ["bundle", "-o-", *flags], HOUR, as_base64=True).items():
        path = os.path.join(output, f"{name}.tar.gz") if os.path.isdir(output) else output
        if outcome.output:
            write_atomically(path, base64.b64decode(outcome.output), 0o600)
        message = f"wrote {path}" if outcome.output else f"no bundle: {outcome.error}"
        results.append(Result(name, bool(outcome.output), message))
    return results
