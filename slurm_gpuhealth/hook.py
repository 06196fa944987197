"""gpuhealth-hook: what Slurm runs. An error of our own is logged and never fails a job."""

import _signal  # type: ignore[import-not-found]  # the signal module costs a millisecond
import gc
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn, Optional, Protocol

from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.util import agent_client, log

if TYPE_CHECKING:
    from slurm_gpuhealth.collectors.nvml import NvmlProbe
    from slurm_gpuhealth.model.job import HookJob
    from slurm_gpuhealth.node.context import Context

USAGE = """\
Usage: gpuhealth-hook prolog|epilog|periodic [--config FILE] [--stop-status N]

  What Slurm runs; it reads Slurm's environment. `gpuhealth install` prints the lines
  for slurm.conf.

  prolog    Check the node. Exit 1, or N, if the job must not start; else 0.
  epilog    Check the node, classify the job, and exit 0.
  periodic  Check the node, sample its counters and continue any recovery; exit 0.
"""
_JOB_HOOKS = ("prolog", "epilog")
_DETACHED = {  # what the hooks leave running: each task's module and function
    "worker": ("recovery.worker", "work"),
    "validate": ("recovery.requested_validation", "run_validation"),
    "publish": ("export.publish", "publish"),
    "requeue": ("hooks.requeue", "retry_requeues"),
    "comment": ("hooks.job_comment", "comment_on_job"),
    "network-test": ("network.automatic", "run_after_timeout"),
    "idle-tests": ("hooks.idle_tests", "run_idle_tests"),
}
_TASKS = (*_JOB_HOOKS, "periodic", *_DETACHED)
_PLUGIN_TASKS = ("submit", "step-start", "step-end")  # which come with --spank
_OPTIONS = {"--config", "--stop-status", "--spank", "--rehearse"}
_START_SECONDS = 60  # until the config gives a limit; many hooks at once start slowly
_PERIODIC_SECONDS = 50  # Slurm kills a HealthCheckProgram at 60
_CLEANUP_SECONDS = 2  # past the deadline, for the finally blocks
_DRY_RUN_FAILED = 3  # the exit status of a --rehearse run that did not finish; doctor reads it


class _DeadlineExceeded(BaseException):
    """Not an Exception, so that no `except Exception` on the way up catches it."""


class Client(Protocol):
    """The hook for which the agent runs a task. util/agent_client.py lists the words."""

    after_answer: list[Callable[[], None]]

    def say(self, word: str, number: int) -> None: ...

    def answer(self, status: int, last_output: bytes) -> None: ...


def main() -> NoReturn:
    status = agent_client.ask(sys.argv[1:])
    # Tearing the interpreter down would only cost time.
    os._exit(run(sys.argv[1:]) if status is None else status)


def run(arguments: list[str], client: Optional[Client] = None) -> int:
    """Run the task that the arguments name, in this process, and return the exit status."""
    words = [part for word in arguments for part in word.split("=", word.startswith("--"))]
    if "--help" in words or "-h" in words:
        os.write(1, USAGE.encode())
        return 0
    task = next((word for word in words if word in _TASKS + _PLUGIN_TASKS), None)
    rest = [word for word in words if word != task]
    options = dict(zip(rest[::2], rest[1::2]))
    stop_status = options.get("--stop-status", "1")
    known = options.keys() <= _OPTIONS and stop_status.isdecimal()
    known &= task in _TASKS or "--spank" in options
    if task is None or len(rest) % 2 or not known:
        os.write(2, USAGE.encode())
        return 2
    stopped: list[bool] = []

    def stop() -> None:
        stopped.append(True)
        if client:
            client.say("stop", int(stop_status))

    def finish(completed: bool) -> int:
        status = _DRY_RUN_FAILED if "--rehearse" in options and not completed else 0
        status = int(stop_status) if stopped else status
        last_output = b"done\n" if "--spank" in options else b""
        if client:
            client.answer(status, last_output)
        elif last_output:
            os.write(1, last_output)
        return status

    def set_deadline(seconds: float) -> None:
        if client:
            client.say("wait", int(seconds) + _CLEANUP_SECONDS + 2)
        _set_deadline(task, seconds, lambda: os._exit(finish(completed=False)))

    def work() -> bool:
        return run_logging_errors(
            task, lambda: _run_task(task, options, stop, set_deadline, client)
        )

    if task == "periodic":
        return finish(run_logging_errors(task, lambda: _run_detached(work)))
    return finish(work())


