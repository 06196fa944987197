"""What every task has at hand: the config, the state, Slurm, the clock and the history."""

import os
import time
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Optional

from slurm_gpuhealth.checks.overrides import Overrides, active_silences
from slurm_gpuhealth.config.load import FILE_VARIABLE, config_file, load_config
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.clock import Clock
from slurm_gpuhealth.model.event import (
    CounterDelta,
    Event,
    EventKind,
    UtilizationSample,
    with_gpu_identity,
)
from slurm_gpuhealth.model.job import NodeConf
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.slurm.node_conf import node_conf, node_name
from slurm_gpuhealth.state import spool
from slurm_gpuhealth.state.files import SLURM_CONF_CACHE, WAKE, State
from slurm_gpuhealth.util import log

if TYPE_CHECKING:
    from slurm_gpuhealth.slurm.client import Slurm
    from slurm_gpuhealth.state.history import History
    from slurm_gpuhealth.util.files import Lock

_SPOOL_LIMIT = 200  # batches, past which a detached process moves them into the history


def load_settings(given: Optional[str] = None, node: Optional[str] = None) -> Config:
    """Return this node's settings, and send the log where they say. A bad file is refused."""
    config = load_config(config_file(given), node or node_name(os.environ), known_names)
    log.send_to(config.paths.syslog)
    return config


def known_names(section: str) -> Collection[str]:
    from slurm_gpuhealth.checks.catalogue import check_names, rate_names

    return rate_names() if section == "rates" else check_names()


class Context:
    def __init__(
        self, config: Config, slurm: "Optional[Slurm]" = None, clock: Clock = time
    ) -> None:
        self.config = config
        self.clock = clock
        self.state = State(config.paths.state, config.paths.runtime)
        self.dirty = False  # something was recorded that flush() should publish
        # Under the agent, a hook can leave work here that the job does not wait for.
        self.after_answer: Optional[list[Callable[[], None]]] = None
        self._slurm = slurm
        self._slurm_conf: Optional[NodeConf] = None
        self._spool_is_long = False

    @property
    def slurm(self) -> "Slurm":
        if self._slurm is None:
            from slurm_gpuhealth.slurm.client import connect

            access = self.config.slurm
            self._slurm = connect(access.backend, self.config.limits.slurm_seconds, access.bin_dir)
        return self._slurm

    @property
    def history(self) -> "History":
        from slurm_gpuhealth.state.history import History

        return History(self.state, self.config.limits.history_days)

    def slurm_conf(self, fresh: bool = False) -> NodeConf:
        if self._slurm_conf is None or fresh:
            cache = self.state.path(SLURM_CONF_CACHE)
            self._slurm_conf = node_conf(self.config.node, os.environ, cache, fresh=fresh)
        return self._slurm_conf

    def overrides(self) -> Overrides:
        silences = active_silences(self.state.persistent().silences, self.clock.time())
        return Overrides(self.config.checks, silences)

    def state_lock(self) -> "Lock":
        """Return the state's lock. Its holder may be waiting for Slurm, so we wait as long."""
        return self.state.lock(wait_seconds=self.config.limits.slurm_seconds + 2)

    def past_events(self, kinds: Sequence[EventKind], since: float) -> list[Event]:
        """Return the history's events, or none if it is unusable: that must not stop a decision."""
        from slurm_gpuhealth.state.history import HistoryError

        try:
            return self.history.events(kinds, since)
        except HistoryError as error:
            log.error(f"history unavailable, continuing: {error}")
            return []

    def event(
        self,
        kind: EventKind,
        name: str,
        message: str,
        gpu: Optional[int] = None,
        snapshot: Optional[Snapshot] = None,
        **fields: Any,
    ) -> Event:
        """Make an event of this moment. The snapshot, or else the last one, identifies its GPU."""
        event = Event(self.clock.time(), kind, name, message, gpu=gpu, **fields)
        if gpu is not None and snapshot is None and (last := self.state.last_health()):
            snapshot = last.snapshot
        return with_gpu_identity(event, snapshot) if snapshot else event

    def record(
        self,
        *events: Event,
        growth: Sequence[CounterDelta] = (),
        loads: Sequence[UtilizationSample] = (),
        routine: bool = False,
    ) -> None:
        """Add to the history. What is not routine is forced to disk, and published by flush()."""
        if events or growth or loads:
            batch = spool.Batch(events, tuple(growth), tuple(loads))
            self._spool_is_long = spool.add(self.state, batch, not routine) % _SPOOL_LIMIT == 0
            self.dirty |= not routine

    def record_and_notify(self, event: Event, observed: bool = False) -> None:
        """Record a change that people should hear of, unless it is only observed."""
        self.record(event)
        if not observed and not self.config.observing and self.config.notify.sinks:
            from slurm_gpuhealth.state.queue import queue_notification

            queue_notification(self.state, self.config, event)

    def wake_worker(self) -> None:
        """Start the recovery worker, or flag the running one, which checks before it ends."""
        if self.config.observing:
            return
        self.state.set_flag(WAKE)
        with self.state.lock("worker") as free:
            pass
        if free:
            self.start("worker")

    def flush(self) -> None:
        """Start a detached process to publish what was recorded, which may be slow."""
        paths = self.config.paths
        has_sink = paths.fleet or paths.textfile or self.config.notify.sinks
        backlog, dirty = self._spool_is_long, self.take_dirty()
        if (dirty and has_sink) or backlog:
            self.start("publish")

    def take_dirty(self) -> bool:
        """Return whether there is anything to publish. The caller then publishes it."""
        dirty, self.dirty, self._spool_is_long = self.dirty, False, False
        return dirty

    def start(self, task: str, **variables: str) -> None:
        """Detach a task of the hook, with this config and environment."""
        from slurm_gpuhealth.slurm.programs import daemon_prefix
        from slurm_gpuhealth.util.command import SYSTEM_PATH, start_detached

        env = {**os.environ, "SLURMD_NODENAME": self.config.node, **variables}
        env.pop("CUDA_VISIBLE_DEVICES", None)  # the job's, not the node's
        prefix = daemon_prefix()  # which only a descendant of slurmd can find
        if prefix:
            env["PATH"] = f"{prefix}/bin:{env.get('PATH', SYSTEM_PATH)}"
        if self.config.file:
            env[FILE_VARIABLE] = self.config.file
        start_detached("slurm_gpuhealth.hook", [task], env)
