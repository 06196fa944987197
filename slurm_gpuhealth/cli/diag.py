"""The commands `diag` and `stress`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Optional

import click
from rich.console import Console

from slurm_gpuhealth.cli.options import json_option, node_context
from slurm_gpuhealth.cli.progress import ticking
from slurm_gpuhealth.cli.remote import over_ssh
from slurm_gpuhealth.cli.render import (
    EXIT_STATUSES,
    cell,
    finding_documents,
    print_findings,
    print_json,
    print_table,
    status_text,
)
from slurm_gpuhealth.diag.dcgm import diagnose_file, diagnose_manually
from slurm_gpuhealth.diag.result import DiagResult
from slurm_gpuhealth.diag.stress import (
    OnGpu,
    save_baseline,
    stress_cpu,
    stress_file,
    stress_manually,
)
from slurm_gpuhealth.diag.stress_model import StressResult, StressRun, run_document
from slurm_gpuhealth.model.clock import DAY
from slurm_gpuhealth.model.text import printable
from slurm_gpuhealth.node.collect import collect_and_check
from slurm_gpuhealth.node.drain import drain_manually

_USUAL_TIMES = {1: "seconds", 2: "about 2 minutes", 3: "about 15 minutes", 4: "over an hour"}


@click.command()
@click.option(
    "--level", type=click.IntRange(1, 4), default=1, show_default=True, help="DCGM's level."
)
@click.option("--from", "source", metavar="FILE", help="Evaluate the saved output of dcgmi diag.")
@click.option(
    "--gpu", "gpus", type=click.IntRange(0), multiple=True, metavar="N", help="Only this GPU."
)
@click.option("--drain", is_flag=True, help="Drain this node if the diagnostic fails.")
@click.option("--force", is_flag=True, help="Run even though jobs hold the GPUs.")
@json_option
@over_ssh(instead=("source",), seconds=DAY)
def diag(
    level: int, source: Optional[str], gpus: Sequence[int], drain: bool, force: bool, as_json: bool
) -> None:
    """Run DCGM's diagnostic, or evaluate a saved result.

    Exits 0 on a pass, 1 on a hardware failure, and 3 if it is inconclusive. Levels 2 to
    4 load the GPUs; a job that starts on the node stops the run.

    \b
    Examples:
      gpuhealth diag --level 2 -w gpu017
      gpuhealth diag --level 3 --gpu 2 --drain
      gpuhealth diag --from result.json --json
    """
    context = node_context()
    if source is None:
        with ticking(f"DCGM level {level}, which takes {_USUAL_TIMES[level]}") as tick:
            diagnosis = diagnose_manually(context, level, gpus, force, tick)
    else:
        diagnosis = diagnose_file(source)
    if as_json:
        print_json(diagnosis.dcgm_document())
    else:
        _print_diagnosis(diagnosis)
    if drain and diagnosis.result == "fail":
        click.echo(
            drain_manually(
                context, diagnosis.faults, None if source else collect_and_check(context)[0]
            ),
            err=as_json,
        )
    context.flush()
    click.get_current_context().exit(EXIT_STATUSES[diagnosis.result])


@click.command()
@click.option(
    "--seconds",
    type=click.FloatRange(0, 86400, min_open=True),
    metavar="S",
    help="Seconds of load on each GPU. Overrides active.stress_seconds and burn_in_seconds.",
)
@click.option(
    "--burn-in", is_flag=True, help="Load all GPUs at once for minutes; watch heat, ECC and Xids."
)
@click.option(
    "--gpu", "gpus", type=click.IntRange(0), multiple=True, metavar="N", help="Only this GPU."
)
@click.option("--baseline", metavar="FILE", help="The saved run of a good node of this kind.")
@click.option("--save", metavar="FILE", help="Save the run as a baseline, if it passes.")
@click.option("--from", "source", metavar="FILE", help="Evaluate the saved output of --json.")
@click.option(
    "--device",
    type=click.Choice(["gpu", "cpu"]),
    default="gpu",
    help="cpu tries it out without a GPU.",
)
@click.option("--drain", is_flag=True, help="Drain this node if a GPU fails.")
@json_option
@over_ssh(instead=("source", "device"), seconds=DAY)
def stress(
    seconds: Optional[float],
    burn_in: bool,
    gpus: Sequence[int],
    baseline: Optional[str],
    save: Optional[str],
    source: Optional[str],
    device: str,
    drain: bool,
    as_json: bool,
) -> None:
    """Load each GPU, and compare its speed and results.

    Needs PyTorch. Exits 0 on a pass, 1 if a GPU is slow, wrong or hot, and 3 if the run is
    inconclusive. A job that starts on the node stops it.

    \b
    Examples:
      gpuhealth stress --save /etc/slurm/h100-stress.json
      gpuhealth stress --baseline /etc/slurm/h100-stress.json --drain
      gpuhealth stress --gpu 2 --seconds 600
      gpuhealth stress --burn-in
      gpuhealth stress --device cpu --seconds 1
    """
    if (source is not None or device == "cpu") and (drain or gpus or burn_in):
        raise click.UsageError("--burn-in, --drain and --gpu are for this node's GPUs")
    context = node_context()
    active = context.config.active
    seconds = seconds or (active.burn_in_seconds if burn_in else active.stress_seconds)
    active = active._replace(stress_seconds=seconds, burn_in_seconds=seconds)
    context.config = context.config._replace(active=active)
    if source is not None:
        run, verdict = stress_file(context.config, source, baseline)
    else:
        with _progress(device, seconds) as on_gpu:
            if device == "cpu":
                run, verdict = stress_cpu(context.config, baseline, on_gpu)
            else:
                run, verdict = stress_manually(context, gpus, baseline, on_gpu, burn_in)
    (_print_json if as_json else _print_stress)(run, verdict)
    if save and verdict.result == "pass":
        save_baseline(run, save)
    elif save:
        click.echo(printable(f"gpuhealth: {save} is not saved: the run did not pass"), err=True)
    if drain and verdict.faults:
        click.echo(
            drain_manually(context, verdict.faults, collect_and_check(context)[0]), err=as_json
        )
    context.flush()
    click.get_current_context().exit(EXIT_STATUSES[verdict.result])


def _print_diagnosis(diagnosis: DiagResult) -> None:
    if diagnosis.dcgm.tests:
        print_table(
            ("Test", "Result"),
            ((test.name, status_text(test.result)) for test in diagnosis.dcgm.tests),
        )
        click.echo()
    if diagnosis.dcgm.problems:
        rows = (
            (
                problem.kind,
                problem.test or "-",
                cell(problem.gpu),
                problem.what,
                problem.detail or "",
            )
            for problem in diagnosis.dcgm.problems
        )
        print_table(("Problem", "Test", "GPU", "Meaning", "DCGM says"), rows)
        click.echo()
    click.echo(printable(": ".join(filter(None, (diagnosis.result, diagnosis.summary)))))


@contextmanager
def _progress(device: str, seconds: float) -> Iterator[OnGpu]:
    """Show progress: a spinner on a terminal, and elsewhere a line at each step."""
    screen = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    seen: list[Optional[int]] = []
    shown = ""
    with screen.status("Starting PyTorch") as status:

        def on_gpu(gpu: Optional[int]) -> None:
            nonlocal shown
            if gpu not in seen[-1:]:
                seen.append(gpu)
            name = "the CPU" if device == "cpu" else "all GPUs" if gpu is None else f"GPU{gpu}"
            again = len(set(seen)) < len(seen) or None in seen[:-1]
            line = "Copying between GPUs" if again else f"Loading {name} for {seconds:g} s"
            if line != shown:
                (status.update if screen.is_terminal else screen.print)(line)
            shown = line

        yield on_gpu


def _print_json(run: StressRun, verdict: DiagResult) -> None:
    findings = finding_documents(verdict.findings)
    print_json({**run_document(run), **verdict.document(), "findings": findings})


def _print_stress(run: StressRun, verdict: DiagResult) -> None:
    if run.gpus:
        read = ("Max C", "Watts", "MHz") if run.burn_in_seconds else ()
        headings = ("GPU", "Model", "TFLOP/s", "Host GB/s", "Peer GB/s", *read, "Digest", "Note")
        print_table(headings, (_row(result, bool(read)) for result in run.gpus))
        click.echo()
    if verdict.findings:
        print_findings(verdict.findings)
        click.echo()
    click.echo(printable(f"{verdict.result}: {verdict.summary}"))


def _row(result: StressResult, burn_in: bool) -> list[str]:
    figures = [result.matmul_tflops, result.host_gb_per_s, result.peer_gb_per_s]
    figures += [result.max_c, result.power_w, result.clock_mhz] if burn_in else []
    shown = ["-" if figure is None else f"{figure:g}" for figure in figures]
    return [str(result.gpu), result.name or "-", *shown, (result.digest or "-")[:8], result.detail]
