"""Run a gpuhealth command on many nodes, through ClusterShell."""

import os
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Optional

from ClusterShell.Event import EventHandler
from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet
from ClusterShell.Task import task_self

from slurm_gpuhealth.config.load import FILE_VARIABLE
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.text import shorten
from slurm_gpuhealth.slurm.hostlist import is_name

_CONNECT_SECONDS = 10
_START_SECONDS = 20
_MARK = b"gpuhealth-begins"  # what comes before it is a login script's output


class Outcome(NamedTuple):
    status: Optional[int]  # None: the command never began, or did not end in time
    output: bytes = b""
    error: str = ""  # its last line on standard error, or what went wrong


def run_on(
    config: Config,
    nodes: Iterable[str],
    words: Sequence[str],
    seconds: float,
    on_error_line: Callable[[str, str], None] = lambda node, line: None,
    as_base64: bool = False,
) -> dict[str, Outcome]:
    """Return what `gpuhealth WORDS` did on each node."""
    if config.fleet.simulated:
        raise GpuHealthError("this fleet is simulated, so there is no node to ask")
    names = [name for name in nodes if is_name(name)]
    if not names:
        return {}
    collector = _Collector(on_error_line)
    task = task_self()
    for kept in ("stdout_msgtree", "stderr_msgtree"):
        task.set_default(kept, False)
    task.set_info("connect_timeout", _CONNECT_SECONDS)
    task.shell(
        _command(config, words, as_base64),
        nodes=NodeSet.fromlist(names, resolver=RESOLVER_NOGROUP),
        handler=collector,
        stderr=True,
        stdin=False,
        timeout=_CONNECT_SECONDS + _START_SECONDS + seconds,
    )
    task.resume()
    return {name: collector.outcome_of(name) for name in names}


def _command(config: Config, words: Sequence[str], as_base64: bool) -> str:
    """Build the remote command for any login shell. A node without our paths uses its own."""
    steps = [f'PATH="$PATH":{shlex.quote(os.path.dirname(os.path.abspath(sys.argv[0])))}']
    if config.file:
        file = shlex.quote(config.file)
        steps.append(f'[ -z "${FILE_VARIABLE}" -a -r {file} ] && export {FILE_VARIABLE}={file}')
    run = shlex.join(["gpuhealth", *words])
    steps += [f"echo {_MARK.decode()}", f"{run} | base64" if as_base64 else f"exec {run}"]
    return f"sh -c {shlex.quote('; '.join(steps))}"


class _Collector(EventHandler):  # type: ignore[misc]
    def __init__(self, on_error_line: Callable[[str, str], None]) -> None:
        self._on_error_line = on_error_line
        self._lines: dict[str, list[bytes]] = {}
        self._errors: dict[str, str] = {}
        self._statuses: dict[str, int] = {}

    def ev_read(self, worker: Any, node: str, sname: str, msg: bytes) -> None:
        if sname == "stderr":
            if line := shorten(msg[:800].decode(errors="replace").strip(), 400):
                self._errors[node] = line
                self._on_error_line(node, line)
        elif node in self._lines:
            self._lines[node].append(msg + b"\n")
        elif msg.endswith(_MARK):
            self._lines[node] = []

    def ev_hup(self, worker: Any, node: str, rc: int) -> None:
        self._statuses[node] = rc

    def outcome_of(self, node: str) -> Outcome:
        if node not in self._statuses:
            return Outcome(None, error="no answer in time")
        status = self._statuses[node]
        error = self._errors.get(node, f"exit status {status}")
        if node not in self._lines or status > 3:  # those are ssh's or the shell's
            return Outcome(None, error=error)
        return Outcome(status, b"".join(self._lines[node]), error)
