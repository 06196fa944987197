"""Accept a deliberate change of the node's hardware."""

import getpass
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.checks.best_state import accepted, is_complete
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import Finding
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.node.collect import collect, run_node_checks, usable_baseline
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.drain_record import ReadOnlyState
from slurm_gpuhealth.recovery.admin import resume_node

_OF_THE_LAYOUT = ("gpu-missing", "nvlink-down", "nvlink-peers", "pcie-width", "rdma-down")


class Rebaselined(NamedTuple):
    accepted: Sequence[Finding]  # what the checks no longer find
    faults: Sequence[Finding]  # that remain
    outcome: Optional[str]  # of the node's drain, if we had drained it


def rebaseline(context: Context, dry_run: bool) -> Rebaselined:
    """Make the node's present state its best, and return a node that was drained only for that."""
    snapshot, of_scripts = collect(context)
    why = next(_objections(snapshot), None)
    if why:
        raise GpuHealthError(f"nothing was accepted: {why}")
    best = accepted(snapshot, context.config.node)
    baseline = usable_baseline(context, snapshot)
    before = run_node_checks(context, snapshot, baseline, of_scripts)[0].report
    after = run_node_checks(context, snapshot, baseline, of_scripts, best)[0].report
    left = {finding.key for finding in after.findings}
    ended = [finding for finding in before.findings if finding.key not in left]
    if dry_run:
        return Rebaselined(ended, after.faults, None)
    with context.state_lock() as locked:
        if not locked or not context.state.save_best_state(best):
            raise ReadOnlyState(context)
    what = "; ".join(f"{finding.check}: {finding.message}" for finding in ended)
    message = f"{getpass.getuser()} accepted the node as it is" + (what and f" ({what})")
    context.record(context.event("action", "rebaseline", message))
    outcome = _return_node(context, bool(after.faults))
    context.flush()
    return Rebaselined(ended, after.faults, outcome)


def _objections(snapshot: Snapshot) -> Iterator[str]:
    if snapshot.host.confined:
        yield "a cgroup hides some GPUs from this shell; run it outside any job"
    has_none = snapshot.bus_gpus is not None and not any(d.readable for d in snapshot.bus_gpus)
    if not is_complete(snapshot) and (snapshot.gpus or not has_none):
        yield "the GPUs cannot all be read; run gpuhealth check"
    if any(gpu.fabric and gpu.fabric.state == "in progress" for gpu in snapshot.gpus):
        yield "the fabric is still starting; try again in a minute"


def _return_node(context: Context, faulty: bool) -> Optional[str]:
    """Resume it with no diagnostic, as nothing was broken. Any other drain is recovery's."""
    record = context.state.drain_record()
    if record is None or context.config.observing:
        return None
    outcome = f"{context.config.node}: stays drained; gpuhealth recover says why"
    only_changed = all(finding.check in _OF_THE_LAYOUT for finding in record.findings)
    if only_changed and not faulty and record.phase != "quarantine":
        try:
            return resume_node(context, context.config.node, force=False)
        except GpuHealthError as error:
            outcome = str(error)
    context.wake_worker()
    return outcome
