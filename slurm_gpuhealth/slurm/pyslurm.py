"""Slurm through pyslurm, always in a child: importing it can stall or end the process."""

import time
from collections.abc import Callable
from typing import Any, Optional, TypeVar

from slurm_gpuhealth.model.slurm import Job, NodeState, SlurmError
from slurm_gpuhealth.model.text import printable
from slurm_gpuhealth.slurm import answers, hostlist
from slurm_gpuhealth.slurm.scontrol import Scontrol
from slurm_gpuhealth.util.child import Child, ChildTimeout, Send

T = TypeVar("T")


class Pyslurm:
    """Good for one request: all that it asks shares one deadline."""

    def __init__(self, deadline: float, bin_dir: Optional[str]) -> None:
        self._deadline = deadline
        self._commands = Scontrol(deadline, bin_dir)

    def node(self, name: str) -> NodeState:
        return self._call(lambda api: _node(_load_node(api, name)))

    def nodes(self) -> list[NodeState]:
        return self._call(lambda api: [_node(node) for node in api.Nodes.load().values()])

    def set_state(self, name: str, state: str, reason: Optional[str] = None) -> None:
        changes = {"state": state} if reason is None else {"state": state, "reason": reason}
        self._call(lambda api: api.Node(name).modify(api.Node(**changes)))

    def reboot(self, name: str) -> None:
        self._commands.reboot(name)  # pyslurm has no such call

    def job(self, job_id: int) -> Job:
        return self._commands.job(job_id)  # pyslurm hides the patterns of the output's names

    def requeue(self, job: Job) -> None:
        self._call(lambda api: api.Job(job.het_leader or job.id).requeue())

    def jobs_on(self, name: str) -> list[int]:
        return self._call(
            lambda api: [
                job.id
                for job in api.Jobs.load().values()
                if answers.holds_nodes(job.state)
                and name in hostlist.expand(job.allocated_nodes or "")
            ]
        )

    def _call(self, request: Callable[[Any], T]) -> T:
        def work(send: Send) -> None:
            import pyslurm

            send(None)
            try:
                send(request(pyslurm))
            except pyslurm.RPCError as error:
                raise answers.failure(str(error)) from None

        child, imported = None, False
        try:
            child = Child(work)
            child.receive((self._deadline - time.monotonic()) / 2)  # the rest is for scontrol
            imported = True
            result: T = child.receive(self._deadline - time.monotonic())
            return result
        except SlurmError:
            raise
        except Exception as error:
            if not imported:
                raise SlurmError(f"cannot import pyslurm: {printable(str(error))}") from None
            if isinstance(error, ChildTimeout):
                raise answers.timed_out() from None
            raise SlurmError(f"pyslurm failed: {printable(str(error))}") from None
        finally:
            if child:
                child.close()


def _load_node(api: Any, name: str) -> Any:
    """Load one node, or all if that is the only way to learn its state.

    pyslurm puts MIXED in place of IDLE or DOWN by a count of CPUs that slurmctld renews only when
    it is asked for all nodes.
    """
    node = api.Node.load(name)
    if "MIXED" not in node.state:
        return node
    return next((each for each in api.Nodes.load().values() if each.name == name), node)


def _node(node: Any) -> NodeState:
    gpus = sum(n for gres, n in node.configured_gres.items() if gres.partition(":")[0] == "gpu")
    return answers.node_state(
        node.name,
        node.state,
        node.reason or "",
        node.reason_time,
        node.partitions,
        gpus,
        node.boot_time,
    )
