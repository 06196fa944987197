"""The `classify` command."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Optional

import click

from slurm_gpuhealth.checks.overrides import Overrides
from slurm_gpuhealth.classify.run import ExitInfo, finding_to_drain, parse_exit_code
from slurm_gpuhealth.cli.options import ForgottenFlag, json_option, node_context
from slurm_gpuhealth.cli.progress import spinner
from slurm_gpuhealth.cli.remote import require_node
from slurm_gpuhealth.cli.render import print_json, print_table
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.results import classify_result
from slurm_gpuhealth.model.text import name_ranks
from slurm_gpuhealth.model.verdict import Verdict
from slurm_gpuhealth.node.classify import classify_saved
from slurm_gpuhealth.node.drain import drain_manually

_HEADLINES = {
    "gpu_hardware": "GPU hardware",
    "interconnect": "The links between GPUs",
    "network": "The network",
    "host_hardware": "The node's memory, CPU or disk",
    "power_thermal": "Power or cooling",
    "system_software": "System software",
    "out_of_memory": "Out of memory",
    "application": "The application",
    "scheduler": "The scheduler",
    "collective_timeout": "Collective timeout",
    "unknown": "Unknown",
    "none": "No failure, but the output reports a fault",
}


def _exit_code(context: click.Context, option: click.Parameter, text: Optional[str]) -> ExitInfo:
    try:
        return ExitInfo() if text is None else parse_exit_code(text)
    except GpuHealthError as error:
        raise click.BadParameter(str(error)) from None


@click.command(cls=ForgottenFlag)
@click.option(
    "--job-log",
    "job_logs",
    metavar="FILE",
    multiple=True,
    help="The job's output; - is standard input. Repeat it for stdout, then stderr.",
)
@click.option(
    "--kernel-log",
    metavar="FILE",
    help="The node's kernel log, from dmesg, journalctl, syslog or /dev/kmsg.",
)
@click.option(
    "--exit-code",
    metavar="N[:SIG]",
    callback=_exit_code,
    help="As sacct shows it. Without it, the logs say whether the job failed.",
)
@click.option(
    "--flight-recorder",
    metavar="DIR",
    help="PyTorch's flight-recorder dumps, one for each rank. Names the ranks that hung.",
)
@click.option("--drain", is_flag=True, help="Drain this node if the kernel log proves a fault.")
@json_option
def classify(
    job_logs: tuple[str, ...],
    kernel_log: Optional[str],
    exit_code: ExitInfo,
    flight_recorder: Optional[str],
    drain: bool,
    as_json: bool,
) -> None:
    """Say why a job failed, and whose fault it was.

    Reads only the given files, plain or gzipped, on any machine. Only a kernel log can ask
    for a drain: users control a job's output.

    \b
    Examples:
      gpuhealth classify --job-log slurm-4242.out
      gpuhealth classify --job-log train.out --job-log train.err --exit-code 0:9
      gpuhealth classify --flight-recorder ~/.cache/torch --job-log slurm-4242.out
      dmesg | gpuhealth classify --kernel-log - --job-log slurm-4242.out --json
    """
    if not job_logs and kernel_log is None and exit_code.status is None and flight_recorder is None:
        raise click.UsageError("give --job-log, --kernel-log, --exit-code or --flight-recorder")
    if [*job_logs, kernel_log].count("-") > 1:
        raise click.UsageError("only one log can come from standard input")
    context = require_node(node_context()) if drain else node_context()
    overrides = context.overrides() if drain else Overrides(context.config.checks)
    run = partial(
        classify_saved, context.config, overrides, job_logs, kernel_log, exit_code, flight_recorder
    )
    verdict = _with_progress(run)
    if as_json:
        print_json(classify_result(verdict)._asdict())
    else:
        _show(verdict)
    if drain:
        finding = finding_to_drain(verdict)
        outcome = drain_manually(context, [finding]) if finding else "The node was left in service."
        click.echo(outcome, err=as_json)


def _with_progress(run: Callable[..., Verdict]) -> Verdict:
    if not sys.stderr.isatty():
        return run()
    with spinner("Reading", count_bytes=True) as advance:
        return run(advance)


def _show(verdict: Verdict) -> None:
    if verdict.category == "none" and not verdict.suspect:
        click.echo(f"{verdict.cause.capitalize()} was found.")
        for line in verdict.evidence:
            click.echo(f"  {line}")
        return
    places = (("rank", verdict.rank), ("host", verdict.host), ("the job's GPU", verdict.gpu))
    named = [f"{name} {value}" for name, value in places if value is not None]
    if verdict.rank in verdict.culprit_ranks and len(verdict.culprit_ranks) > 1:
        named.append(f"and also {name_ranks(set(verdict.culprit_ranks) - {verdict.rank})}")
    if verdict.event and verdict.event.bus_id:
        named.append(f"PCI device {verdict.event.bus_id}")
    rows = (
        ("Where", [", ".join(named)] if named else []),
        ("Xids", [", ".join(map(str, verdict.xids))] if verdict.xids else []),
        ("Evidence", verdict.evidence),
        ("Node", [_about_node(verdict)]),
        ("Advice", [verdict.advice]),
    )
    click.echo(f"{_HEADLINES[verdict.category]}: {verdict.cause}.")
    indented = (
        ("", "" if index else label, value)
        for label, values in rows
        for index, value in enumerate(values)
    )
    print_table((), indented)


def _about_node(verdict: Verdict) -> str:
    if verdict.drain:
        return "It should be drained: its kernel log proves a fault."
    if verdict.suspect or (verdict.event and verdict.event.effect == "diagnose"):
        return "It is suspected without proof; an admin can run gpuhealth diag there."
    return "Nothing here asks for a drain."
