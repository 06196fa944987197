"""Send one notification to the webhook or the command. No error holds the webhook's URL."""

import base64
import json
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from typing import Any, NamedTuple, Optional

from slurm_gpuhealth import __version__
from slurm_gpuhealth.config.load import require_trusted
from slurm_gpuhealth.config.schema import Notify
from slurm_gpuhealth.config.shown import HIDDEN
from slurm_gpuhealth.model.clock import MINUTE, utc_text, within
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.text import shorten
from slurm_gpuhealth.state.queue import Notification
from slurm_gpuhealth.util.child import ChildError, call
from slurm_gpuhealth.util.command import run
from slurm_gpuhealth.util.textfile import clean_text, read_text

VERSION = 1
_LATE_SECONDS = 5 * MINUTE
_SHORTEST_SECRET = 6
# Bare, or as the line that was moved here from the config.
_ADDRESS = re.compile(r"""(?:webhook *= *)?(["']?)(?P<address>https?://[^\s"']+)\1""")
_JOINER = "\u2060"  # invisible; chat servers find no mention or address across it
_FOR_CHAT = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": f"@{_JOINER}"})


class Failure(NamedTuple):
    error: str
    retry_after: float = 0  # seconds, where the receiver has asked for a pause


def send(
    sink: str, notify: Notify, notification: Notification, seconds: float
) -> Optional[Failure]:
    """Send the notification once, and return the failure, if any."""
    if sink == "command":
        return _run_command(notify, notification, seconds)
    body = json.dumps(chat_message(notification, time.time())).encode()
    try:
        # In a child: a socket's timeout bounds neither a DNS lookup nor a slow response.
        return call(lambda: _post(webhook_address(notify), body), seconds)
    except (ChildError, GpuHealthError) as error:
        return Failure(str(error))


def webhook_address(notify: Notify) -> str:
    """Return the address, from its file if it has one. No error quotes the file."""
    if not notify.webhook_file:
        return notify.webhook or ""
    lines = map(str.strip, clean_text(read_text(notify.webhook_file)).split("\n"))
    require_trusted(notify.webhook_file)
    found = _ADDRESS.fullmatch("\n".join(line for line in lines if line[:1] not in ("", "#")))
    if not found:
        raise GpuHealthError(f"{notify.webhook_file}: expected one http:// or https:// address")
    return found["address"]


def chat_message(notification: Notification, now: float) -> dict[str, Any]:
    """Return the webhook's JSON body, with mentions and links disabled."""
    late = (
        ""
        if within(notification.time, now, _LATE_SECONDS)
        else f" (at {utc_text(notification.time)})"
    )
    text = notification.text.translate(_FOR_CHAT)
    for mark in ("://", "](", "www."):
        text = text.replace(mark, mark[:-1] + _JOINER + mark[-1])
    return {"text": text + late, "mrkdwn": False, "parse": "none"}


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects: urllib would follow with a GET, which drops the message."""

    def redirect_request(self, *arguments: Any, **more: Any) -> None:
        return None


def _post(url: str, body: bytes) -> Optional[Failure]:
    try:
        urllib.request.build_opener(_NoRedirects).open(_request(url, body)).close()
    except urllib.error.HTTPError as error:
        pause = error.headers.get("Retry-After", "").strip()[:9]
        return Failure(f"HTTP status {error.code}", int(pause) if pause.isdecimal() else 0)
    except Exception as error:
        # Use only text that cannot quote the URL: a certificate's error names the host.
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        plain = isinstance(cause, OSError) and type(cause).__module__ != "ssl" and cause.strerror
        return Failure(plain or type(cause if isinstance(cause, Exception) else error).__name__)
    return None


def _request(url: str, body: bytes) -> urllib.request.Request:
    headers = {"Content-Type": "application/json", "User-Agent": f"gpuhealth/{__version__}"}
    parts = urllib.parse.urlsplit(url.strip())
    login, _, host = parts.netloc.rpartition("@")
    if login:
        token = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        headers["Authorization"] = f"Basic {token}"
    return urllib.request.Request(parts._replace(netloc=host).geturl(), body, headers)


def _run_command(notify: Notify, notification: Notification, seconds: float) -> Optional[Failure]:
    variables = {
        "GPUHEALTH_NODE": notification.node,
        "GPUHEALTH_EVENT": notification.event,
        "GPUHEALTH_GPU": "" if notification.gpu is None else str(notification.gpu),
        "GPUHEALTH_TEXT": notification.text,
    }
    document = json.dumps({"version": VERSION, **notification._asdict()})
    outcome = run(notify.command, seconds, variables, document + "\n")
    if outcome.status == 0:
        return None
    error = outcome.error()
    for secret in (notify.webhook or "", *notify.command[1:]):
        if len(secret) >= _SHORTEST_SECRET:
            error = error.replace(secret, HIDDEN)
    return Failure(shorten(error, 200))
