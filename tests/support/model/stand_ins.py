"""Stand in for the disk, the GPUs and their programs, so that a hook costs no fork and no file."""

import functools
import json
import os
from contextlib import ExitStack, contextmanager
from unittest import mock

from slurm_gpuhealth.checks.best_state import improved
from slurm_gpuhealth.checks.run import run_checks
from slurm_gpuhealth.collectors.live import LiveProbe
from slurm_gpuhealth.model.codec import decode
from slurm_gpuhealth.model.job import NodeConf
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.recovery.requested_validation import run_validation
from slurm_gpuhealth.recovery.worker import work
from slurm_gpuhealth.state import documents
from slurm_gpuhealth.state.files import JOBS, KERNEL_CURSOR, WAKE, State
from slurm_gpuhealth.util.command import Outcome
from tests.support.dcgmi import result_document
from tests.support.model.faults import GPUS

_READ_SECONDS, _BUNDLE_SECONDS, _SERVICE_SECONDS = 0.3, 40, 3
_DCGM_SECONDS = {1: 10, 2: 120, 3: 900, 4: 2400}
_TASKS = {"worker": work, "validate": run_validation}


class MemoryLock:
    error = None

    def __init__(self, node, name, wait_seconds):
        self._node, self._name, self._wait_seconds, self._held = node, name, wait_seconds, False

    def __enter__(self):
        clock, locks = self._node.clock, self._node.locks
        deadline = clock.monotonic() + self._wait_seconds
        while self._name in locks and locks[self._name].alive:
            if clock.monotonic() >= deadline:
                return False
            clock.sleep(min(self._wait_seconds, 0.5))
        locks[self._name] = self._held = clock.process
        return True

    def __exit__(self, *exception):
        if self._node.locks.get(self._name) is self._held:
            del self._node.locks[self._name]


class MemoryState(State):
    """The state directory as a dict of values. The rest of it is the real State."""

    def __init__(self, node):
        self.directory, self._node, self.files = node.config.paths.state, node, {}
        self._spare = None

    def path(self, *names):
        return "/".join((os.devnull, *names))  # so that no real file can be read or written

    def folder(self, *names, mode=0):
        return self.path(*names)

    def _file(self, name):
        return self.path(name)

    def lock(self, name="state", wait_seconds=0):
        return MemoryLock(self._node, name, wait_seconds)

    def has(self, name):
        return self.path(name) in self.files or name.removesuffix(".lock") in self._node.locks

    def job_ids(self):
        folder = self.path(JOBS, "")
        return sorted(int(path[len(folder) :]) for path in self.files if path.startswith(folder))

    def cursor(self):
        return self.files.get(self.path(KERNEL_CURSOR))

    def save_cursor(self, cursor):
        self.write(self.path(KERNEL_CURSOR), list(cursor))

    def set_flag(self, name):
        self.write(self.path(name), True)
        return True

    def write(self, path, value):
        """Store a value, or with None remove it."""
        self._node.clock.step_process()
        if value is None:
            self.files.pop(path, None)
        else:
            self.files[path] = value
        for process in self._node.processes:
            process.notice_flags()


class MemoryHistory:
    def __init__(self):
        self.recorded = []

    def events(self, kinds=(), since=0, **_):
        return [e for e in self.recorded if e.time >= since and (not kinds or e.kind in kinds)]


class ModelContext(Context):
    def __init__(self, node):
        super().__init__(node.config, node.watched_slurm, node.clock)
        self._node, self.state = node, node.state

    @property
    def history(self):
        return self._node.history

    def slurm_conf(self, fresh=False):
        return NodeConf(gpus=GPUS, cpus=64)

    def record(self, *events, **samples):
        for event in events:
            self.clock.step_process()
            self.history.recorded.append(event)
            self._node.counts[f"event {event.name if event.kind == 'action' else event.kind}"] += 1
            self._node.observer.said(self._node, event.message)

    def start(self, task):
        if task in _TASKS:
            self._node.start_worker(task, _TASKS[task])


