"""Queue notifications for each sink, one file each. Their order does not depend on the clock."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.config.schema import Config, Notify
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.finding import PREFIX
from slurm_gpuhealth.model.text import printable, shorten
from slurm_gpuhealth.state import documents
from slurm_gpuhealth.state.files import NOTIFICATIONS, LockName, State
from slurm_gpuhealth.util import log
from slurm_gpuhealth.util.files import list_directory

_DIGITS = 8


MAX_NOTIFICATIONS = 1000


class Notification(NamedTuple):
    """Field names are the keys of the command hook's JSON, so they are never renamed."""

    id: str  # the same at every try, for a receiver that must not act twice
    time: float
    node: str
    event: str  # "drain", "resume", "quarantine", ...
    text: str  # one line: the node, what happened, what to do
    gpu: Optional[int] = None
    gpu_uuid: Optional[str] = None
    job: Optional[int] = None


class RetryState(NamedTuple):
    """A sink's failures since it last accepted a notification."""

    failures: int = 0
    time: Optional[float] = None
    pause_seconds: float = 0


class NotificationQueue:
    def __init__(self, state: State, sink: str) -> None:
        self.sink = sink
        self.lock_name: LockName = "notify-webhook" if sink == "webhook" else "notify-command"
        self._state = state
        self._folder = state.path(NOTIFICATIONS, sink)
        self._retry_file = os.path.join(self._folder, "setback.json")

    def __len__(self) -> int:
        return len(numbered_names(self._folder))

    def add(self, notification: Notification) -> None:
        """Queue a notification. Raises OSError."""
        self._state.folder(NOTIFICATIONS, self.sink)
        names = numbered_names(self._folder)
        path = os.path.join(self._folder, next_name(names, f"{notification.id}.json"))
        documents.save(path, notification, durable=True, mode=0o600)
        for name in names[: 1 - MAX_NOTIFICATIONS]:
            log.error(
                f"{MAX_NOTIFICATIONS} notifications wait for the {self.sink}; the oldest is dropped"
            )
            documents.remove(os.path.join(self._folder, name))

    def waiting(self) -> Iterator[tuple[str, Notification]]:
        """Yield each notification with its path, oldest first."""
        for name in numbered_names(self._folder):
            path = os.path.join(self._folder, name)
            notification = documents.load(path, Notification)
            if notification:
                yield path, notification

    def done(self, path: str) -> None:
        """Remove a delivered notification. Raises OSError, so that it is not sent in a loop."""
        try:
            os.unlink(path)
        except FileNotFoundError:
            pass
        documents.remove(self._retry_file)

    def retry_state(self) -> RetryState:
        return documents.load(self._retry_file, RetryState) or RetryState()

    def save_retry_state(self, retry: RetryState) -> None:
        documents.save(self._retry_file, retry, mode=0o600)


_MAX_TEXT = 600

# What happened and what to do, where the event's message leaves them unsaid.
_EVENT_TEXTS = {
    "drain": ("drained", ""),
    "stuck": ("drained", ""),
    "needs-person": ("needs a person", "`gpuhealth node {node}` shows where it stands."),
    "quarantine": ("quarantined", "After the repair, run `gpuhealth resume --validate {node}`."),
    "rma": (
        "needs a GPU replaced",
        "`gpuhealth bundle -w {node}` makes the archive for the vendor.",
    ),
    "hidden-fault": ("has a fault", "It drains for this when it is resumed."),
    "breaker-cap": ("", "Look for a common cause with `gpuhealth status`."),
    "bad-config": ("has a bad config", "Correct it; `gpuhealth config` checks it."),
    "jobs-failing": ("may be broken", "See `gpuhealth history -w {node}`."),
    "job-hang": ("", "The node stays as it is; `gpuhealth job` tells more."),
    "resume": ("", "Nothing to do."),
    "validation-failed": ("failed its validation", "It stays drained."),
    "power-cap": ("", "Check its cooling."),
}


def queue_notification(state: State, config: Config, event: Event) -> None:
    node = config.node
    text = notification_text(node, event)
    notification = Notification(
        os.urandom(8).hex(),
        event.time,
        node,
        event.name,
        text,
        event.gpu,
        event.gpu_uuid,
        event.job,
    )
    for queue in notification_queues(state, config.notify):
        try:
            queue.add(notification)
        except OSError as error:
            log.error(f"cannot queue for the {queue.sink} ({error.strerror}): {text}")


def numbered_names(folder: str) -> list[str]:
    """Return a folder's numbered files, oldest first, without temporary or damaged ones."""
    return [
        name
        for name in list_directory(folder)
        if name[:_DIGITS].isdecimal() and ".damaged-" not in name
    ]


def next_name(names: Sequence[str], rest: str) -> str:
    """Return a file name that sorts after these, whatever the clock does."""
    number = int(names[-1][:_DIGITS]) + 1 if names else 1
    return f"{number:0{_DIGITS}}-{rest}"


def notification_queues(state: State, notify: Notify) -> list[NotificationQueue]:
    return [NotificationQueue(state, name) for name in notify.sinks]


def notification_text(node: str, event: Event) -> str:
    """Return one line that names the node, what happened and what to do."""
    happened, advice = _EVENT_TEXTS.get(event.name, ("", ""))
    advice = advice.format(node=node)
    if unrepaired := event.detail.get("unrepaired"):
        advice = f"No repair was seen, so jobs may fail there. Unless you made one, {unrepaired}."
    message = event.message.removeprefix(PREFIX)
    named = event.gpu is None or f"GPU{event.gpu}" in message
    subject = " ".join(filter(None, (event.detail.get("nodes", node), happened)))
    line = shorten(printable(f"{subject}: {message}"), _MAX_TEXT)
    line += "" if named else f" (GPU{event.gpu})"
    if jobs := event.detail.get("jobs"):
        line += f". It affects {'job' if len(jobs) == 1 else 'jobs'} {', '.join(map(str, jobs))}"
    return f"{line}. {advice}" if advice else line
