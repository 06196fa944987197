"""A small cluster with the real hooks and worker, and the steps that can happen to it."""

from collections import Counter
from contextlib import contextmanager, suppress
from typing import NamedTuple

from slurm_gpuhealth.fleet.requests import about_drains
from slurm_gpuhealth.model.clock import DAY, HOUR, MINUTE
from slurm_gpuhealth.model.finding import is_ours
from slurm_gpuhealth.model.slurm import SlurmError
from slurm_gpuhealth.node.drain_record import DrainSuperseded
from slurm_gpuhealth.node.ownership import owner_of
from slurm_gpuhealth.recovery.admin import Refused, approve, resume_node
from slurm_gpuhealth.recovery.fleet_requests import begin_validation, store_answer
from tests.support.fake_slurm import FakeSlurm
from tests.support.model import faults
from tests.support.model.invariants import Observer
from tests.support.model.node import Node
from tests.support.model.processes import SharedClock
from tests.support.model.stand_ins import standing_in

NAMES = ("n1", "n2", "n3", "n4")
PERIODIC_SECONDS = 5 * MINUTE
RECOVERY_SECONDS = 5 * HOUR  # for four nodes to reboot in turn, and run DCGM's longest level


class Site(NamedTuple):
    reset: bool = True
    reboot: bool = True
    dcgm: bool = True
    observe: bool = False  # until the step "enforce"
    after_boot: int = 0
    min_nodes: int = 2  # the breaker's limit for an hour; the cap is 2 of the 4 nodes
    return_to_service: int = 0
    boot_seconds: int = 40  # ResumeTimeout is 60
    dcgm_stop_seconds: int = 1


SITES = {
    "reset": (True, False),
    "reboot": (True, False),
    "dcgm": (True, True, True, False),
    "observe": (False, False, False, True),
    "after_boot": (0, 0, 0, 1),
    "min_nodes": (2, 1),
    "return_to_service": (0, 2),
    "boot_seconds": (40, 400),
    "dcgm_stop_seconds": (1, 20),
}
_GPUS = tuple(range(faults.GPUS))
_KILLS = (None,) * 60 + tuple(range(16))
STEPS = {}  # each step's weight, and the values that each of its arguments can take


def step(weight, **choices):
    def register(method):
        STEPS[method.__name__] = (weight, choices)
        return method

    return register


@contextmanager
def clusters(root, through_json=False):
    """Yield a function that makes a Cluster, and ends the one before."""
    made = []

    def make(site):
        if made:
            made[0].close()
        made[:] = [Cluster(site, root)]
        made[0].wait(1)
        return made[0]

    with standing_in(lambda: made[0].clock, through_json):
        try:
            yield make
        finally:
            if made:
                made[0].close()


class WatchedSlurm:
    """What the product gets for Slurm. A kill can land before a request, or before its answer."""

    def __init__(self, cluster):
        self._cluster = cluster

    def __getattr__(self, name):
        cluster = self._cluster
        attribute = getattr(cluster.slurm, name)

        def request(*arguments):
            cluster.clock.step_process()
            if cluster.slurm.answers or cluster.slurm.acts_while_silent:
                cluster.observer.requested(cluster.clock.process.node, name, arguments)
                if name == "reboot":
                    cluster.clock.after(0, cluster.follow_slurm)
            answer = attribute(*arguments)
            cluster.clock.step_process()
            return answer

        return request if callable(attribute) else attribute


