"""Test the nodes of a job that timed out in a collective, where the site asks for that."""

import os
from typing import Optional

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.job import HookJob
from slurm_gpuhealth.model.slurm import TEST_JOB_PREFIX, SlurmError
from slurm_gpuhealth.network.command import Request, network_test
from slurm_gpuhealth.network.jobs import interruptible
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.slurm.env import hook_job
from slurm_gpuhealth.slurm.hostlist import expand
from slurm_gpuhealth.slurm.scontrol import scontrol
from slurm_gpuhealth.util import log

_LIMIT = f"{TEST_JOB_PREFIX}network-test-limit"
_FEWEST_NODES = 3  # with fewer, no node has two partners


def start_after_timeout(context: Context, job: HookJob) -> Optional[str]:
    """Start the test in the background on the job's first node. Return a summary for the log."""
    config, nodes = context.config, expand(job.node_list)
    if len(nodes) < _FEWEST_NODES or nodes[0] != config.node:
        return None
    if config.observe_mode:
        return "observe mode, would test the network of its nodes"
    # Any user can print a timeout. Slurm refuses a second reservation of one name, so one that
    # holds no node limits the whole cluster until it ends.
    try:
        _take_turn(config)
    except SlurmError as error:
        return f"no network test: one in {config.network.auto_hours:g} h is the limit ({error})"
    context.start("network-test")
    return "testing the network of its nodes"


def run_after_timeout(context: Context) -> None:
    job = hook_job(os.environ)
    if job is None:
        return
    request = Request(expand(job.node_list), drain=context.config.network.after_timeout == "drain")
    with interruptible():
        report = network_test(context, request, lambda line: log.info(f"network test: {line}"))
    message = f"network test after job {job.id}: {report.result}: {report.summary}"
    event = context.event("action", "network-test", message, job=job.id)
    (context.record_and_notify if report.result == "fail" else context.record)(event)


def _take_turn(config: Config) -> None:
    scontrol(config).run(
        "scontrol",
        "create",
        f"ReservationName={_LIMIT}",
        "Users=root",
        "StartTime=now",
        f"Duration={max(round(config.network.auto_hours * 60), 1)}",
        "Flags=ANY_NODES",
        f"BurstBuffer={_LIMIT}",  # it must name something; one without a size reserves nothing
    )
