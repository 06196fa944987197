"""An in-memory Slurm. It passes the contract test that the real back ends pass.

slurm = FakeSlurm(clock, {"gpu": ["n1", "n2"], "debug": ["n2"]})
job_id = slurm.start_job("n1")
slurm.finish_job(job_id, status=3)      # COMPLETING, until
slurm.end_epilog(job_id)

It schedules nothing by itself, runs no hooks, and boots a node only when told to.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Optional

from slurm_gpuhealth.model.slurm import Job, NodeState, SlurmError, SlurmUnreachable, UnknownJob
from slurm_gpuhealth.model.text import printable

_ISSUED, _TIMED_OUT = " : reboot issued", " : reboot timed out"
_UNREACHABLE_SECONDS = 9
_REQUEUEABLE = ("RUNNING", "SUSPENDED", "FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "PREEMPTED")


@dataclass
class _Node:
    partitions: tuple
    boot_time: int
    drained: bool = False
    down: bool = False
    reboot: str = ""  # or the flag: REBOOT_REQUESTED, REBOOT_ISSUED
    resume_at_boot: bool = False
    reboots: int = 0
    flags: frozenset = frozenset()  # MAINTENANCE, INVALID_REG, NOT_RESPONDING, POWERED_DOWN
    reason: str = ""
    reason_time: Optional[int] = None


def _request(method):
    """Record a call of the Slurm protocol, and fail it while the controller is silent."""

    @functools.wraps(method)
    def request(self, *arguments):
        call = (method.__name__, *arguments)
        self.before_call(*call)
        self.calls.append(call)
        if self.answers:
            return method(self, *arguments)
        if self.acts_while_silent:
            method(self, *arguments)
        self.clock.sleep(_UNREACHABLE_SECONDS)
        raise SlurmUnreachable("Slurm's controller does not answer: no answer in time")

    return request


class FakeSlurm:
    def __init__(self, clock, partitions=None, gpus=4):
        self.clock, self.gpus = clock, gpus
        self.answers = True
        self.acts_while_silent = False  # a request lands, and only its answer is lost
        self.resume_timeout, self.return_to_service = 60, 0  # as in slurm.conf
        self.calls = []  # such as ("drain", "n1", "why"); the test's own controls are not in it
        self.before_call = lambda *call: None  # lets a test act between two requests
        self.held = set()  # jobs whose prolog failed
        self.force_requeue_on_fail = False  # as in PrologFlags
        self.operator_uids = set()
        self.scripts = {}
        self.open_modes = {}  # by job, as its script asks
        self._nodes, self._jobs = {}, {}
        self._completing, self._without_gpus = set(), set()
        self._ids = itertools.count(1)
        for partition, names in (partitions or {"gpu": ("n1", "n2")}).items():
            for name in names:
                self._nodes.setdefault(name, _Node((), self._now())).partitions += (partition,)

    # The Slurm protocol

    @_request
    def node(self, name):
        return self.show_node(name)

    @_request
    def nodes(self):
        return [self.show_node(name) for name in self._nodes]

    @_request
    def drain(self, name, reason):
        self.admin_drain(name, printable(reason))

    @_request
    def undrain(self, name):
        self._refuse_if_invalid(name)
        self._node(name).drained = False

    @_request
    def resume(self, name):
        self._refuse_if_invalid(name)
        self.admin_resume(name)

    @_request
    def reboot(self, name, reason):
        self.admin_reboot(name, printable(reason.replace(_ISSUED, "")))

    @_request
    def job(self, job_id):
        return self.show_job(job_id)

    @_request
    def requeue(self, job_id):
        job = self._jobs.get(job_id)
        if not job or job.state not in _REQUEUEABLE or not job.requeue_allowed:
            return False
        for component in self._components(job_id):
            self._requeue(component)
        return True

    @_request
    def mark_requeued(self, job_id, attempt):
        attempts = self.show_job(job_id).requeued_attempts
        if attempts is not None and attempt not in attempts:
            for component in self._components(job_id):
                self._change(component.id, requeued_attempts=(*attempts, attempt))

    @_request
    def open_mode(self, job_id):
        return self.open_modes.get(self.show_job(job_id).id)

    @_request
    def batch_script(self, job_id):
        return self.scripts.get(self.show_job(job_id).id, "")

    @_request
    def asks_for_gpus(self, job_id):
        return self.show_job(job_id).id not in self._without_gpus

    @_request
    def release_after_prolog(self, job_id):
        held = job_id in self.held
        if held:
            self.held -= {component.id for component in self._components(job_id)}
        return held

    @_request
    def operators(self):
        return {0, *self.operator_uids}

    @_request
    def jobs_on(self, node):
        self._node(node)
        return [job.id for job in self._jobs_on(node)]

    # What a test sees, also while the controller is silent

    def show_node(self, name):
        node, jobs = self._node(name), self._jobs_on(name)
        running = [job for job in jobs if job.state == "RUNNING"]
        completing = any(job.id in self._completing for job in jobs)
        base = "DOWN" if node.down else "MIXED" if running else "IDLE"
        flags = [base, completing and "COMPLETING", node.drained and "DRAIN", node.reboot]
        flags += sorted(node.flags)
        out = node.drained or node.down or node.reboot
        return NodeState(
            name=name,
            state="+".join(filter(None, flags)),
            drained=node.drained,
            down=node.down,
            rebooting=bool(node.reboot),
            busy=bool(running) or completing,
            reason=node.reason if out else "",
            reason_time=node.reason_time if out else None,
            partitions=node.partitions,
            gpus=self.gpus,
            boot_time=node.boot_time,
        )

    def show_job(self, job_id):
        if job_id not in self._jobs:
            raise UnknownJob("Slurm: Invalid job id specified")
        job = self._jobs[job_id]
        # Beneath COMPLETING, a success cannot be told from a cancellation.
        unclear = job_id in self._completing and job.state in ("COMPLETED", "CANCELLED")
        unclear = unclear and not job.exit_status and not job.exit_signal
        return job._replace(state="COMPLETING") if unclear else job

    def show_reason(self, name):
        return "" if self.takes_jobs(name) else self._node(name).reason

    def show_jobs(self, name):
        return [job.id for job in self._jobs_on(name)]

    def issued_reboots(self):
        return [name for name, node in self._nodes.items() if node.reboot == "REBOOT_ISSUED"]

    def takes_jobs(self, name):
        node = self._node(name)
        return not (node.drained or node.down)

    def runnable_jobs(self):
        """Return the pending jobs that are not held and whose epilogs have all ended."""
        waiting = self.held | self._completing
        return [i for i, job in self._jobs.items() if job.state == "PENDING" and i not in waiting]

    # Nodes. Slurm's own drains, such as "Kill task failed", act as an admin's does.

    def admin_drain(self, name, reason):
        self._set_reason(name, reason).drained = True

    def admin_down(self, name, reason):
        self._set_reason(name, reason).down = True
        for job in self._jobs_on(name):
            if job.id not in self._completing:
                self.finish_job(job.id, state="NODE_FAIL")
                if job.requeue_allowed:
                    self._requeue(job)
            self.end_epilog(job.id, name)

    def admin_resume(self, name):
        node = self._node(name)
        node.drained, node.down, node.reboot = False, False, ""

    def set_flag(self, name, flag, on=True):
        node = self._node(name)
        node.flags = node.flags | {flag} if on else node.flags - {flag}

    def admin_reboot(self, name, reason, resume=False, drain=True):
        """Drain the node, and take it DOWN once idle. resume is nextstate=resume."""
        node = self._set_reason(name, reason)
        node.drained = node.drained or drain
        node.reboot, node.resume_at_boot = "REBOOT_REQUESTED", resume
        self._issue_reboot(name)

    def boot(self, name):
        """Register the node after a boot, asked for or not."""
        node = self._node(name)
        node.boot_time = self._now()
        if node.reboot == "REBOOT_ISSUED":
            node.down, node.reboot = False, ""
            node.drained = node.drained and not node.resume_at_boot
            return
        if not node.down:
            dated = node.reason_time if node.drained else self._now()
            self.admin_down(name, node.reason if node.drained else "Node unexpectedly rebooted")
            node.reason_time = dated
        if self.return_to_service == 2:
            node.down = False

    # Jobs

    def submit(self, gpus=True, **fields):
        """Return the id of a new pending job. fields are those of Job."""
        job = Job(next(self._ids), state="PENDING", **fields)
        self._jobs[job.id] = job._replace(requeue_allowed=job.batch and job.requeue_allowed)
        if not gpus:
            self._without_gpus.add(job.id)
        return job.id

    def start_job(self, *nodes, job_id=None, **fields):
        """Start a pending job on these nodes, or else a new one. Return its id."""
        assert nodes and all(map(self.takes_jobs, nodes)), f"Slurm starts no job on {nodes}"
        job_id = job_id or self.submit(**fields)
        assert job_id in self.runnable_jobs(), f"job {job_id} cannot start"
        placed = {"nodes": nodes, "batch_host": nodes[0], "start_time": self._now()}
        self._change(job_id, state="RUNNING", exit_status=0, exit_signal=0, **placed)
        return job_id

    def start_het_job(self, *nodes):
        """Start a heterogeneous job with a component on each node. Return their ids."""
        ids = [self.start_job(node) for node in nodes]
        for job_id in ids:
            self._change(job_id, het_leader=ids[0])
        return ids

    def preempt_job(self, job_id):
        """Requeue the job as Slurm itself does, and free its nodes."""
        self._requeue(self._jobs[job_id])
        self.end_epilog(job_id)

    def suspend_job(self, job_id):
        self._change(job_id, state="SUSPENDED")

    def finish_job(self, job_id, status=0, signal=0, state=None):
        """End the job's script. It holds its nodes until end_epilog()."""
        state = state or ("FAILED" if status or signal else "COMPLETED")
        ending = {"exit_status": status, "exit_signal": signal, "end_time": self._now()}
        if self._change(job_id, state=state, **ending).nodes:
            self._completing.add(job_id)

    def cancel_job(self, job_id, status=0, signal=15):
        self.finish_job(job_id, status, signal, "CANCELLED")

    def fail_prolog(self, job_id, name):
        """Do what Slurm does when a prolog exits 1."""
        if not self._node(name).drained:
            self.admin_drain(name, "Prolog error")
        job = self._jobs[job_id]
        forced = self.force_requeue_on_fail and job.batch
        if job.state == "RUNNING" and (job.requeue_allowed or forced):
            for component in self._components(job_id):
                self._requeue(component)
                self.held.add(component.id)
        elif job.state == "RUNNING":
            self.cancel_job(job_id, signal=0)

    def end_epilog(self, job_id, name=None):
        """Free one of a completing job's nodes, or all of them."""
        assert job_id in self._completing, f"job {job_id} is not completing"
        nodes = self._jobs[job_id].nodes
        rest = tuple(each for each in nodes if name and each != name)
        if not self._change(job_id, nodes=rest).nodes:
            self._completing.remove(job_id)
        for each in nodes:
            self._issue_reboot(each)

    def _now(self):
        return int(self.clock.time())

    def _node(self, name):
        if name not in self._nodes:
            raise SlurmError(f"Slurm: Node {name} not found")
        return self._nodes[name]

    def _refuse_if_invalid(self, name):
        if "INVALID_REG" in self._node(name).flags:
            raise SlurmError("Slurm: Invalid node state specified")

    def _set_reason(self, name, reason):
        node = self._node(name)
        if not reason.strip():
            raise SlurmError("a drain needs a reason")
        node.reason, node.reason_time = reason, self._now()
        return node

    def _jobs_on(self, name):
        return [job for job in self._jobs.values() if name in job.nodes]

    def _components(self, job_id):
        leader = self._jobs[job_id].het_leader
        return [
            job
            for job in self._jobs.values()
            if job.id == job_id or (leader and job.het_leader == leader)
        ]

    def _change(self, job_id, **fields):
        self._jobs[job_id] = self._jobs[job_id]._replace(**fields)
        return self._jobs[job_id]

    def _requeue(self, job):
        times = {"start_time": None, "end_time": None}
        if self._change(job.id, state="PENDING", restarts=job.restarts + 1, **times).nodes:
            self._completing.add(job.id)

    def _issue_reboot(self, name):
        node = self._nodes[name]
        if node.reboot != "REBOOT_REQUESTED" or self._jobs_on(name):
            return
        node.down, node.reboot, node.reboots = True, "REBOOT_ISSUED", node.reboots + 1
        self._set_reason(name, node.reason + _ISSUED)

        def time_out(which=node.reboots):
            if node.reboot == "REBOOT_ISSUED" and node.reboots == which:
                self._set_reason(name, node.reason + _TIMED_OUT)
                node.reboot, node.drained = "", False

        self.clock.after(self.resume_timeout, time_out)