class Cluster:
    def __init__(self, site, root):
        self.site, self.clock, self.counts = site, SharedClock(), Counter()
        self.slurm = FakeSlurm(self.clock, {"gpu": NAMES}, faults.GPUS)
        self.slurm.return_to_service = site.return_to_service
        self.watched_slurm = WatchedSlurm(self)
        self.observer = Observer(self)
        self.nodes = {name: Node(self, name, root / name) for name in NAMES}
        self.observer.watch(self.nodes.values())
        self._unkillable, self._booting = set(), set()

    def close(self):
        for node in self.nodes.values():
            node.power_off()

    def take(self, name, /, **arguments):
        """Take one step, and check the invariants."""
        self.observer.note(f"STEP {name} {arguments}")
        if "node" in arguments:
            arguments["node"] = self.nodes[arguments["node"]]
        getattr(self, name)(**arguments)
        self.follow_slurm()
        self.observer.check()

    # Time

    @step(22, seconds=(1, 1, 2, 2, 5, 5, 20, 20, 20, 45, 45, 45, 120, 120, 300, 700))
    def wait(self, seconds):
        self._pass(seconds)

    @step(0.25, hours=(1, 1, 1, 1, 7))
    def wait_long(self, hours):
        self._pass(hours * HOUR, interval=hours * 15 * MINUTE)
        for node in self.nodes.values():
            if node.up:
                node.periodic_due = self.clock.monotonic()

    @step(8, node=NAMES, kill_at=_KILLS)
    def periodic(self, node, kill_at=None):
        if node.up and node.periodic(kill_at):
            self.observer.checked(node)

    # Faults

    @step(4, node=NAMES, name=tuple(faults.LASTING), gpu=_GPUS)
    def fault(self, node, name, gpu):
        if node.up:
            node.add_fault(name, gpu)

    @step(2, node=NAMES, name=("remap-pending", "xid-95"), gpu=_GPUS, seconds=(2, 42, 45, 50, 100))
    def fault_in_recovery(self, node, name, gpu, seconds):
        """Go quickly to the middle of a recovery, where the next steps meet it."""
        self.fault(node, name, gpu)
        self.periodic(node)
        for _ in _GPUS:
            self.end_job(node)
        self._pass(seconds)

    @step(4, node=NAMES, name=tuple(faults.PASSING), gpu=_GPUS, seconds=(2, 2, 30, 30, 200, 900))
    def passing_state(self, node, name, gpu, seconds):
        if node.up:
            node.add_fault(name, gpu, seconds)

    @step(0.3, node=NAMES, times=(3, 6))
    def flap(self, node, times):
        for _ in range(times):
            self.passing_state(node, "drain-p2p", 0, 8)
            self.periodic(node)
            self._pass(20)

    @step(1, node=NAMES, gpu=_GPUS)
    def false_suspicion(self, node, gpu):
        if node.up:
            node.log_xid(faults.SUSPECT_XID, gpu)

    @step(0.5, name=faults.ON_EVERY_NODE)
    def wrong_everywhere(self, name):
        for node in self.nodes.values():
            self.fault(node, name, 0)

    # Jobs

    @step(22, node=NAMES, gpus=((0,), (1,), (0, 1)), kill_at=_KILLS)
    def start_job(self, node, gpus, kill_at=None):
        taken = {gpu for held in node.jobs.values() for gpu in held}
        if not self._takes_jobs(node) or taken.intersection(gpus):
            return
        job_id, stopped = self.slurm.start_job(node.name), []
        node.jobs[job_id], before = gpus, list(node.faults)
        ended = node.prolog(job_id, lambda: stopped.append(True), kill_at)
        if job_id not in node.jobs:  # the node went down
            return
        if ended:
            self.observer.prolog_ended(node, job_id, before, bool(stopped))
        if stopped or not ended:
            self.slurm.fail_prolog(job_id, node.name)
            self._epilog(node, job_id)
        else:
            node.started.add(job_id)

    @step(16, node=NAMES, status=(0,) * 7 + (1,), kill_at=_KILLS)
    def end_job(self, node, status=0, kill_at=None):
        job_id = next((each for each in node.jobs if each not in self._unkillable), None)
        if job_id:
            self.slurm.finish_job(job_id, status)
            self._epilog(node, job_id, kill_at)

    @step(0.5, node=NAMES)
    def unkillable_job(self, node):
        job_id = next((each for each in node.jobs if each not in self._unkillable), None)
        if job_id:
            self.slurm.cancel_job(job_id)
            self._unkillable.add(job_id)
            self.slurm_drains(node, "Kill task failed")

    # Slurm

    @step(0.5, node=NAMES, reason=("Kill task failed", "gres/gpu count too low (1 < 2)"))
    def slurm_drains(self, node, reason):
        self.slurm.admin_drain(node.name, reason)
        self.observer.drained_by_slurm(node)

    @step(1, seconds=(5, 30, 30, 200, 900), acts=(False, True))
    def silence_controller(self, seconds, acts):
        if self.slurm.answers:
            self.slurm.answers, self.slurm.acts_while_silent = False, acts
            self.clock.after(seconds, lambda: setattr(self.slurm, "answers", True))

    @step(2, node=NAMES, after=tuple(range(40)))
    def kill_worker(self, node, after):
        if node.worker:
            node.worker.kill_at = after
        else:
            node.kill_worker_at = after

    # Admins

    @step(1.5, node=NAMES)
    def admin_drains(self, node):
        self.slurm.admin_drain(node.name, "swapping a fan")
        self.observer.drained_by_person(node, "swapping a fan")

    @step(0.2)
    def admin_drains_all(self):
        for node in self.nodes.values():
            self.admin_drains(node)

    @step(5, node=NAMES)
    def admin_resumes(self, node):
        state = node.in_slurm
        if (state.drained or state.down) and node.name not in self._booting:
            self.observer.resumed(node)
            self.slurm.admin_resume(node.name)

    @step(1, node=NAMES, force=(False, True))
    def admin_runs_resume(self, node, force):
        def command(context):
            with suppress(Refused, SlurmError):
                self.observer.said(node, resume_node(context, node.name, force))

        if node.name not in self._booting and not node.in_slurm.rebooting:
            node.run("admin", command)

    @step(0, node=NAMES)
    def admin_validates(self, node):
        """Do as `gpuhealth resume --validate`, with the test in the background."""

        def command(context):
            with suppress(SlurmError):
                request = about_drains("validate", [context.slurm.node(node.name)])
                now = self.clock.time()
                request = request._replace(id=str(self.counts["validations"]), until=now + DAY)
                self.counts["validations"] += 1
                self.observer.asked_to_validate(node)
                store_answer(context, begin_validation(context, request))
                context.start("validate")

        if node.up:
            node.run("admin", command)

    @step(1, node=NAMES, repair=("reset", "reboot"))
    def admin_allows(self, node, repair):
        """Do as `gpuhealth recover --run --allow`, with the worker in the background."""

        def command(context):
            record = context.state.drain_record()
            if record and not context.config.observing:
                with suppress(DrainSuperseded, SlurmError):
                    if owner_of(context.slurm.node(node.name), record) == "ours":
                        approve(context, record, [repair])
                        context.wake_worker()

        if node.up:
            node.run("admin", command)

    @step(1.5, node=NAMES, asap=(True, False), resume=(True, False))
    def admin_reboots(self, node, asap, resume):
        if not node.in_slurm.rebooting and node.name not in self._booting:
            self.observer.rebooted_by_person(node, "new kernel")
            self.slurm.admin_reboot(node.name, "new kernel", resume, drain=asap)

    @step(0.7, node=NAMES, repair=(False, True))
    def power_cycle(self, node, repair):
        if node.name not in self._booting:
            self._boot(node)
            if repair:
                node.repair(faults.PERSON)

    @step(1, node=NAMES)
    def repair_by_hand(self, node):
        """End the faults that NVML shows, without a boot. A pending remap takes a reset."""
        gpus = {fault.gpu for fault in node.faults if fault.check == "remap-pending"}
        node.repair(faults.RESET, gpus)
        self.observer.reset_by_hand(node, gpus)
        node.faults = [fault for fault in node.faults if fault.kind.xid]

    @step(1.5, node=NAMES, on=(True, False, False))
    def maintenance(self, node, on):
        self.slurm.set_flag(node.name, "MAINTENANCE", on)
        self.observer.maintenance(node, on)

    @step(0.7)
    def enforce(self):
        for node in self.nodes.values():
            node.config = node.config._replace(policy=node.config.policy._replace(mode="enforce"))

    # The end of a run

    def settle(self):
        """Let the cluster alone, then do what it asks of people. Every node must come back."""
        self.observer.note("SETTLE: nothing more goes wrong")
        self.enforce()
        while not self.slurm.answers:
            self._pass(MINUTE)
        for node in self.nodes.values():
            node.kill_worker_at = None
            if node.worker:
                node.worker.kill_at = None
            self.maintenance(node, False)
            for _ in _GPUS:
                self.end_job(node)
        self._until_quiet()
        self.observer.check_settled()

        self.observer.note("SETTLE: people repair every node, and lift their drains and Slurm's")
        for node in self.nodes.values():
            if node.faults or node.jobs or "--allow reset" in node.in_slurm.reason:
                self.power_cycle(node, repair=True)
        self._pass(self.site.boot_seconds + 10)
        for node in self.nodes.values():
            if not is_ours(node.in_slurm.reason):
                self.admin_resumes(node)
        self._until_quiet()
        self.observer.check_settled()

        self.observer.note("SETTLE: people resume the nodes that wait for them")
        for node in self.nodes.values():
            self.admin_resumes(node)
        self._until_quiet()
        self.observer.check_all_in_service()

    def follow_slurm(self):
        """Reboot each node that Slurm has told to."""
        for name in self.slurm.issued_reboots():
            if name not in self._booting:
                self._boot(self.nodes[name])

    def _until_quiet(self):
        """Wait until a round of periodic checks changes nothing, or for the longest recovery."""
        deadline, before = self.clock.monotonic() + RECOVERY_SECONDS, None
        while self.clock.monotonic() < deadline:
            self._pass(PERIODIC_SECONDS)
            now = [(node.in_slurm, node.faults) for node in self.nodes.values()]
            busy = self._booting or any(
                node.worker or "waits its turn" in state.reason
                for node, (state, _) in zip(self.nodes.values(), now)
                if not node.jobs
            )
            if now == before and not busy and not self.observer.needs_more_time():
                return
            before = now

    def _pass(self, seconds, interval=PERIODIC_SECONDS):
        end = self.clock.monotonic() + seconds
        while True:
            self.follow_slurm()
            node = min(self.nodes.values(), key=lambda node: node.periodic_due)
            due = min(node.periodic_due, end)
            self.clock.advance(max(due - self.clock.monotonic(), 0))
            if due == end:
                return
            if node.periodic_due == due:  # else it has begun to boot
                node.periodic_due = (self.clock.monotonic() // interval + 1) * interval
                self.periodic(node)

    def _takes_jobs(self, node):
        up = self.slurm.answers and node.name not in self._booting
        return up and self.slurm.takes_jobs(node.name) and not node.in_slurm.in_maintenance

    def _epilog(self, node, job_id, kill_at=None):
        node.epilog(job_id, kill_at)
        if node.jobs.pop(job_id, None):
            self.slurm.end_epilog(job_id)

    def _boot(self, node):
        """Power the node off. Once it is up, slurmd runs the periodic check, and then registers."""
        self._booting.add(node.name)
        self.counts["boots"] += 1
        self.observer.note("powers off", node)
        node.power_off()
        jobs, node.jobs = node.jobs, {}

        def start():
            node.power_on()
            self.observer.booted(node)
            if node.boots % 2:
                self.passing_state(node, "fabric", 0, 45)
            self.clock.after(2, register)

        def register():
            self._booting.remove(node.name)
            self.slurm.boot(node.name)
            for job_id in set(jobs).intersection(self.slurm.show_jobs(node.name)):
                self.slurm.cancel_job(job_id)
                self.slurm.end_epilog(job_id)
            self.observer.registered(node)
            self.follow_slurm()

        self.clock.after(self.site.boot_seconds, start)
        node.periodic_due = self.clock.monotonic() + self.site.boot_seconds + node.boots % 3 + 0.5
