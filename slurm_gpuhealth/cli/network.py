"""The command `network-test`."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Optional

import click
from rich import console, progress

from slurm_gpuhealth.cli.options import json_option, node_context, nodes_option
from slurm_gpuhealth.cli.render import EXIT_STATUSES, Styled, format_time, print_json, print_table
from slurm_gpuhealth.fleet.job import job_summary
from slurm_gpuhealth.model.codec import encode
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.slurm import JobId, UnknownJob
from slurm_gpuhealth.model.text import pluralize, printable
from slurm_gpuhealth.network import command, results
from slurm_gpuhealth.network.jobs import interruptible
from slurm_gpuhealth.network.model import Device, NetworkReport, NodeVerdict
from slurm_gpuhealth.network.nccl_output import judge_file, speed
from slurm_gpuhealth.network.run import Progress
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.slurm.hostlist import fold

_INTERRUPTED = 130
_STATUSES = {"fail": "fail", "inconclusive": "warn", "pass": "ok"}  # in the table's order
_LINE_SECONDS = 60


@click.command("network-test")
@nodes_option("Such as gpu[01-16].")
@click.option("--job", type=click.IntRange(1), metavar="ID", help="Test the nodes of this job.")
@click.option("--from", "source", metavar="FILE", help="Evaluate saved output of nccl-tests.")
@click.option("--last", is_flag=True, help="Show the last test that this machine ran.")
@click.option(
    "--device",
    type=click.Choice(["gpu", "cpu"]),
    default="gpu",
    help="cpu tests TCP with PyTorch's gloo, and needs no GPU.",
)
@click.option(
    "--min-gbps",
    type=click.FloatRange(0, 1e6),
    metavar="GB/S",
    help="A floor for the bus bandwidth. Overrides network.min_gbps.",
)
@click.option("--reservation", metavar="NAME", help="Run in this reservation, not one of our own.")
@click.option("--drain", is_flag=True, help="Drain the nodes that fail.")
@click.option(
    "--resume", is_flag=True, help="Test nodes that a test drained too, and return those that pass."
)
@json_option
def network_test(
    nodes: Optional[Sequence[str]],
    job: Optional[int],
    source: Optional[str],
    last: bool,
    device: Device,
    min_gbps: Optional[float],
    reservation: Optional[str],
    drain: bool,
    resume: bool,
    as_json: bool,
) -> None:
    """Find the nodes whose network is slow, wrong or hung.

    Runs all-reduces as exclusive Slurm jobs on the idle nodes: alone, in pairs, and together. A
    node fails only with two different partners that passed, so name at least three. Exits 0 on a
    pass, 1 if a node or the fabric fails, and 3 if it is inconclusive. Ctrl-C cancels the jobs.

    \b
    Examples:
      gpuhealth network-test -w 'gpu[001-232]' --drain
      gpuhealth network-test --job 4242
      gpuhealth network-test -w 'gpu[115-118]' --resume
      gpuhealth network-test --from all_reduce.log --min-gbps 400
    """
    live = bool(nodes or job)
    if live + (source is not None) + last != 1:
        raise click.UsageError("give one of -w or --job, --from, and --last")
    if not live and (drain or resume or reservation):
        raise click.UsageError("--drain, --resume and --reservation go with -w or --job")
    context = node_context()
    network = context.config.network
    if min_gbps is not None or device == "cpu":  # the site's floor is for its GPUs
        network = network._replace(min_gbps=min_gbps)
        context.config = context.config._replace(network=network)
    if source is not None:
        run = judge_file(source, network.min_gbps)
        if as_json:
            print_json(run._asdict())
        else:
            click.echo(f"{run.result}: {run.summary}")
        click.get_current_context().exit(EXIT_STATUSES[run.result])
    if last:
        report = results.latest(context.state)
    else:
        names = dict.fromkeys((*(_nodes_of(context, job) if job else ()), *(nodes or ())))
        request = command.Request(list(names), device, reservation, drain, resume)
        try:
            with interruptible(), progress_bar() as show:
                report = command.network_test(context, request, _say, show)
        except KeyboardInterrupt:
            _say("gpuhealth: interrupted; the test's jobs are cancelled")
            click.get_current_context().exit(_INTERRUPTED)
    if as_json:
        print_json(encode(report))
    else:
        _print_report(report)
    click.get_current_context().exit(EXIT_STATUSES[report.result])


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Show progress on standard error: a bar on a terminal, elsewhere a line a step or minute."""
    if not sys.stderr.isatty():
        shown_at = 0.0

        def line(what: str, done: int, total: int) -> None:
            nonlocal shown_at
            if not done or time.monotonic() - shown_at > _LINE_SECONDS:
                shown_at = time.monotonic()
                _say(f"{what}, {f'{done} of ' if done else ''}{pluralize(total, 'job')}")

        yield line
        return
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("asking Slurm", total=None)
        yield lambda what, done, total: (bar.update if done else bar.reset)(
            task, description=what, completed=done, total=total
        )


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)  # through the bar's redirection, if one shows


def _nodes_of(context: Context, job_id: int) -> Sequence[str]:
    """Return the nodes of the job. Slurm forgets them when it requeues it, or minutes later."""
    try:
        job = context.slurm.job(job_id)
        if job.nodes and not (job.restarts and context.config.paths.fleet):
            return job.nodes
    except UnknownJob:
        pass
    if not context.config.paths.fleet:
        raise GpuHealthError(
            f"job {job_id}: Slurm shows no nodes for it, and paths.fleet is not set; give them with"
            f" -w, from `sacct -XDj {job_id} -o nodelist%200`"
        )
    run = job_summary(context.config, JobId(job_id), None, False).decisive
    return [outcome.node for outcome in run.outcomes]


def _print_report(report: NetworkReport) -> None:
    alike: dict[tuple[str, str], list[NodeVerdict]] = {}
    for node in sorted(report.nodes, key=lambda node: list(_STATUSES).index(node.result)):
        alike.setdefault((node.result, node.why), []).append(node)
    rows = []
    for (result, why), nodes in alike.items():
        speeds = sorted(node.busbw_gbps for node in nodes if node.busbw_gbps)
        span = "-".join(dict.fromkeys(map(speed, speeds[:1] + speeds[-1:]))) or "-"
        names = fold(node.name for node in nodes)
        rows.append((names, Styled(result, _STATUSES[result]), span, why))
    print_table(("Nodes", "Result", "GB/s", "Why"), rows)
    tests = f"{pluralize(len(report.tests), 'test')} in {pluralize(report.rounds, 'round')}"
    click.echo(f"\n{tests}, ended {format_time(report.time)}")
    click.echo(printable(f"{report.result}: {report.summary}"))