def _run_task(
    task: str,
    options: dict[str, str],
    stop: Callable[[], None],
    set_deadline: Callable[[float], None],
    client: Optional[Client],
) -> None:
    from slurm_gpuhealth.slurm.env import hook_job

    os.umask(0o022)
    job = hook_job(os.environ)
    nvml = None
    if task in _JOB_HOOKS:
        if job is None:
            raise GpuHealthError("SLURM_JOB_ID is not set; this is for Slurm to run")
        set_deadline(_START_SECONDS)
    if task == "periodic" or (task in _JOB_HOOKS and job and job.gpus):
        gc.disable()  # the process is too short-lived for it to pay
        from slurm_gpuhealth.collectors.nvml import NvmlProbe

        # Its child gets ready while we import the rest and read the config.
        nvml = None if "--spank" in options else NvmlProbe(with_link_errors=task != "prolog")
    try:
        context = _load_context(task, options)
        context.after_answer = client.after_answer if client else None
        log.lap("start")
        try:
            if task in _JOB_HOOKS:
                set_deadline(context.config.hook_seconds)
            if "--spank" in options:
                from slurm_gpuhealth.hooks.spank import serve

                serve(context, task, job, options["--spank"].split(","), set_deadline)
            elif job and task in _JOB_HOOKS:
                _run_job_hook(context, task, job, stop, nvml)
            elif task == "periodic":
                from slurm_gpuhealth.hooks.periodic import periodic

                periodic(context, nvml)
            else:
                module, function = _DETACHED[task]
                getattr(import_module(f"slurm_gpuhealth.{module}"), function)(context)
        finally:
            context.flush()
            if context.config.log.debug:
                log.lap("rest")
                log.debug(f"{task}: {log.lap_times()}")
    finally:
        if nvml:
            nvml.abandon()


def _load_context(task: str, options: dict[str, str]) -> "Context":
    from slurm_gpuhealth.node.context import Context
    from slurm_gpuhealth.node.settings import open_context, working_settings

    if task != "submit" and "--rehearse" not in options:  # those two must write nothing
        return open_context(options.get("--config"))
    config = working_settings(options.get("--config"))
    if "--rehearse" in options:
        from slurm_gpuhealth.hooks.prolog import dry_run_config

        config = dry_run_config(config, options["--rehearse"])
    return Context(config)


def _run_job_hook(
    context: "Context",
    task: str,
    job: "HookJob",
    stop: Callable[[], None],
    nvml: "Optional[NvmlProbe]",
) -> None:
    if _plugin_has_run(context, task, job, stop):
        return
    if task == "prolog":
        from slurm_gpuhealth.hooks.prolog import prolog

        prolog(context, job, stop, nvml)
    else:
        from slurm_gpuhealth.hooks.epilog import epilog

        epilog(context, job, nvml)


def _plugin_has_run(
    context: "Context", task: str, job: "HookJob", stop: Callable[[], None]
) -> bool:
    """Return whether the SPANK plugin has done this task. Slurm runs plugins before scripts.

    Without the plugin, this costs one lstat.
    """
    from slurm_gpuhealth.state.files import SPANK

    if not context.state.has(f"{SPANK}/{job.id}"):
        return False
    from slurm_gpuhealth.hooks.spank_record import reuse_plugin_result

    return reuse_plugin_result(context.state, task, job, stop)


def run_logging_errors(task: str, work: Callable[[], None]) -> bool:
    """Run the work, log any error, and return whether it completed."""
    try:
        work()
        return True
    except GpuHealthError as error:
        log.error(f"{task} skipped: {error}")
    except _DeadlineExceeded:
        pass  # logged when it was raised
    except Exception as error:
        import traceback

        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        log.error(f"internal error in {task}, at {place}: {type(error).__name__}: {error}")
    finally:
        _signal.alarm(0)
    return False


def _set_deadline(task: str, seconds: float, exit_now: Callable[[], NoReturn]) -> None:
    """Interrupt the task after this time, and exit if its clean-up then hangs too.

    Each step has its own timeout. This one covers a step that lacks it.
    """

    def interrupt(*_: object) -> None:
        _signal.signal(_signal.SIGALRM, lambda *_: exit_now())
        _signal.alarm(_CLEANUP_SECONDS)
        log.error(f"{task} timed out: it ran past its deadline")
        raise _DeadlineExceeded

    _signal.signal(_signal.SIGALRM, interrupt)
    _signal.alarm(int(seconds) + 1)


def _run_detached(work: Callable[[], Any]) -> None:
    """Run the work in its own session, and wait for as long as Slurm allows."""
    from slurm_gpuhealth.util.child import Child, ChildError

    child = Child(lambda send: work(), keep=2 if os.isatty(2) else -1, detach=True)
    try:
        child.receive(_PERIODIC_SECONDS)
    except ChildError:  # it ended, or it is still running
        pass


if __name__ == "__main__":
    main()
