"""Run whatever may wait for a disk, Slurm or a webhook where it cannot stall the guard."""

import signal
from collections.abc import Callable

from slurm_gpuhealth.checks.external import THERMAL_HOLD
from slurm_gpuhealth.model.clock import MINUTE
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.util import log
from slurm_gpuhealth.util.child import Child, ChildExited, ChildTimeout

BackgroundTask = Callable[[], None]

_ALWAYS_NOTIFY = (THERMAL_HOLD.name, f"{THERMAL_HOLD.name}-end")
_QUIET_SECONDS = 30 * MINUTE  # a node that cycles through the stages notifies once in this time


class BackgroundTasks:
    """Runs each task in a child, which has no deadline and outlives the guard."""

    def __init__(self) -> None:
        self._children: list[Child] = []

    def start(self, task: BackgroundTask) -> None:
        try:
            self._children.append(Child(lambda send: _run(task), detach=True))
        except OSError as error:
            log.error(f"guard: a record or a drain may be lost: {error}")

    def reap(self) -> None:
        for child in list(self._children):
            try:
                child.receive(0)
            except ChildTimeout:
                pass
            except ChildExited:
                child.close()
                self._children.remove(child)


class EventBatch:
    """Collects one cycle's events and tasks, and runs them as one background task."""

    def __init__(
        self, context: Context, echo: Callable[[str], None], run: Callable[[BackgroundTask], None]
    ) -> None:
        self._context, self._echo, self._run = context, echo, run
        self._events: list[Event] = []
        self._tasks: list[BackgroundTask] = []
        self._notified_at: dict[str, float] = {}

    def add(self, *events: Event) -> None:
        self._events += events

    def defer(self, task: BackgroundTask) -> None:
        self._tasks.append(task)

    def flush(self, now: float) -> None:
        events, tasks = self._events, self._tasks
        if not events and not tasks:
            return
        self._events, self._tasks = [], []
        to_notify = [event for event in events if self._should_notify(event.name, now)]
        for event in events:
            self._echo(f"{event.name}: {event.message}")

        def deliver() -> None:
            context = self._context
            for event in events:
                log.info(f"guard: {event.name}: {event.message}")
                notify = event in to_notify and not context.config.observe_mode
                (context.record_and_notify if notify else context.record)(event)
            context.flush()
            for task in tasks:
                task()
            context.flush()

        self._run(deliver)

    def _should_notify(self, name: str, now: float) -> bool:
        last = self._notified_at.get(name)
        if last is not None and now - last < _QUIET_SECONDS and name not in _ALWAYS_NOTIFY:
            return False
        self._notified_at[name] = now
        return True


def _run(task: BackgroundTask) -> None:
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        task()
    except Exception as error:
        log.error(f"guard: {type(error).__name__}: {error}")
