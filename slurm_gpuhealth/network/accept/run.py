"""Take a batch through the stages: on each node, again where in doubt, then between nodes."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.diag.dcgm import TIMEOUT_MINUTES
from slurm_gpuhealth.model.clock import HOUR, MINUTE
from slurm_gpuhealth.model.finding import PREFIX, is_ours
from slurm_gpuhealth.network.accept import rules
from slurm_gpuhealth.network.accept.figures import (
    Compared,
    Past,
    append_figures,
    figures_path,
    read_figures,
)
from slurm_gpuhealth.network.accept.hold import Hold, hold_nodes, is_temporary
from slurm_gpuhealth.network.accept.model import (
    BURN_IN,
    CHECKS,
    DCGM,
    LOOPBACK,
    NETWORK,
    NodeRun,
    Request,
    StageResult,
)
from slurm_gpuhealth.network.accept.protocol import node_command, node_env, parse_output
from slurm_gpuhealth.network.claim import Claim
from slurm_gpuhealth.network.command import finding_of
from slurm_gpuhealth.network.drain import drain_nodes
from slurm_gpuhealth.network.jobs import JobResult, JobSpec, obstacle, run_jobs
from slurm_gpuhealth.network.run import Progress, run_network_test

_SLACK_SECONDS = 15 * MINUTE  # for the checks, and for PyTorch to start from a slow file system
_LOOPBACK_SECONDS = 10 * MINUTE
_NETWORK_SECONDS = 2 * HOUR


class NodeOutcome(NamedTuple):
    name: str
    result: str  # "pass", "fail" or "inconclusive"
    why: str
    run: NodeRun  # with every stage
    gpus: Sequence[Compared]
    drained: bool  # in Slurm, after the test


def accept_nodes(
    config: Config,
    names: Sequence[str],
    partners: Sequence[str],
    request: Request,
    drain: bool,
    progress: Progress,
) -> tuple[list[NodeOutcome], list[str]]:
    """Return each node's outcome, and notes on the batch. Partners join only the network test."""
    notes: list[str] = []
    path = figures_path(config)
    earlier = read_figures(path)
    waves = math.ceil(len(names) / config.network.max_at_once)
    seconds = 2 * waves * (_node_seconds(config, request) + config.hook_seconds)
    seconds += _NETWORK_SECONDS if NETWORK in request.stages else 0
    with hold_nodes(config, names, partners, seconds) as hold:
        requests = {name: request for name in names if name in hold.nodes}
        runs = _on_nodes(config, hold, requests, progress, "testing")
        stages = rules.retests(runs, config)
        again = {name: request._replace(stages=stages[name]) for name in stages}
        for name, run in _on_nodes(config, hold, again, progress, "retesting").items():
            runs[name] = rules.with_retest(runs[name], run)
        runs = rules.judged(runs, earlier, config)
        figures = {name: rules.figures_of(name, run, time.time()) for name, run in runs.items()}
        try:
            if every := [each for of_node in figures.values() for each in of_node]:
                append_figures(path, every)
        except OSError as error:
            notes.append(f"the GPUs' figures are not kept: {path}: {error.strerror}")
        if NETWORK in request.stages:
            runs |= _between_nodes(config, hold, runs, request, progress, notes)
        if drain:
            notes += _drain(config, hold, runs)
        out = {*hold.out_of_service, *hold.taken_out(runs)}
    for name, why in hold.left_out.items():
        runs[name] = NodeRun({CHECKS: StageResult("not-checked", why)})
        notes += [] if name in names else [f"{name} is no partner: {why}"]
    past, outcomes = Past(earlier, config.accept.retest_percent), []
    for name in names:
        run = runs[name]._replace(stages=rules.all_stages(runs[name], request))
        gpus = list(map(past.compared, figures.get(name, ())))
        outcomes.append(NodeOutcome(name, *rules.verdict(run.stages), run, gpus, name in out))
    return outcomes, notes


def _node_seconds(config: Config, request: Request) -> float:
    seconds = {
        CHECKS: _SLACK_SECONDS,
        DCGM: (config.dcgm.timeout_minutes or TIMEOUT_MINUTES[request.dcgm_level]) * MINUTE,
        BURN_IN: request.burn_in_seconds,
        LOOPBACK: _LOOPBACK_SECONDS,
    }
    return sum(seconds.get(stage, 0) for stage in request.stages)


