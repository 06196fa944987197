"""Load the settings for hooks and the guard, which go on when the config file is not valid."""

import os
from collections.abc import Iterator
from typing import NamedTuple, Optional

from slurm_gpuhealth import __version__
from slurm_gpuhealth.config.load import config_file, config_from_text, require_trusted
from slurm_gpuhealth.config.schema import Config, Paths
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.node.context import Context, known_names
from slurm_gpuhealth.slurm.node_conf import node_name
from slurm_gpuhealth.state import documents
from slurm_gpuhealth.state.files import CONFIG_ERROR, LAST_GOOD_CONFIG, State
from slurm_gpuhealth.util import log
from slurm_gpuhealth.util.textfile import read_text

_MAX_GUESSES = 8


class StoredConfig(NamedTuple):
    release: str
    text: str
    config: Config


class ReportedError(NamedTuple):
    message: str


def open_context(given: Optional[str] = None) -> Context:
    """Return a context with working settings. Store a good config, and report a bad one once."""
    config, unstored = _load(given, None)
    context = Context(config)
    if unstored is not None:
        _store(context.state, StoredConfig(__version__, unstored, config))
    if config.problem:
        _report(context, config.problem)
    elif context.state.has(CONFIG_ERROR):
        context.state.clear_flag(CONFIG_ERROR)
    return context


def working_settings(given: Optional[str] = None, node: Optional[str] = None) -> Config:
    """Return the settings that the hooks use, and write nothing."""
    return _load(given, node)[0]


def _load(given: Optional[str], node: Optional[str]) -> tuple[Config, Optional[str]]:
    """Return the settings, and the file's text if it is good and was not found stored."""
    file, node = config_file(given), node or node_name(os.environ)
    if file is None:
        return Config(node=node), None
    text = unstored = None
    try:
        text = read_text(file)
        require_trusted(file)
        # Parsing needs tomllib and often every check's name, which cost a prolog more than this.
        copies = (_stored(directory, file, node) for directory in _state_guesses(text))
        copy = next((c for c in copies if c and (c.release, c.text) == (__version__, text)), None)
        config = copy.config if copy else config_from_text(text, file, node, known_names)
        unstored = None if copy or not os.path.isfile(file) else text
    except GpuHealthError as error:
        config = _in_spite_of(error, text, file, node)
    log.send_to(config.paths.syslog)
    return config, unstored


def _state_guesses(text: str) -> Iterator[str]:
    """Yield where paths.state may be, without parsing. A wrong guess only costs the parse."""
    lines = (line.replace("'", '"').split('"') for line in text.split("\n") if "state" in line)
    named = [
        parts[1]
        for parts in lines
        if len(parts) > 2 and parts[0].strip(" \t=") in ("state", "paths.state")
    ]
    yield from (directory for directory in named[:_MAX_GUESSES] if os.path.isabs(directory))
    yield Paths().state


def _stored(directory: str, file: str, node: str) -> Optional[StoredConfig]:
    copy = documents.load(State(directory).path(LAST_GOOD_CONFIG), StoredConfig)
    fits = copy and (copy.config.file, copy.config.node) == (os.path.abspath(file), node)
    return copy if fits else None


def _store(state: State, copy: StoredConfig) -> None:
    path = os.path.join(state.folder(), LAST_GOOD_CONFIG)
    try:
        if documents.load(path, StoredConfig) != copy:
            documents.save(path, copy, durable=True, mode=0o600)  # the webhook is a secret
    except OSError:
        pass  # the hook's other writes say why


def _in_spite_of(error: GpuHealthError, text: Optional[str], file: str, node: str) -> Config:
    """Return the last good config, or else what can be read. In doubt, observe."""
    from slurm_gpuhealth.config.salvage import salvage

    config, observe = salvage(text or "", node, known_names)
    directories = (config.paths.state, Paths().state)
    copy = next(filter(None, (_stored(each, file, node) for each in directories)), None)
    try:
        require_trusted(file)
    except GpuHealthError:  # any user's text may only help to find a copy that is root's own
        config, text = Config(), None
    config = copy.config if copy else config
    if observe or (text is None and not copy):
        config = config.only_observing()
    using = "the last good config" if copy else "what can be read"
    # Every user can read a node's report, and a refused value may be a secret.
    cause = str(error).partition(", found ")[0]
    problem = f"using {using}{', in observe mode' if config.observing else ''}: {cause}"
    return config._replace(node=node, file=os.path.abspath(file), problem=problem)


def _report(context: Context, problem: str) -> None:
    """Notify of each new error, also in observe mode, which the error itself may have begun."""
    from slurm_gpuhealth.state.queue import queue_notification

    log.error(f"bad config, {problem}")
    path, reported = context.state.path(CONFIG_ERROR), ReportedError(problem)
    with context.state.lock("config") as locked:
        if not locked or documents.load(path, ReportedError) == reported:
            return
        try:
            documents.save(path, reported)
        except OSError:
            return
        event = context.event("action", "bad-config", problem)
        context.record(event)
        queue_notification(context.state, context.config, event)
