"""Read what can be read of a config file that is not valid, one setting at a time."""

import os
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple, Optional

from slurm_gpuhealth.config.nodes import matches
from slurm_gpuhealth.config.parse import checked_settings, merged
from slurm_gpuhealth.config.schema import Config, KnownNames
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.util.textfile import clean_text, parse_toml

_MAX_CHARS = 1 << 20
_MAX_VALUE_LINES = 100
_MAX_PATH = 4096
_MAX_SETTINGS = 500  # for one node; each costs a pass over the others
_MODE = ("policy", "mode")
_UNKNOWN = ("?",)  # the section under a header that cannot be read


class Salvage(NamedTuple):
    config: Config
    asks_to_observe: bool  # or may have meant to


class _Setting(NamedTuple):
    key: tuple[str, ...]
    value: Any
    readable: bool = True  # else the value is the rest of its line
    for_some_nodes: bool = False


def salvage(text: str, node: str, known: KnownNames) -> Salvage:
    """Return this node's valid settings, over the defaults."""
    settings = sorted(_for_node(_settings_in(text), node), key=lambda each: each.for_some_nodes)
    document: dict[str, Any] = {}
    config, refused = Config(), settings[:_MAX_SETTINGS]
    waiting: list[_Setting] = []
    while len(refused) != len(waiting):  # one may be valid only beside a later one
        waiting, refused = refused, []
        for setting in waiting:
            tried = merged(document, _nested(setting))
            try:
                if not setting.readable:
                    raise GpuHealthError("not TOML")
                config, document = checked_settings(tried, "", known), tried
            except GpuHealthError:
                refused.append(setting)
    refused += settings[_MAX_SETTINGS:]
    # Its drain record and the last good config are in the directory that was meant.
    state = next(filter(None, map(_state_meant, reversed(refused))), None)
    if state:
        config = config._replace(paths=config.paths._replace(state=state))
    return Salvage(config, _asks_to_observe(settings, refused))


def _settings_in(text: str) -> Iterator[_Setting]:
    whole = _parsed(text)
    if whole is not None:
        yield from _flattened((), whole)
        return
    lines = [line.strip() for line in clean_text(text[:_MAX_CHARS]).split("\n")]
    section: tuple[str, ...] = ()
    at = 0
    while at < len(lines):
        line, at = lines[at], at + 1
        if not line or line.startswith(("#", "```")):
            continue
        code = line.partition("#")[0].strip()
        if line.startswith("[") or (code.endswith("]") and not ("=" in code and "[" in code)):
            section = _header(line) or _header(f"[{code.strip('[] ')}]") or _UNKNOWN
            if "=" in code:  # two lines ran together
                yield _Setting(_UNKNOWN, code, readable=False)
            continue
        for end in _possible_ends(lines, at):
            table = _parsed("\n".join(lines[at - 1 : end]))
            if table is not None:
                yield from _flattened(section, table)
                at = end
                break
        else:
            key, value = (*re.split(r"\s*[=:]\s*|\s+", code, maxsplit=1), "")[:2]
            yield _Setting((*section, *key.split(".")), value, readable=False)
            if not value and "=" not in code:  # perhaps a header without its brackets
                section = _UNKNOWN


def _possible_ends(lines: Sequence[str], after: int) -> Iterator[int]:
    """Yield where a setting may end. A list can go on for lines, but not into the next setting."""
    yield after
    for at, line in enumerate(lines[after : after + _MAX_VALUE_LINES], after):
        if re.match(r"[\w.-]+\s*=", line):
            return
        if "]" in line or '"""' in line:
            yield at + 1


def _parsed(text: str) -> Optional[dict[str, Any]]:
    try:
        return parse_toml(text)
    except (ValueError, RecursionError):
        return None


def _header(line: str) -> tuple[str, ...]:
    table, key = _parsed(line), []
    while isinstance(table, dict) and table:
        name, table = next(iter(table.items()))
        key.append(name)
    return tuple(key)


def _flattened(key: tuple[str, ...], value: Any) -> Iterator[_Setting]:
    if isinstance(value, dict) and len(key) < 8:
        for name, inner in value.items():
            yield from _flattened((*key, name), inner)
    else:
        yield _Setting(key, value)


def _for_node(settings: Iterator[_Setting], node: str) -> Iterator[_Setting]:
    """Leave out other nodes' settings. One that may be for this node is kept, as unreadable."""
    for setting in settings:
        if setting.key[0] != "nodes" or len(setting.key) < 3:
            yield setting
            continue
        own = setting._replace(key=setting.key[2:], for_some_nodes=True)
        try:
            if matches(setting.key[1], node):
                yield own
        except ValueError:
            yield own._replace(key=(*_UNKNOWN, *own.key))


def _nested(setting: _Setting) -> dict[str, Any]:
    table: dict[str, Any] = {setting.key[-1]: setting.value}
    for name in reversed(setting.key[:-1]):
        table = {name: table}
    return table


def _state_meant(setting: _Setting) -> Optional[str]:
    """Return the directory in a misspelt paths.state. It must exist, if its own text is bad."""
    if not _is_like(setting.key[-1], "state"):
        return None
    path = re.search(r"[\w./+~-]*/[\w./+~-]+", str(setting.value)[:_MAX_PATH])
    if not path:
        return None
    if setting.readable and path[0] == setting.value and os.path.isabs(path[0]):
        return path[0] if _UNKNOWN[0] not in setting.key or os.path.isdir(path[0]) else None
    directory = os.path.join(os.sep, path[0])
    return directory if os.path.isdir(directory) else None


def _asks_to_observe(settings: Sequence[_Setting], refused: Sequence[_Setting]) -> bool:
    """Tell whether the node's mode is observe, or a setting that was refused may say so."""
    modes = [each for each in settings if each.key == _MODE and each not in refused]
    own = [each for each in modes if each.for_some_nodes]
    # A node's own section has the last word, even over a typo in [policy].
    doubts = [each for each in refused if each.for_some_nodes or each.key != _MODE or not own]
    return any(each.value == "observe" for each in own[-1:] or modes) or any(
        map(_may_mean_observe, doubts)
    )


def _may_mean_observe(setting: _Setting) -> bool:
    words = re.findall(r"[a-z]+", f"{setting.key[-1]} {setting.value}"[:1000].lower())
    if any(_is_like(word, "observe") for word in words):
        return True
    return _is_like(setting.key[-1], "mode") and not any(_is_like(w, "enforce") for w in words)


def _is_like(word: str, meant: str) -> bool:
    return bool(get_close_matches(word[:100].lower(), [meant], cutoff=0.75))
