import os
import runpy
import shutil
import subprocess
from pathlib import Path

import click
import pytest

from slurm_gpuhealth.cli.main import COMMANDS, gpuhealth

pytestmark = pytest.mark.skipif(
    not shutil.which("groff") and os.environ.get("REQUIRE_SLURM") != "1",
    reason="groff is not installed",
)

MODULE = runpy.run_path(str(Path(__file__).parents[2] / "packaging/man_pages.py"))


@pytest.fixture(scope="module")
def pages():
    return dict(MODULE["man_pages"]())


def formatted(roff):
    argv = ["groff", "-man", "-ww", "-Tutf8", "-P-cbou", "-rLL=500n"]
    done = subprocess.run(argv, input=roff, capture_output=True, encoding="utf-8", check=True)
    assert done.stderr == ""
    return done.stdout


def test_each_command_has_a_page_with_all_of_its_help(pages):
    assert {"gpuhealth-hook", "gpuhealth-slice-create"} < pages.keys()
    first = formatted(pages["gpuhealth"])
    for name in (name for group in COMMANDS.values() for name in group):
        command = gpuhealth.get_command(click.Context(gpuhealth), name)
        page = " ".join(formatted(pages[f"gpuhealth-{name}"]).split())
        assert " ".join(command.help.replace("\b", "").split()) in page
        options = (each for each in command.params if not getattr(each, "hidden", True))
        assert all(each.opts[0] in page for each in options)
        assert f"gpuhealth-{name}(1)" in first


def test_text_stays_text():
    text = ".SH not a heading\n'a' \\fB `b` ~c ^d --e 5 °C"
    page = MODULE["_page"]("name", "summary", {"TEXT": MODULE["_verbatim"](text)})[1]
    assert all(line in formatted(page) for line in text.split("\n"))
