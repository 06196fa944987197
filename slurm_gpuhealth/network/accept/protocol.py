"""How a request reaches a node's job, and how its results come back."""

import json
from collections.abc import Mapping
from typing import Optional

from slurm_gpuhealth.config.load import FILE_VARIABLE
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.codec import decode, encode
from slurm_gpuhealth.network.accept.model import BURN_IN, CHECKS, LOOPBACK, NodeRun, Request
from slurm_gpuhealth.util.command import module_command

_MARK = "gpuhealth-accept-v1 "


def node_command(request: Request, drains: Mapping[str, str]) -> list[str]:
    """Return the command that puts these drains back, and then runs the request on its node."""
    words = (json.dumps(encode(request)), *map("=".join, drains.items()))
    return module_command(f"{__package__}.node", *words)


def node_env(config: Config) -> dict[str, str]:
    return {FILE_VARIABLE: config.file} if config.file else {}


def parse_arguments(request: str, *drains: str) -> tuple[Request, dict[str, str]]:
    return decode(Request, json.loads(request)), dict(drain.split("=", 1) for drain in drains)


def output_line(run: NodeRun) -> str:
    return _MARK + json.dumps(encode(run))


def parse_output(output: str) -> Optional[NodeRun]:
    """Return the last whole NodeRun in a job's output."""
    for line in reversed(output.splitlines()):
        try:
            run = decode(NodeRun, json.loads(line.partition(_MARK)[2]))
        except (ValueError, RecursionError):
            continue
        figures = {CHECKS: True, BURN_IN: run.burn_in.gpus, LOOPBACK: run.loopback_gbps}
        if all(stage in run.stages for stage, given in figures.items() if given):
            return run
    return None
