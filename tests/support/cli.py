"""Run gpuhealth in the test's process, with its two streams apart under any release of click."""

from inspect import signature
from types import SimpleNamespace

from click.testing import CliRunner

from slurm_gpuhealth.cli.main import gpuhealth

# Click 8.1, the last for Python 3.9, mixes them unless told.
_APART = {"mix_stderr": False} if "mix_stderr" in signature(CliRunner).parameters else {}


def invoke(words, env=None):
    runner = CliRunner(**_APART)
    done = runner.invoke(gpuhealth, list(map(str, words)), env=env, catch_exceptions=False)
    streams = {"stdout": done.stdout, "stderr": done.stderr, "output": done.stderr + done.stdout}
    return SimpleNamespace(exit_code=done.exit_code, **streams)
