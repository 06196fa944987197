"""The manual's commands run, its config examples load, and its links and names are right."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from slurm_gpuhealth.checks.catalogue import check_names
from slurm_gpuhealth.checks.rates import RATE_CHECKS
from slurm_gpuhealth.checks.registry import REGISTRY
from slurm_gpuhealth.classify.run import load_signatures
from slurm_gpuhealth.cli.main import COMMANDS
from slurm_gpuhealth.config.parse import SECTIONS
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.node.context import load_settings
from tests.support import job_logs
from tests.support.cluster import needs_slurm
from tests.support.dcgmi import FakeDcgmi
from tests.support.machine import BIN
from tests.support.pytorch import TorchGpus, needs_torch
from tests.support.smi_dumps import text_dump

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
MANUAL = "\n".join(PAGES.values())
# What the examples name, and what stands for it on the test cluster.
HERE = {
    "/etc/slurm/": "",
    "'gpu[017-020]'": "n2",
    "--blocks 4 --user alice": "--blocks 1 --user root",
    "gpuhealth install": "gpuhealth install --prefix opt",
    "gpuhealth stress": "gpuhealth stress --seconds 0.2",
}


def blocks(text, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text, re.M | re.S)


def commands(text):
    lines = "".join(blocks(text, "sh|console")).splitlines()
    found = (re.match(r"(?:\$ |ssh \w+ )?(gpuhealth .*)", line) for line in lines)
    return [match[1] for match in found if match]


def with_commands():
    marks = {"active.md": [needs_torch]}
    return [
        pytest.param(name, marks=marks.get(name, ()))
        for name in sorted(PAGES)
        if commands(PAGES[name])
    ]


@needs_slurm
@pytest.mark.parametrize("page", with_commands())
def test_the_commands_run(site, page):
    node = site.n1
    dcgmi = FakeDcgmi(node.root)
    without_stand_in = {**node.env, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    if page == "active.md":
        TorchGpus(node)
    if page == "stats.md":
        node.configure(paths={"fleet": node.root / "fleet"})
    node.configure(fleet={"blocks": {"b1": "n1", "b2": "n2"}})
    node.hook("periodic")
    result = subprocess.check_output([dcgmi.path, "diag", "-r", "2", "-j"], text=True)
    files = {"ticket.txt": text_dump(2), "result.json": result, "slurm-4242.out": job_logs.TIMEOUT}
    for name, text in {**files, "dmesg.txt": "[1.0] Linux version 6.8.0\n"}.items():
        (node.root / name).write_text(text)
    for line in commands(PAGES[page]):
        for there, here in HERE.items():
            line = line.replace(there, here)
        env = {
            **(without_stand_in if "--device cpu" in line else node.env),
            "PATH": f"{BIN}:{site.cluster.env['PATH']}",
        }
        done = subprocess.run(
            line, shell=True, cwd=node.root, env=env, capture_output=True, text=True
        )
        # The test cluster's hooks are not wired as doctor would have them.
        allowed = (0, 1) if line.split()[1] in ("doctor", "stress") else (0,)
        assert done.returncode in allowed and "Traceback" not in done.stderr, (line, done)


@pytest.mark.parametrize(
    "text",
    [*blocks(MANUAL, "toml"), (ROOT / "etc/gpuhealth.toml").read_text()],
    ids=lambda text: text.split("\n")[0][:24],
)
def test_the_config_examples_load(text, tmp_path):
    (tmp_path / "example.toml").write_text(text)
    if "[[signature]]" in text:
        assert len(load_signatures(str(tmp_path / "example.toml"))) > len(load_signatures())
    else:
        assert load_settings(str(tmp_path / "example.toml"), "gpu007").file


def test_the_json_examples_are_json():
    assert all(json.loads(text) for text in blocks(MANUAL, "json"))


def test_the_links_lead_somewhere():
    for name, text in PAGES.items():
        folder = ROOT if name == "README.md" else ROOT / "docs"
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = folder / (target or name)
            assert path.exists(), (name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
                ]
    assert all(f"(docs/{name})" in PAGES["README.md"] for name in PAGES if name != "README.md")


def test_every_command_check_and_setting_is_in_the_manual():
    names = [name for name in check_names() if not REGISTRY[name].meaning.startswith("Kernel log")]
    for section in SECTIONS:
        names += getattr(getattr(Config(), section), "_fields", ())
    assert [name for name in names if not re.search(rf"[`.]{name}\b|^{name} =", MANUAL, re.M)] == []
    every = [name for group in COMMANDS.values() for name in group]
    assert [name for name in every if not re.search(rf"(gpuhealth |`){name}\b", MANUAL)] == []


def test_the_table_of_rates_is_the_codes():
    for check, _, _, limits in RATE_CHECKS:
        cells = " | ".join(f"{limit:,}" if limit else "-" for limit in limits)
        assert re.search(rf"`{check.name}` \|[^|]*\| {cells} \|", PAGES["checks.md"]), check.name
