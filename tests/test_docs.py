"""The manual's commands run, its config examples load, and its links and names are right."""

import json
import re
import shlex
import subprocess
import tarfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from slurm_gpuhealth.checks.catalogue import check_names
from slurm_gpuhealth.checks.rates import RATE_CHECKS
from slurm_gpuhealth.checks.registry import REGISTRY
from slurm_gpuhealth.classify.run import load_signatures
from slurm_gpuhealth.cli.main import COMMANDS, gpuhealth
from slurm_gpuhealth.collectors.saved import read_snapshot
from slurm_gpuhealth.config.parse import SECTIONS
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.node.context import load_settings
from slurm_gpuhealth.state.queue import _EVENT_TEXTS
from slurm_gpuhealth.util.textfile import parse_toml
from tests.support import job_logs
from tests.support.cluster import needs_slurm
from tests.support.dcgmi import FakeDcgmi
from tests.support.flight_recorder import Job, Op
from tests.support.machine import BIN, Machine
from tests.support.nvidia_smi import FakeNvidiaSmi
from tests.support.pytorch import TorchGpus, needs_torch
from tests.support.site import TASK_PROLOG
from tests.support.smi_dumps import text_dump
from tests.support.ssh import stand_in_ssh

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
MANUAL = "\n".join(PAGES.values())
HOW_TOS = ("roll-out", "morning-after", "maintenance", "rma", "accept", "job-failed")
# What the examples name, and what stands for it on the test cluster.
HERE = {
    "/etc/slurm/": "",
    "'gpu[001-008]' 'gpu[009-256]'": "n1 n2",
    **dict.fromkeys(("'gpu[001-008]'", "'gpu[233-236]'"), "'n[1-2]'"),
    **dict.fromkeys(("gpu017", "'gpu[233,235-236]'"), "n1"),
    **dict.fromkeys(("gpu002", "gpu018", "'gpu[001-256]'"), "n2"),
    "--blocks 4 --user alice": "--blocks 1 --user root",
    "gpuhealth install": "gpuhealth install --prefix opt",
    "gpuhealth stress": "gpuhealth stress --seconds 0.2",
    # tests/on_slurm/test_accept.py runs these two, which take long.
    "gpuhealth accept": "gpuhealth accept --skip burn-in --skip network",
}
XID_95 = "pid=7, name=python, Uncontained: FBHUB. RST: Yes, D-RST: No"


def blocks(text, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text, re.M | re.S)


def commands(text):
    lines = "".join(blocks(text, "sh|console")).splitlines()
    found = (re.match(r"(?:\$ |ssh \w+ )?(gpuhealth .*)", line) for line in lines)
    return [match[1] for match in found if match]


def adapted(line):
    for there, here in HERE.items():
        line = line.replace(there, here)
    return line


def reference_pages():
    marks = {"checks.md": [needs_torch]}
    return [
        pytest.param(name, marks=marks.get(name, ()))
        for name in sorted(PAGES)
        if commands(PAGES[name]) and name.removesuffix(".md") not in HOW_TOS
    ]


@needs_slurm
@pytest.mark.parametrize("page", reference_pages())
def test_the_commands_run(site, page):
    node = site.n1
    dcgmi = FakeDcgmi(node.root)
    if page == "checks.md":
        TorchGpus(node)
    if page == "fleet.md":
        node.configure(paths={"fleet": node.root / "fleet"}, fleet={"blocks": {"b1": "n1"}})
    if page in ("fleet.md", "thermal.md"):
        node.hook("periodic")
    result = subprocess.check_output([dcgmi.path, "diag", "-r", "2", "-j"], text=True)
    for name, text in {"ticket.txt": text_dump(2), "result.json": result}.items():
        (node.root / name).write_text(text)
    env = {**node.env, "PATH": f"{BIN}:{site.cluster.env['PATH']}"}
    for line in commands(PAGES[page]):
        done = subprocess.run(
            adapted(line), shell=True, cwd=node.root, env=env, capture_output=True, text=True
        )
        # The test cluster's hooks are not wired as doctor would have them.
        allowed = (0, 1) if line.split()[1] in ("doctor", "stress") else (0,)
        assert done.returncode in allowed and "Traceback" not in done.stderr, (line, done)


