"""One node of the model: its real condition, its boots, and the product that runs on it."""

import math
from contextlib import contextmanager

from slurm_gpuhealth.checks.best_state import improved
from slurm_gpuhealth.config import schema
from slurm_gpuhealth.hooks.epilog import epilog
from slurm_gpuhealth.hooks.periodic import periodic
from slurm_gpuhealth.hooks.prolog import prolog
from slurm_gpuhealth.model.job import HookJob
from slurm_gpuhealth.model.snapshot import Host
from slurm_gpuhealth.state.files import BEST_STATE
from tests.support.model.faults import HEALTHY, KINDS, PORT_DOWN, REBOOT, RESET, Fault, gpus_with
from tests.support.model.processes import Process, Worker
from tests.support.model.stand_ins import MemoryHistory, MemoryState, ModelContext

_RESET_SECONDS = 40
_PROGRAMS = ("syslog", "dcgmi", "nvidia_smi", "systemctl", "bug_report", "ipmitool")


class Node:
    def __init__(self, cluster, name, root):
        self.name, self.site, self.observer = name, cluster.site, cluster.observer
        self.clock, self.slurm, self.counts = cluster.clock, cluster.slurm, cluster.counts
        self.watched_slurm = cluster.watched_slurm
        self.config = _config(name, root, self.site)
        self.state, self.history = MemoryState(self), MemoryHistory()
        self.processes, self.locks = [], {}
        self.faults, self.jobs = [], {}  # each job's GPUs, by its id
        self.started = set()  # the jobs that their prolog let start
        self.occupant = None  # "reset" or "diagnostic"
        self.kill_worker_at = None
        self.periodic_due = self.clock.monotonic()
        self._kmsg, self._boot_id = root / "kmsg", root / "proc/sys/kernel/random/boot_id"
        self._boot_id.parent.mkdir(parents=True, exist_ok=True)
        self.boots = 0
        self.power_on()
        self._booted_at -= 5000
        # It has been in service, so it knows its ports.
        self.state.files[self.state.path(BEST_STATE)] = improved(None, self.snapshot(), name)

    @property
    def in_slurm(self):
        return self.slurm.show_node(self.name)

    @property
    def worker(self):
        return next((p for p in self.processes if isinstance(p, Worker) and p.alive), None)

    # The hardware

    def add_fault(self, name, gpu, seconds=math.inf):
        kind = KINDS[name]
        fault = Fault(name, gpu, self.clock.monotonic(), known=not kind.silent)
        self.faults.append(fault)
        if kind.xid:
            self.log_xid(kind.xid, gpu)
        self.observer.fault_began(self, fault, seconds)
        if seconds < math.inf:
            self.clock.after(seconds, lambda: self.end_fault(fault))

    def end_fault(self, fault):
        self.faults = [each for each in self.faults if each is not fault]

    def log_xid(self, text, gpu):
        self._lines += 1
        with open(self._kmsg, "a") as file:
            file.write(
                f"4,{self._lines},1,-;NVRM: Xid (PCI:{HEALTHY.gpus[gpu].bus_id[:-2]}): {text}\n"
            )

    def snapshot(self):
        of_gpus = (f for f in self.faults if not f.kind.xid and not f.kind.port)
        driver, gpus = gpus_with(frozenset((f.name, f.gpu) for f in of_gpus))
        ports = PORT_DOWN if any(f.kind.port for f in self.faults) else HEALTHY.rdma_ports
        uptime = self.clock.monotonic() - self._booted_at
        host = Host(self.name, boot_id=f"boot-{self.boots}", uptime_seconds=uptime, virtual=False)
        return HEALTHY._replace(host=host, driver=driver, gpus=gpus, rdma_ports=ports)

    def reset(self, gpus):
        """Return whether the reset worked."""
        with self.occupied("reset"):
            self.clock.sleep(_RESET_SECONDS)
        if any(f.kind.driver or (f.name == "gpu-lost" and f.gpu in gpus) for f in self.faults):
            return False
        self.repair(RESET, gpus)
        return True

    def repair(self, how, gpus=None):
        """End what this repair ends. That a logged fault has survived, only DCGM can tell."""
        for fault in self.faults:
            if gpus is None or fault.gpu in gpus:
                fault.known = not fault.kind.xid
                if fault.kind.repair <= how:
                    self.end_fault(fault)

    def failing_gpu(self):
        """Return the GPU that DCGM fails, if any."""
        fault = next((fault for fault in self.faults if fault.kind.critical), None)
        self.observer.diagnosed(self, fault)
        return fault and fault.gpu

    @contextmanager
    def occupied(self, by):
        self.clock.step_process()
        self.observer.work_began(self, by)
        self.occupant = by
        try:
            yield
        finally:
            self.occupant = None

    def power_off(self):
        self.up = False
        for process in list(self.processes):
            process.kill()
        self.repair(REBOOT)

    def power_on(self):
        self.up, self.boots, self._booted_at = True, self.boots + 1, self.clock.monotonic()
        self.stopped_services, self._lines = set(), 0
        self._boot_id.write_text(f"boot-{self.boots}")
        self._kmsg.write_text("6,0,1,-;Linux version 6.8.0\n")

    # The product. Each returns whether it ended by itself.

    def run(self, name, task, kill_at=None):
        return Process(self, name, kill_at).run(lambda: task(ModelContext(self)))

    def periodic(self, kill_at=None):
        return self.run("periodic", periodic, kill_at)

    def prolog(self, job_id, stop, kill_at=None):
        job = self._hook_job(job_id)
        return self.run("prolog", lambda context: prolog(context, job, stop), kill_at)

    def epilog(self, job_id, kill_at=None):
        job = self._hook_job(job_id)
        return self.run("epilog", lambda context: epilog(context, job), kill_at)

    def start_worker(self, name, task):
        self.clock.step_process()

        def main(boots=self.boots):
            if self.up and self.boots == boots:
                task(ModelContext(self))

        Worker(self, name, main, self.kill_worker_at)
        self.kill_worker_at = None

    def _hook_job(self, job_id):
        job = self.slurm.show_job(job_id)
        return HookJob(job_id, gpus=self.jobs[job_id], node_count=1, exit_status=job.exit_status)


def _config(name, root, site):
    places = {key: str(root / key) for key in ("sysfs", "proc", "kmsg", "state", *_PROGRAMS)}
    return schema.Config(
        node=name,
        paths=schema.Paths(runtime=str(root / "run"), **places),
        policy=schema.Policy(mode="observe" if site.observe else "enforce", tell_owner=False),
        dcgm=schema.Dcgm(after_boot=site.after_boot, max_at_once=1),
        recovery=schema.Recovery(
            reset=site.reset,
            reboot=site.reboot,
            stop_for_reset=("nvidia-dcgm",),
            max_reboots_at_once=1,
        ),
        breaker=schema.Breaker(min_nodes=site.min_nodes, max_percent=50),
        transient=schema.Transient(prolog_wait=4),
        notify=schema.Notify(command=("notify",)),
    )