@contextmanager
def standing_in(clock_of, through_json):
    """Patch the product's edges. clock_of() gives the clock, whose process tells the node."""

    def node():
        return clock_of().process.node

    def save(path, value, *_, **__):
        if through_json:
            value = decode(type(value), json.loads(documents.to_bytes(value)))
        node().state.write(path, value)

    def read_gpus(probe):
        if clock_of().process.name in _TASKS:  # others may act meanwhile
            clock_of().sleep(_READ_SECONDS)
        return node().snapshot()

    def run(argv, seconds):
        if "--gpu-reset" in argv:
            gpus = [int(gpu) for gpu in argv[-1].split(",")] if "-i" in argv else range(GPUS)
            return Outcome(0 if node().reset(gpus) else 255, "", "")
        _, verb, *_, unit = argv
        if verb == "is-active":
            return Outcome(3 if unit in node().stopped_services else 0, "", "")
        clock_of().sleep(_SERVICE_SECONDS)
        (node().stopped_services.add if verb == "stop" else node().stopped_services.discard)(unit)
        return Outcome(0, "", "")

    def run_dcgmi(program, level, gpus, seconds, should_abort, *_):
        here, worker = node(), clock_of().process
        with here.occupied("diagnostic"):
            if worker.wait(_DCGM_SECONDS[level], should_abort):
                worker.sleep(here.site.dcgm_stop_seconds)
                return Outcome(None, "", "", "stopped")
        return Outcome(0, _dcgmi_output(level, here.failing_gpu()), "")

    def keep_bundle(context, health):
        context.clock.sleep(_BUNDLE_SECONDS)
        return "bundle.tar.gz"

    def queue_notification(state, config, event):
        clock_of().step_process()
        node().observer.told(node(), event)

    def log(level, message):
        if clock_of().process.alive:
            node().observer.said(node(), message)

    def woken(context, seconds):
        return clock_of().process.wait(seconds, lambda: context.state.has(WAKE))

    replacements = {
        "state.documents.load": lambda path, kind: node().state.files.get(path),
        "state.documents.save": save,
        "state.documents.remove": lambda path: node().state.write(path, None),
        "state.queue.queue_notification": queue_notification,
        "util.log._write": log,
        "recovery.actions.run": run,
        "recovery.worker.keep_bundle": keep_bundle,
        "recovery.worker._woken": woken,
        "diag.dcgm.run_dcgmi": run_dcgmi,
        "diag.dcgm.find_program": lambda path: path if node().site.dcgm else None,
        "recovery.validate.can_test": lambda snapshot: False,
        "node.collect.run_checks": _checked_once,
        "node.evaluate.improved": _improved_once,
        "node.drain._returns_after_boot": lambda context: context.slurm.return_to_service == 2,
        # No counter grows, nothing gets hot, and nothing is published.
        "node.evaluate._sample_counters": lambda *_: False,
        "node.evaluate._check_rates": lambda *_: ((), ()),
        "thermal.periodic.on_periodic": lambda *_: None,
        "hooks.periodic.publish": lambda *_: None,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(f"slurm_gpuhealth.{name}", replacement))
        stack.enter_context(
            mock.patch.multiple(LiveProbe, __init__=lambda *_, **__: None, result=read_gpus)
        )
        yield


_reports, _best_states = {}, {}


def _checked_once(node, overrides):
    """Run the real checks, which are pure, once for each state of the GPUs."""
    snapshot = node.snapshot  # faults.gpus_with keeps each tuple of GPUs, so its id names it
    best = node.best and (node.best.gpus, node.best.ports)
    parts = (id(snapshot.gpus), id(snapshot.rdma_ports), snapshot.driver)
    key = (parts, snapshot.host.just_booted, best, repr(overrides))
    if key not in _reports:
        _reports[key] = run_checks(node, overrides)
    return _reports[key]


def _improved_once(best, snapshot, name):
    key = (best, id(snapshot.gpus), id(snapshot.rdma_ports), name)
    if key not in _best_states:
        _best_states[key] = improved(best, snapshot, name)
    return _best_states[key]


@functools.cache
def _dcgmi_output(level, gpu):
    outcome = "pass" if gpu is None else "fail"
    return json.dumps(result_document(outcome, gpu or 0, level=level, gpus=range(GPUS)))
