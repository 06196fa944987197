"""Take the new requests in the fleet directory, and act on each once."""

import functools
import os
from collections.abc import Callable, Collection
from typing import Optional, Union

from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.report import Skipped
from slurm_gpuhealth.model.request import Answer, Request
from slurm_gpuhealth.model.slurm import SlurmError
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.state import fleet_files, requests
from slurm_gpuhealth.state.requests import REQUESTS, Owned
from slurm_gpuhealth.util import log

_Listing = tuple[Optional[list[str]], list[tuple[str, Union[Owned, Skipped]]]]


def take_requests(context: Context) -> None:
    """Raise GpuHealthError if the directory or Slurm fails; the next check then goes on."""
    config, state = context.config, context.state
    directory = config.paths.fleet or ""
    known = {answer.request for answer in state.requests().answers}

    def read() -> _Listing:
        try:
            present = requests.ids(directory, REQUESTS)
        except (FileNotFoundError, NotADirectoryError):  # none yet, or it is not mounted
            return None, []
        return present, list(requests.read_all(directory, REQUESTS, known))

    present, new = fleet_files.in_time(
        lambda: fleet_files.alone(state, "requests", read),
        config.limits.file_seconds,
        f"cannot read the requests in {directory}",
    )
    operators = functools.cache(lambda: context.slurm.operators())
    for name, file in new:
        found = trusted(file, directory, operators, os.geteuid())
        if isinstance(found, Request):
            store_answer(context, _act(context, found))
            continue
        log.error(f"skipped {found.source}: {found.why}")
        store_answer(
            context, Answer(name, "refused", found.why) if isinstance(file, Owned) else Answer(name)
        )
    if present is not None and not known.issubset(present):
        with context.state_lock():
            taken = state.requests()
            kept = {*present, taken.validation and taken.validation.id}
            answers = tuple(answer for answer in taken.answers if answer.request in kept)
            state.save_requests(taken._replace(answers=answers))


def trusted(
    found: Union[Owned, Skipped],
    directory: str,
    operators: Callable[[], Collection[int]],
    own_uid: int = 0,
) -> Union[Request, Skipped]:
    """Return the request, unless neither root nor a Slurm operator wrote it. Raises SlurmError."""
    if isinstance(found, Skipped):
        return found
    if found.uid in (0, own_uid) or found.uid in operators():
        return found.request
    why = f"its owner, uid {found.uid}, is neither root nor a Slurm operator"
    return Skipped(requests.path_of(directory, found.request), why)


def store_answer(context: Context, answer: Answer) -> None:
    """Store it for the report. A validation ends with an answer that is final."""
    with context.state_lock():
        taken = context.state.requests()
        if answer in taken.answers:
            return
        others = (each for each in taken.answers if each.request != answer.request)
        ended = taken.validation and taken.validation.id == answer.request and answer.is_final
        validation = None if ended else taken.validation
        context.state.save_requests(
            taken._replace(answers=(*others, answer), validation=validation)
        )
    context.dirty |= bool(answer.result)


def begin_validation(context: Context, request: Request) -> Answer:
    """Store the request in place of any earlier one. The periodic check starts the work."""
    if earlier := context.state.requests().validation:
        store_answer(context, Answer(earlier.id, "refused", "a later request has replaced it"))
    node = context.config.node
    own = request._replace(
        nodes=node,
        reasons={node: request.reasons.get(node, "")},
        reason_times={node: request.reason_times.get(node, 0)},
    )
    with context.state_lock():
        if not context.state.save_requests(context.state.requests()._replace(validation=own)):
            raise GpuHealthError(f"{context.state.directory} cannot be written; run this as root")
    return Answer(request.id, "waiting", "the validation is about to begin")


def _act(context: Context, request: Request) -> Answer:
    from slurm_gpuhealth.recovery import manual, silences  # few checks find a new request
    from slurm_gpuhealth.slurm.hostlist import expand

    try:
        if context.config.node not in expand(request.nodes):
            return Answer(request.id)
        if not request.is_in_force(context.clock.time()):
            return Answer(request.id, "refused", "it has expired")
        if request.kind == "validate":
            return begin_validation(context, request)
        if request.kind == "silence":
            silences.add(context, request.silence)
        elif request.kind == "unsilence":
            silences.lift(context, request.check, request.gpu, request.id, request.nodes)
        elif request.kind == "recover":
            manual.run_on_request(context, request)
            return Answer(request.id, "done", "its recovery goes on")
    except SlurmError:
        raise
    except GpuHealthError as error:
        return Answer(request.id, "refused", str(error))
    return Answer(request.id, "done")
