"""What holds for every command."""

import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from slurm_gpuhealth.cli.main import COMMANDS, gpuhealth

NAMES = [name for group in COMMANDS.values() for name in group]
WITHOUT_JSON = ("agent", "completion", "metrics", "guard")  # own format, or no output


def run(*arguments):
    return CliRunner().invoke(gpuhealth, arguments, catch_exceptions=False)


@pytest.mark.parametrize("name", NAMES)
def test_each_command_has_examples_and_the_common_flags(name):
    assert "Example" in run(name, "--help").output
    command = gpuhealth.get_command(click.Context(gpuhealth), name)
    for value in getattr(command, "commands", {name: command}).values():
        flags = {flag for option in value.params for flag in option.opts}
        assert "--config" in flags and ("--json" in flags or name in WITHOUT_JSON)


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["chek"], "Did you mean check?"),
        (["stauts"], "Did you mean status?"),
        (["history", "--since", "yesterday"], "or 2h for 2 hours ago"),
        (["silence", "acs", "--for", "7", "--why", "x"], "such as 90m"),
        (["silence", "acz", "--for", "7d", "--why", "x"], "did you mean acs?"),
        (["checks", "remap"], "did you mean remap-"),
        (["checks", "Xid95"], "did you mean xid-95?"),
        (["checks", "95"], "did you mean xid-95?"),
        (["status", "n2"], "(n2); name nodes with -w"),
        (["silence", "acs", "n2", "--for", "7d", "--why", "x"], "(n2); name nodes with -w"),
        (["classify", "slurm-1.out"], "with --job-log"),
        (["--config", "/no/such.toml", "config"], "/no/such.toml: No such file"),
    ],
)
def test_a_typo_gets_a_hint(arguments, hint):
    result = run(*arguments)
    assert (result.exit_code, hint in result.output) == (2, True), result.output


@pytest.mark.parametrize("name", ["silence", "status", "doctor", "accept", "network-test"])
def test_every_w_counts(name):
    command = gpuhealth.get_command(click.Context(gpuhealth), name)
    context = command.make_context(name, ["-w", "n[1-2]", "-w", "n3", "-w", "n2"])
    assert list(context.params["nodes"]) == ["n1", "n2", "n3"]


def test_a_silence_is_listed_and_can_be_lifted(machine):
    (silence,) = machine.json("silence", "acs", "--gpu", 1, "--for", "1d12h", "--why", "a\x1b[2Jb")[
        "silences"
    ]
    assert (silence["until"] - silence["since"], silence["gpu"]) == (36 * 3600, 1)
    assert "a\\x1b[2Jb" in machine.cli("silence").stdout
    assert machine.json("silence", "acs", "--gpu", 1, "--lift") == {"silences": []}


@pytest.mark.parametrize("name", ["check", "classify", "status"])
def test_a_common_command_imports_no_slow_library_that_it_does_not_use(name):
    code = (
        "import sys; from slurm_gpuhealth.cli.main import gpuhealth;"
        f"gpuhealth.get_command(None, {name!r}); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"rich", "jinja2", "tarfile", "ClusterShell.Task"} & set(loaded)


@pytest.mark.parametrize("flag", ["--lift", "--clear"])
def test_either_word_takes_back_a_silence_or_a_note(fleet, flag):
    node = fleet.node("n1")
    fleet.run("silence", "acs", "--for=1h", "--why=x", on=node)
    fleet.run("note", "ticket 5", on=node)
    assert fleet.json("silence", "acs", flag, on=node)["silences"] == []
    assert fleet.json("note", flag, on=node)["notes"] == []
    assert "goes with neither" in fleet.run("clock-cap", flag, "--verify", on=node, status=2)