class Reader:
    """Follows a how-to on a login node. A test says what happens between its commands."""

    def __init__(self, site, root, monkeypatch, page):
        self.site, self.job = site, 4242
        self.text = PAGES[f"{page}.md"]
        self.commands, self.configs = commands(self.text), blocks(self.text, "toml")
        self.fleet = root / "fleet"
        self.login = Machine(root / "login", "login", gpus=0)
        self.login.more_env = {"SLURM_CONF": str(site.cluster.conf), "SLURMD_NODENAME": ""}
        self.login.configure(slurm=site.n1._settings["slurm"])
        for node in site.machines:
            node.dcgmi = FakeDcgmi(node.root, node.gpus)
        if not self.configs:
            self.configure(paths={"fleet": self.fleet})
        stand_in_ssh(root / "bin", monkeypatch, *site.machines)
        monkeypatch.setenv("PATH", f"{root / 'bin'}:{site.cluster.env['PATH']}")
        monkeypatch.setattr("sys.argv", [str(BIN / "gpuhealth")])  # which ssh runs on a node
        monkeypatch.chdir(self.login.root)

    def configure(self, **sections):
        for machine in (self.login, *self.site.machines):
            machine.configure(**sections)

    def pastes_config(self):
        text = self.configs.pop(0).replace("/shared/gpuhealth", str(self.fleet))
        self.configure(**parse_toml(text))

    def types(self, command, status=0):
        """Run the page's next command, which must be this one, and return its output."""
        line = adapted(self.commands.pop(0)).replace("4242", str(self.job)).replace("~/", "")
        assert line.split()[1] == command
        return self.run(*shlex.split(line)[1:], status=status)

    def run(self, *words, status=0):
        """Run it in this process, which spares each command its imports."""
        done = CliRunner().invoke(gpuhealth, words, env=self.login.env, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.stdout

    def waits(self, *nodes):
        """Let the nodes' periodic checks run, and return the drain reasons of n1 and n2."""
        for node in nodes or self.site.machines:
            node.hook("periodic")
        self.site.settle()
        return self.site.reason("n1"), self.site.reason("n2")


@pytest.fixture(name="reader")
def reader_of_the_page(request, site, tmp_path, monkeypatch):
    reader = Reader(site, tmp_path, monkeypatch, request.param)
    yield reader
    assert reader.commands + reader.configs == [], "the test left these out"


def how_to(page):
    assert page in HOW_TOS
    return lambda test: needs_slurm(pytest.mark.parametrize("reader", [page], indirect=True)(test))


@how_to("roll-out")
def test_a_roll_out_drains_only_what_is_enforced(reader, site):
    reader.pastes_config()
    site.n1.nvml("0.width=8")
    site.n2.nvml("1.remap_pending=1")
    assert reader.waits() == ("", "")
    assert 'mode = "observe"' in reader.types("config")
    # The test cluster's hooks are not wired as doctor would have them.
    assert re.search(r"ok +fleet", reader.types("doctor", status=1))
    status = reader.types("status")
    assert re.search(r"n\[1-2] +in observe mode", status) and "stale" not in status
    observed = reader.types("observed")
    assert re.search(r"^pcie-width .* n1$", observed, re.M), observed
    reader.pastes_config()
    n1, n2 = reader.waits()
    assert n1 == "" and "remap-pending GPU1" in n2
    reader.pastes_config()
    assert "pcie-width GPU0" in reader.waits(site.n1)[0]


@how_to("morning-after")
def test_the_morning_after_the_node_is_reset_and_returns(reader, site):
    reader.waits()
    site.n1.xid(95, 1, XID_95)
    FakeNvidiaSmi(site.n1)
    assert "xid-95 GPU1" in reader.waits(site.n1)[0]
    for command in ("status", "node", "timeline", "checks"):
        assert "xid-95" in reader.types(command)
    reader.types("recover")
    reader.types("silence")
    site.n2.nvml("0.width=8")
    assert reader.waits() == ("", "") and site.n1.dcgmi.calls


@how_to("maintenance")
def test_after_an_upgrade_only_the_nodes_that_pass_return(reader, site):
    site.n1.rdma_port("mlx5_0")
    reader.waits()
    reader.types("drain")
    site.n1.nvml("driver=575.51.03")
    site.n2.nvml("init=!18")  # the library does not match the driver
    reader.types("resume")
    assert reader.waits() == ("", "driver upgrade")
    shown = "driver upgrade; also driver "
    assert shown in reader.types("status") and shown in reader.text
    site.n2.heal()
    reader.types("resume")
    assert reader.waits(site.n2) == ("", "") and site.n2.dcgmi.calls
    assert "575.51.03" in reader.types("compare")
    reader.types("silence")
    reader.waits(site.n1)
    site.n1.rdma_port("mlx5_0", state="1: DOWN")
    assert reader.waits(site.n1) == ("", "")


@how_to("rma")
def test_an_rma_ends_with_the_new_gpu_in_service(reader, site):
    site.n1.nvml("2.remap_failed=1")
    assert "[RMA]" in reader.waits(site.n1)[0]
    assert "16500n12" in reader.types("rma")
    reader.types("bundle")
    with tarfile.open(reader.login.root / "n1.tar.gz") as archive:
        summary = next(each for each in archive if each.name.endswith("/summary.txt"))
        assert b"16500n12" in archive.extractfile(summary).read()
    reader.types("note")
    site.n1.reboot()
    site.n1.heal()
    site.n1.nvml("2.uuid=GPU-00000000-0000-0000-0000-00000000beef", "2.serial=777")
    reader.types("resume")
    assert reader.waits(site.n1) == ("", "")
    assert "serial 777, in place of serial 16500n12" in reader.types("history")
    reader.types("note")
    assert json.loads(reader.run("rma", "--json"))["rmas"] == []


@how_to("accept")
def test_of_new_nodes_only_the_good_one_enters_service(reader, site):
    task_prolog = site.cluster.write("task", TASK_PROLOG)
    reader.login.configure(network={"srun_options": [f"--task-prolog={task_prolog}"]})
    site.n2.nvml("1.remap_pending=1")
    reader.types("drain")
    assert re.search(r"gpuhealth resume --force '?n1'?$", reader.types("accept", status=1), re.M)
    assert len(read_snapshot(str(reader.login.root / "h100.json")).gpus) == 4
    assert site.reason("n1") == "new, not accepted"
    reader.types("resume")
    n1, n2 = reader.waits(site.n1)
    assert n1 == "" and n2


@how_to("job-failed")
def test_a_user_learns_why_the_job_failed(reader, site):
    reader.waits(site.n1)
    (site.cluster.work / "timeout.txt").write_text(job_logs.TIMEOUT)
    script = "touch $SLURM_JOB_ID.on; until [ -e $SLURM_JOB_ID.go ]; do sleep 0.1; done"
    job = site.cluster.sbatch(f"{script}; cat timeout.txt; exit 1", "-wn1", "--gres=gpu:4")
    site.cluster.wait_for((site.cluster.work / f"{job}.on").exists, "the job to start")
    site.n1.xid(95, 3, XID_95)
    (site.cluster.work / f"{job}.go").touch()
    site.wait_for_reason("xid-95")
    reader.waits(site.n1)
    output = (site.cluster.work / f"slurm-{job}.out.attempt1").read_text()
    assert blocks(reader.text, "text")[0].replace("gpu017", "n1") in output
    reader.job = job
    assert "n1 GPU3 failed first" in reader.types("job")
    (reader.login.root / f"slurm-{job}.out").write_text(job_logs.TIMEOUT)
    assert "Collective timeout" in reader.types("classify")
    hung = Job({"0": [0, 1, 2, 3]}, [[Op("0")] * 3] * 4).hang(stalls={2: 1})
    hung.write(reader.login.root / ".cache/torch")
    assert "the other ranks waited for rank 2" in reader.types("classify")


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
            # A package holds README.md and docs/, and nothing else of the checkout.
            assert path.resolve().parent == ROOT / "docs", (name, target)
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


def test_the_table_of_notifications_has_each_event_with_a_text_of_its_own():
    assert [name for name in _EVENT_TEXTS if f"`{name}`" not in PAGES["monitoring.md"]] == []


def test_the_table_of_rates_is_the_codes():
    for check, _, _, limits in RATE_CHECKS:
        cells = " | ".join(f"{limit:,}" if limit else "-" for limit in limits)
        assert re.search(rf"`{check.name}` \|[^|]*\| {cells} \|", PAGES["checks.md"]), check.name
