"""What Slurm tells a hook through its environment. Every job start imports this."""

import os
from collections.abc import Mapping
from typing import Optional

from slurm_gpuhealth.model.job import HookJob

_MAX_DIGITS = 18


def hook_job(environ: Mapping[str, str]) -> Optional[HookJob]:
    """Return the hook's job, or None outside a job's hook. A malformed value counts as absent."""

    def text(name: str) -> str:
        return environ.get("SLURM_JOB_" + name, "")

    job_id = number(text("ID")) or number(environ.get("SLURM_JOBID", ""))
    if not job_id:
        return None
    uid = number(text("UID") or environ.get("SLURM_UID", ""))
    positions = [number(word) for word in text("GPUS").split(",")]
    devices = environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    status, signal = exit_of(text("EXIT_CODE2") or text("EXIT_CODE"))
    derived_status, derived_signal = exit_of(text("DERIVED_EC"))
    return HookJob(
        id=job_id,
        uid=uid,
        gid=number(text("GID")),
        user=text("USER"),
        gpus=tuple(dict.fromkeys(position for position in positions if position is not None)),
        gpu_uuids=tuple(device for device in devices if device.startswith(("GPU-", "MIG-"))),
        node_count=number(text("NUM_NODES")) or None,
        cpus_per_node=text("CPUS_PER_NODE"),
        restarts=number(text("RESTART_COUNT")) or 0,
        exit_status=status,
        exit_signal=signal,
        derived_status=derived_status,
        derived_signal=derived_signal,
        stdout=text("STDOUT") or None,
        stderr=text("STDERR") or None,
        work_dir=text("WORK_DIR"),
        node_list=text("NODELIST") or environ.get("SLURM_NODELIST", ""),
        het_leader=number(environ.get("SLURM_HET_JOB_ID", "")) or None,
        account=text("ACCOUNT"),
    )


def short_host_name() -> str:
    return os.uname().nodename.partition(".")[0]


def number(text: str) -> Optional[int]:
    """Return the value of plain digits, or None for anything else."""
    text = text.strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS else None


def exit_of(text: str) -> tuple[int, int]:
    """Return (status, signal) from either of Slurm's forms: 3:0, or the raw wait status 768."""
    status, colon, signal = text.partition(":")
    if colon:
        return number(status) or 0, number(signal) or 0
    raw = number(text) or 0
    if raw > 0xFFFF:  # Slurm's "no value"
        return 0, 0
    return (0, raw & 0x7F) if raw & 0x7F else (raw >> 8, 0)