def _on_nodes(
    config: Config, hold: Hold, requests: Mapping[str, Request], progress: Progress, what: str
) -> dict[str, NodeRun]:
    """Run a job on each node, side by side."""
    if not requests:
        return {}
    specs = [
        JobSpec(
            "accept",
            (name,),
            node_command(request, hold.persons_drain(name)),
            _node_seconds(config, request),
            options=("--cpu-bind=none",),  # a thread feeds each GPU
            env=node_env(config),
        )
        for name, request in requests.items()
    ]
    runs: dict[str, NodeRun] = {}

    def on_end(spec: JobSpec, job: JobResult) -> None:
        name = spec.nodes[0]
        runs[name] = _run_of(job, requests[name])
        progress(f"{what} each node", len(runs), len(specs))

    progress(f"{what} each node", 0, len(specs))
    hold.lift(requests)
    run_jobs(config, specs, hold.reservation, on_end)
    return _with_new_drains(hold, runs, CHECKS)


def _between_nodes(
    config: Config,
    hold: Hold,
    runs: Mapping[str, NodeRun],
    request: Request,
    progress: Progress,
    notes: list[str],
) -> dict[str, NodeRun]:
    """Run the network test on the nodes that have not failed."""
    nodes = {
        name: node for name, node in hold.nodes.items() if not runs.get(name, NodeRun()).failed
    }
    hold.lift(nodes)
    for name in hold.taken_out(nodes):
        del nodes[name]
    if runs.keys().isdisjoint(nodes):
        return {}
    claim = Claim(nodes, {}, hold.reservation)
    report = run_network_test(config, claim, "cpu" if request.on_cpu else "gpu", progress)
    notes += [] if report.result == "pass" else [f"network: {report.summary}"]
    fabric = {name: fault.why for fault in report.fabric for name in fault.nodes}
    tested = {}
    for node in (each for each in report.nodes if each.name in runs):
        stage = StageResult("pass", node.why)
        if node.result == "fail":
            stage = stage.with_findings(finding_of(node))
        elif node.result != "pass" or node.name in fabric:
            hint = "; --partners names good nodes to pair it with" if len(nodes) < 3 else ""
            stage = stage.in_doubt(fabric.get(node.name, node.why) + hint)
        tested[node.name] = runs[node.name].with_stage(NETWORK, stage)
    return _with_new_drains(hold, tested, NETWORK)


def _drain(config: Config, hold: Hold, runs: Mapping[str, NodeRun]) -> list[str]:
    """Drain the nodes that failed, unless a person or a hook has."""
    out = hold.taken_out(runs)
    faults = {
        name: found
        for name, run in runs.items()
        if name not in out and not hold.persons_drain(name)
        if (found := [finding for finding in run.findings if finding.severity == "fail"])
    }
    lines = drain_nodes(config, faults, hold.reservation, past_breaker=True)
    return [f"{name}: {line}" for name, line in lines.items()]


def _run_of(job: JobResult, request: Request) -> NodeRun:
    """Return what the node reported. If its job was cut short, the next stage says why."""
    run = parse_output(job.stdout) or NodeRun()
    missing = [name for name in request.stages if name not in (*run.stages, NETWORK)]
    if run.failed or not (missing or job.why):
        return run
    stage = (missing or [CHECKS])[0]  # which also come last
    return run.with_stage(stage, StageResult("not-checked", job.why or "its output is cut off"))


def _with_new_drains(hold: Hold, runs: Mapping[str, NodeRun], stage: str) -> dict[str, NodeRun]:
    """Add what the hooks found around our jobs, and whatever else took a node out."""
    runs = dict(runs)
    for name, node in hold.taken_out(runs).items():
        if runs[name].failed:
            continue
        if is_ours(node.reason) and not is_temporary(node.reason):
            result = StageResult("fail", node.reason.removeprefix(PREFIX))
        else:
            result = StageResult("not-checked", obstacle(node))
        runs[name] = runs[name].with_stage(stage, result)
    return runs
