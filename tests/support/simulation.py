"""Stand-in nodes whose hooks and worker run in the test's process, on the in-memory Slurm.

def test_something(simulation):       # the fixture is in tests/conftest.py
    node = simulation.node("n1")
    node.nvml("2.remap_pending=1")
    node.periodic()
    node.work()
    assert node.in_slurm.drained
"""

import _ctypes
import ctypes
import os
import re
from contextlib import contextmanager, suppress
from importlib import import_module
from unittest import mock

from slurm_gpuhealth.export.metrics import metrics_text
from slurm_gpuhealth.hooks.epilog import epilog
from slurm_gpuhealth.hooks.periodic import periodic
from slurm_gpuhealth.hooks.prolog import prolog
from slurm_gpuhealth.hooks.requeue import retry_requeues
from slurm_gpuhealth.model.job import HookJob
from slurm_gpuhealth.node.context import Context, load_settings
from slurm_gpuhealth.recovery.worker import work
from slurm_gpuhealth.state.files import State
from slurm_gpuhealth.state.queue import NotificationQueue
from tests.support.clock import FakeClock
from tests.support.dcgmi import FakeDcgmi
from tests.support.fake_slurm import FakeSlurm
from tests.support.machine import Machine, standin_library


class Killed(BaseException):
    """Raised from a callback of the clock or of Slurm, it ends the hook or worker at that step.

    Unlike a real kill, it lets finally blocks run.
    """


class Simulation:
    def __init__(self, root, partitions=None):
        self._root, self._nodes = root, {}
        self.clock = FakeClock()
        self.slurm = FakeSlurm(self.clock, partitions or {"gpu": [f"n{i}" for i in range(1, 33)]})

    def __enter__(self):
        # LD_LIBRARY_PATH is read only when a process starts. The probe's child inherits this.
        self._library = ctypes.CDLL(str(standin_library() / "libnvidia-ml.so.1"))
        import_module("slurm_gpuhealth.collectors.nvml_child")  # once, and not in each child
        return self

    def __exit__(self, *exception):
        _ctypes.dlclose(self._library._handle)

    def node(self, name="n1"):
        if name not in self._nodes:
            self._nodes[name] = SimulatedNode(self._root / name, name, self.slurm)
        return self._nodes[name]


class SimulatedNode(Machine):
    """Nothing is detached: `detached` lists the tasks that hooks asked for."""

    def __init__(self, root, name, slurm):
        super().__init__(root, name, slurm.gpus)
        self.slurm, self.clock = slurm, slurm.clock
        self.dcgmi = FakeDcgmi(self.root, self.gpus)
        self.detached = []
        self.configure(notify={"command": ["/bin/false"]})  # so that they stay in the queue

    @property
    def notifications(self):
        queue = NotificationQueue(State(str(self.state)), "command")
        return [notification for _, notification in queue.waiting()]

    @property
    def recovery_state(self):
        """As the metrics give it."""
        with self.context() as context:
            text = metrics_text(context, context.state.last_health()).decode()
        return re.search(r'recovery_state{state="(.*)"} 1', text)[1]

    def events(self, kind):
        with self.context() as context:
            return context.history.events([kind])

    @property
    def in_slurm(self):
        return self.slurm.show_node(self.name)

    def prolog(self, job_id, gpus=None):
        """Return whether the job may start."""
        stopped = []
        with self.context() as context:
            prolog(context, self._hook_job(job_id, gpus), lambda: stopped.append(True))
        if stopped:
            self.slurm.fail_prolog(job_id, self.name)
        return not stopped

    def epilog(self, job_id, gpus=None, **fields):
        """Run the epilog of a completing job, then free the node. fields are those of HookJob."""
        with self.context() as context:
            epilog(context, self._hook_job(job_id, gpus)._replace(**fields))
        self.slurm.end_epilog(job_id, self.name)

    def periodic(self):
        with (
            self.context() as context,
            mock.patch("slurm_gpuhealth.export.notify.deliver_notifications"),
        ):
            periodic(context)

    def retry_requeues(self):
        with self.context() as context:
            retry_requeues(context)

    def work(self, seconds=600):
        """Run the recovery worker until it ends, or kill it once it has waited that long."""
        running = True

        def kill():
            if running:
                raise Killed

        self.clock.after(seconds, kill)
        try:
            with self.context() as context:
                work(context)
        finally:
            running = False

    def _hook_job(self, job_id, gpus):
        job = self.slurm.show_job(job_id)
        return HookJob(
            id=job.id,
            uid=job.uid,
            gpus=tuple(range(self.gpus) if gpus is None else gpus),
            node_count=len(job.nodes),
            restarts=job.restarts,
            exit_status=job.exit_status,
            exit_signal=job.exit_signal,
        )

    @contextmanager
    def context(self):
        """Return a fresh Context, as each hook is a new process."""
        with mock.patch.dict(os.environ, self.env), suppress(Killed):
            context = Context(load_settings(), slurm=self.slurm, clock=self.clock)
            context.start = lambda task, **variables: self.detached.append(task)
            try:
                yield context
            finally:
                context.flush()
