"""Set, lift and expire this node's silences."""

from collections.abc import Callable
from typing import Optional

from slurm_gpuhealth.checks.catalogue import check_names
from slurm_gpuhealth.checks.overrides import active_silences
from slurm_gpuhealth.config.parse import unknown_name
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.clock import HOUR
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.state import Silence
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.drain_record import ReadOnlyState
from slurm_gpuhealth.recovery.announce import announce_once


class NoSuchSilence(GpuHealthError):
    def __init__(self, check: str) -> None:
        super().__init__(f"{check}: no such silence; `gpuhealth silence` lists them")


def require_known(check: str, config: Config) -> None:
    complaint = unknown_name(check, check_names(config))
    if complaint:
        raise GpuHealthError(f"{check}: {complaint}")


def add(context: Context, new: Silence) -> None:
    _remove(context, lambda old: old[:2] == new[:2], new)
    hours = (new.until - new.since) / HOUR
    message = f"{new.check} silenced by {new.by} for {round(hours, 4):g} h: {new.why}"
    _announce(context, "silence", message, new)
    if context.state.has_drain_record():
        context.wake_worker()


def lift(
    context: Context, check: str, gpu: Optional[int], request: str = "", nodes: str = ""
) -> None:
    lifted = _remove(context, lambda old: old[:2] == (check, gpu))
    if not lifted:
        raise NoSuchSilence(check)
    ended = lifted[0]._replace(request=request, nodes=nodes)
    _announce(context, "unsilence", f"{check} is no longer silenced", ended)


def expire(context: Context) -> None:
    now = context.clock.time()
    for ended in _remove(context, lambda old: not active_silences([old], now)):
        _announce(context, "unsilence", f"the silence of {ended.check} has expired", ended)


def _announce(context: Context, name: str, message: str, silence: Silence) -> None:
    detail = {"nodes": silence.nodes} if silence.nodes else {}
    event = context.event("action", name, message, silence.gpu, detail=detail)
    announce_once(context, event, silence.request)


def _remove(context: Context, goes: Callable[[Silence], bool], *new: Silence) -> list[Silence]:
    """Remove some silences and add others. Return those that were removed."""
    with context.state_lock() as locked:
        before = context.state.persistent().silences
        after = (*(old for old in before if not goes(old)), *new)
        if after != before and not (locked and context.state.update_persistent(silences=after)):
            raise ReadOnlyState(context)
    return [old for old in before if goes(old)]
