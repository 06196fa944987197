"""Each test plants one misconfiguration in a sound installation."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from slurm_gpuhealth.cli.main import gpuhealth
from slurm_gpuhealth.collectors.saved import read_snapshot
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.setup import doctor, slurm_wiring
from slurm_gpuhealth.setup.install import install
from slurm_gpuhealth.setup.slurm_settings import DoctorResult
from tests.support.agent import Agent
from tests.support.cluster import needs_slurm
from tests.support.dcgmi import FakeDcgmi
from tests.support.machine import Machine

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="the hooks' files must be root's")
has_headers = pytest.mark.skipif(
    not os.path.exists("/usr/include/slurm/spank.h"), reason="Slurm's headers are not installed"
)

_SCONTROL = """#!/bin/sh
[ "$1" = --version ] && echo "slurm {release}" && exit
printf 'NodeName=n1 Arch=x\\n   State=IDLE\\n   BootTime=1\\n'
"""
_SYSTEMCTL = """#!/bin/sh
case "$*" in
*=UnitFileState\\ nvidia-fabricmanager.service) echo {state} ;;
*=After\\ slurmd.service) echo {after} ;;
esac
"""
_REBOOTS = ("RebootProgram=/sbin/reboot", "ResumeTimeout=1800")


class Installed:
    """A sound installation, with a stand-in for scontrol."""

    def __init__(self, root, machine):
        self.root, self.machine, self.prefix = root, machine, root / "opt"
        self.conf = root / "slurm.conf"
        machine.more_env["SLURM_CONF"] = str(self.conf)
        machine.configure(slurm={"bin_dir": root / "bin"})
        FakeDcgmi(machine.root)
        self.slurm_is("22.05.8")
        lines = install(str(self.prefix), str(machine.config_file)).slurm_conf
        self.conf.write_text(
            "\n".join(["SlurmctldHost=localhost", *lines, *_REBOOTS, "NodeName=n1 Gres=gpu:4\n"])
        )
        self.write("timer", "")

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)
        return path

    def edit(self, name, pattern, new):
        text, count = re.subn(pattern, new, (self.root / name).read_text())
        assert count
        (self.root / name).write_text(text)

    def set(self, key, value=None):
        text = re.sub(rf"(?m)^{key}=.*\n", "", self.conf.read_text())
        self.conf.write_text(text + ("" if value is None else f"{key}={value}\n"))

    def without_timer(self):
        (self.root / "timer").unlink()
        return self

    def units_are(self, state, after):
        self.write("n1/systemctl", _SYSTEMCTL.format(state=state, after=after))

    def slurm_is(self, release):
        self.write("bin/scontrol", _SCONTROL.format(release=release))

    def add_plugin(self, kind="optional"):
        install(str(self.prefix), str(self.machine.config_file), True, "/usr/include")
        header = Path("/usr/include/slurm/slurm_version.h").read_text()
        number = re.search(r"define SLURM_VERSION_NUMBER 0x(\w+)", header)[1]
        self.slurm_is("{}.{:02}.0".format(*bytes.fromhex(number)))
        self.write("plugstack.conf", "include plugstack.d/*.conf\n")
        self.write("plugstack.d/ours.conf", f"{kind} {self.prefix}/lib/gpuhealth.so # ours\n")
        return self

    def troubles(self):
        result = CliRunner().invoke(gpuhealth, ["doctor", "--json"], env=self.machine.env)
        return problems_in(result.stdout, result.exit_code)


def problems_in(output, exit_status):
    """Whoever owns the checkout and its Python is no part of these tests."""
    document = json.loads(output)
    assert exit_status == (document["status"] == "fail")
    found = [each for each in document["checks"] if each["status"] != "ok"]
    assert all(each["fix"] and "\n" not in each["fix"] for each in found)
    ours = (os.path.realpath(sys.executable), sys.executable, slurm_wiring.__file__)
    return [
        f"{each['status']} {each['check']}: {each['message']}"
        for each in found
        if not any(path.startswith(each["message"].split()[0]) for path in ours)
    ]


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("doctor"))
    (machine.root / "snapshot").write_text(machine.cli("snapshot").stdout)
    return read_snapshot(str(machine.root / "snapshot"))


@pytest.fixture
def installed(tmp_path, machine, monkeypatch, snapshot):
    """In this process, the parts that start a Python are left to the tests that run the command."""
    monkeypatch.setattr(doctor, "take_snapshot", lambda config: snapshot)
    monkeypatch.setattr(doctor, "prolog_time", lambda *_: DoctorResult("prolog-time", "ok", ""))
    monkeypatch.setattr(slurm_wiring, "import_error", lambda python: None)
    monkeypatch.setattr("slurm_gpuhealth.setup.install.import_error", lambda python: None)
    monkeypatch.setattr(doctor, "AGENT_UNIT", str(tmp_path / "agent-unit"))
    monkeypatch.setattr(slurm_wiring, "TIMER", str(tmp_path / "timer"))
    monkeypatch.setattr("slurm_gpuhealth.util.log.send_to", lambda address: None)
    monkeypatch.setitem(sys.modules, "pyslurm", None)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    return Installed(tmp_path, machine)


def configure(**sections):
    return lambda it: it.machine.configure(**sections)


PLANTED = {
    "warn agent: it does not answer": lambda it: it.write("agent-unit", ""),
    "fail permissions: .*lib/gpuhealth-hook can be written": lambda it: (
        it.prefix / "lib/gpuhealth-hook"
    ).chmod(0o666),
    "fail prolog: slurm.conf has no Prolog": lambda it: it.set("Prolog"),
    "fail epilog: slurm.conf has no Epilog": lambda it: it.set("Epilog"),
    "fail prolog: .*does not run ours": lambda it: it.set("Prolog", it.prefix / "epilog/gpuhealth"),
    "fail epilog: .*does not run ours": lambda it: it.set(
        "Epilog", it.write("site", f"#!/bin/sh\n# {it.prefix}/epilog/gpuhealth\n")
    ),
    "fail prolog: .*matches no file": lambda it: it.set("Prolog", it.root / "none/*"),
    "fail prolog: .*gpuhealth is not executable": lambda it: (it.prefix / "prolog/gpuhealth").chmod(
        0o644
    ),
    "fail prolog: .*README is not executable": lambda it: (
        it.set("Prolog", it.prefix / "prolog/*"),
        it.write("opt/prolog/README", "hello"),
    ),
    "fail permissions: .*gpuhealth can be written by its group": lambda it: (
        it.prefix / "epilog/gpuhealth"
    ).chmod(0o775),
    "fail permissions: .*opt can be written by everyone": lambda it: it.prefix.chmod(0o777),
    "fail permissions: .*periodic belongs to uid 4242": lambda it: os.chown(
        it.prefix / "etc/periodic", 4242, 0
    ),
    "fail permissions: .*toml can be written": lambda it: it.machine.config_file.chmod(0o664),
    "fail prolog-flags: without Alloc": lambda it: it.set("PrologFlags", "Serial"),
    "warn prolog-flags: without DeferBatch": lambda it: it.set("PrologFlags", "contain"),
    "fail timeouts: PrologEpilogTimeout=60 .* 293 s": lambda it: it.set("PrologEpilogTimeout", 60),
    "fail timeouts: EpilogTimeout=293": lambda it: it.set("EpilogTimeout", 293),
    "warn timeouts: BatchStartTimeout=10 ": lambda it: it.set("BatchStartTimeout"),
    "warn timeouts: BatchStartTimeout=320 ": configure(limits={"probe_seconds": 60}),
    "fail periodic: HealthCheckProgram does not run ours": lambda it: it.without_timer().set(
        "HealthCheckProgram"
    ),
    "fail periodic: HealthCheckInterval is 0": lambda it: it.without_timer().set(
        "HealthCheckInterval"
    ),
    "warn periodic: HealthCheckNodeState": lambda it: it.without_timer().set(
        "HealthCheckNodeState", "IDLE,CYCLE"
    ),
    "fail periodic: .*gets no SLURM_CONF": lambda it: it.edit(
        "opt/etc/periodic", "export SLURM", "# SLURM"
    ),
    "fail gres: .* 8 GPUs, and it has 4": lambda it: it.edit("slurm.conf", "gpu:4", "gpu:h100:8"),
    "warn gres: .* 3 GPUs, and it has 4": lambda it: it.edit("slurm.conf", "gpu:4", "gpu:3"),
    "fail gres: .* 0 GPUs": lambda it: it.edit("slurm.conf", " Gres=gpu:4", ""),
    "fail slurm: .*not found": lambda it: it.edit("bin/scontrol", "=n1", "=n2"),
    "fail slurm-conf: .*No such file": lambda it: it.conf.unlink(),
    "fail reboot: .*no RebootProgram": lambda it: (
        it.set("RebootProgram"),
        it.machine.configure(recovery={"reboot": True}),
    ),
    "warn reboot: .*no RebootProgram": lambda it: it.set("RebootProgram"),
    "warn reboot: ResumeTimeout=60 ": lambda it: it.set("ResumeTimeout"),
    "warn reboot: ResumeTimeout=300 ": lambda it: it.set("ResumeTimeout", 300),
    "warn return: with ReturnToService=2": lambda it: it.set("ReturnToService", 2),
    "warn power-saving: ": lambda it: (
        it.set("SuspendProgram", "/bin/true"),
        it.set("SuspendExcStates", "DOWN"),
    ),
    "warn requeue: with JobRequeue=0": lambda it: it.set("JobRequeue", 0),
    "warn periodic: only HealthCheckProgram .*INVALID_REG": lambda it: it.without_timer(),
    "warn periodic: with the timer, .* stale after 5 ": configure(fleet={"stale_minutes": 5}),
    "warn boot-order: ": lambda it: it.units_are("enabled", "munge.service network.target"),
    "fail prolog: .*relative, which needs Slurm 23.11": lambda it: it.set("Prolog", "opt/prolog/*"),
    "warn mode: observe": configure(policy={"mode": "observe"}),
    "fail pyslurm: it does not import": configure(slurm={"backend": "pyslurm"}),
    "fail baseline: .*No such file": configure(paths={"baseline": "/no/such.json"}),
    "fail signatures: .*No such file": configure(paths={"signatures": "/no/such"}),
    "fail scripts: /no/such is missing": configure(scripts={"ours": {"command": ["/no/such"]}}),
    "warn dcgmi: .*not found": lambda it: (it.machine.root / "dcgmi").unlink(),
    "fail kernel-log: .*cannot be read": lambda it: it.machine.kmsg.unlink(),
    "fail state: .*not a directory": lambda it: it.machine.state.write_text(""),
    "fail state: .*written by everyone": lambda it: (
        it.machine.state.mkdir(),
        it.machine.state.chmod(0o1777),
    ),
    "fail fleet: .*not a directory": configure(paths={"fleet": "/no/such"}),
    "warn config: a hook reads /other.toml": lambda it: it.edit(
        "opt/epilog/gpuhealth", r"CONFIG:-\S+}", "CONFIG:-/other.toml}"
    ),
}

IN_THE_PLUGIN = {
    "fail plugin: it is required": lambda it: it.edit(
        "plugstack.d/ours.conf", "optional", "required"
    ),
    "fail plugin: .*Slurm 99.05 will not load it": lambda it: it.slurm_is("99.05.1"),
    "fail plugin: .*gpuhealth.so is missing": lambda it: (it.prefix / "lib/gpuhealth.so").unlink(),
    "fail plugin: .*spank is missing": lambda it: (it.prefix / "lib/gpuhealth-spank").unlink(),
    "fail plugin: .*not executable": lambda it: (it.prefix / "lib/gpuhealth-spank").chmod(0o644),
    "fail permissions: .*so can be written": lambda it: (it.prefix / "lib/gpuhealth.so").chmod(
        0o666
    ),
    "warn timeouts: BatchStartTimeout=320": configure(spank={"allow_deep": True}),
}


def assert_only(problems, pattern):
    assert len(problems) == 1 and re.match(pattern, problems[0]), problems


@pytest.mark.parametrize("pattern", PLANTED)
def test_it_finds_what_was_planted_and_no_more(installed, pattern):
    PLANTED[pattern](installed)
    assert_only(installed.troubles(), pattern)


@has_headers
@pytest.mark.parametrize("pattern", IN_THE_PLUGIN)
def test_it_finds_what_is_wrong_with_the_plugin(installed, pattern):
    IN_THE_PLUGIN[pattern](installed.add_plugin())
    assert_only(installed.troubles(), pattern)


@has_headers
def test_the_plugin_stands_for_the_scripts_only_while_slurm_loads_it(installed):
    installed.add_plugin().set("Prolog")
    assert installed.troubles() == []
    installed.slurm_is("99.05.1")
    assert "fail prolog: slurm.conf has no Prolog" in installed.troubles()


def test_the_agent_stands_for_the_timer_and_for_health_check_program(installed):
    installed.without_timer().set("HealthCheckProgram")
    with Agent(installed.machine, checks=False):
        assert installed.troubles() == []
    assert [each.partition(":")[0] for each in installed.troubles()] == [
        "fail periodic",
        "warn agent",
    ]


def test_a_missing_client_is_a_problem(installed):
    (installed.prefix / "lib/gpuhealth-hook").unlink()
    assert re.fullmatch("fail prolog: .*gpuhealth-hook is missing.*", installed.troubles()[0])


def test_wrappers_globs_includes_and_a_timer_count_as_wired(installed):
    installed.write("site", f'#!/bin/sh\nfor f in {installed.prefix}/prolog/*; do "$f"; done\n')
    installed.write(
        "more.conf", f"prolog = {installed.root}/site\r\nEPILOG={installed.prefix}/epilog/*\r\n"
    )
    for key in ("Prolog", "Epilog", "HealthCheckProgram"):
        installed.set(key)
    installed.edit("slurm.conf", r"\Z", "Include more.conf\nPrologEpilogTimeout=65534\n")
    assert installed.troubles() == []


@pytest.mark.parametrize(
    "change",
    [
        lambda it: (it.slurm_is("23.11.1"), it.set("Prolog", "opt/prolog/gpuhealth")),
        lambda it: it.set("ResumeTimeout", "INFINITE"),
        lambda it: it.edit("slurm.conf", "ResumeTimeout", "PartitionName=gpu ResumeTimeout"),
        lambda it: (it.set("SuspendProgram", "/x"), it.set("SuspendExcStates", "down,Drain")),
        lambda it: (it.set("ReturnToService", 1), it.set("JobRequeue", 1)),
        lambda it: it.set("HealthCheckInterval", 3600),  # the timer runs it too
        lambda it: it.units_are("enabled", "munge.service nvidia-fabricmanager.service"),
        lambda it: it.units_are("disabled", "munge.service"),
        lambda it: it.units_are("enabled", ""),
    ],
)
def test_other_sound_settings(installed, change):
    change(installed)
    assert installed.troubles() == []


def test_health_check_interval_must_be_shorter_than_stale_minutes(installed):
    installed.without_timer().set("HealthCheckInterval", 1200)
    assert re.match("warn periodic: with HealthCheckInterval=1200, .* 20 ", installed.troubles()[1])


def test_the_units_that_it_advises_exist(installed):
    checks = installed.machine.json("doctor")["checks"]
    (fix,) = (each["fix"] for each in checks if each["check"] == "periodic")
    assert [os.path.isfile(word) for word in fix.split() if "/" in word] == [True, True]


def test_the_hooks_config_is_examined_when_none_is_named(installed):
    installed.machine.more_env["GPUHEALTH_CONFIG"] = ""
    installed.machine.configure(policy={"mode": "observe"})
    assert_only(installed.troubles(), "warn mode")


def test_a_bad_config_is_one_problem_among_the_rest(installed, monkeypatch):
    monkeypatch.setenv("PATH", str(installed.root / "bin"))
    monkeypatch.setattr(doctor, "kernel_log", lambda config: DoctorResult("kernel-log", "ok", ""))
    installed.machine.configure(checks={"pcie-wdith": "warn"})
    installed.set("Epilog")
    problems = installed.troubles()
    assert re.match("fail config: .*did you mean pcie-width", problems[0])
    assert "fail epilog: slurm.conf has no Epilog" in problems


@pytest.mark.parametrize(("version", "count"), [("22.5.3", 0), ("23.2.2", 1)])
def test_pyslurm_must_be_of_slurms_release(installed, monkeypatch, version, count):
    installed.write("packages/pyslurm.py", f"__version__ = '{version}'")
    monkeypatch.delitem(sys.modules, "pyslurm")
    monkeypatch.syspath_prepend(installed.root / "packages")
    assert (
        installed.troubles()
        == [f"fail pyslurm: {version} is for another release than this Slurm"] * count
    )


@pytest.mark.parametrize(("chip", "gres"), [("v5e", "tpu:4"), ("v2/v3", "gpu:8")])
def test_a_tpu_hosts_gres_is_no_problem(installed, monkeypatch, snapshot, chip, gres):
    chips = tuple(gpu._replace(vendor="google", name=f"TPU {chip}") for gpu in snapshot.gpus)
    monkeypatch.setattr(doctor, "take_snapshot", lambda config: snapshot._replace(gpus=chips))
    installed.edit("slurm.conf", "gpu:4", gres)
    assert installed.troubles() == []


def test_a_link_on_the_way_to_a_hook_counts(installed):
    (installed.root / "open").mkdir()
    (installed.root / "open").chmod(0o777)
    (installed.root / "open/link").symlink_to(installed.prefix / "prolog/gpuhealth")
    (installed.root / "link").symlink_to(installed.root / "open/link")
    installed.set("Prolog", installed.root / "link")
    assert_only(installed.troubles(), "fail permissions: .*open can be written by everyone")


def run_command(machine):
    """Return the problems, but for that of the timer, which this machine's systemd lacks."""
    machine.configure(slurm={"backend": "scontrol"})  # whatever pyslurm this Python has
    result = machine.cli("doctor", "--json")
    problems = problems_in(result.stdout, result.returncode)
    return [each for each in problems if "only HealthCheckProgram" not in each]


def test_the_command_on_a_sound_node(installed):
    assert run_command(installed.machine) == []
    assert re.search(r"(?m)^ok +prolog-time +\d+ ms$", installed.machine.cli("doctor").stdout)


def test_a_slow_prolog(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nsleep 0.2\n")
    python.chmod(0o755)
    monkeypatch.setattr(doctor, "_SLOW_PROLOG_SECONDS", 0.1)
    assert doctor.prolog_time(Config(), str(python)).status == "warn"


def test_a_python_that_is_gone(installed):
    installed.edit("opt/prolog/gpuhealth", re.escape(sys.executable), "/no/such/python3")
    assert [each.partition(":")[0] for each in run_command(installed.machine)] == [
        "fail python",
        "fail prolog-time",
    ]


@needs_slurm
def test_it_changes_nothing_even_on_a_broken_node(site):
    site.n1.nvml("0.remap_pending=1")
    site.n1.configure(notify={"command": [shutil.which("touch"), site.n1.root / "notified"]})
    before = sorted(site.n1.root.rglob("*"))
    checks = {each["check"]: each["status"] for each in site.n1.json("doctor")["checks"]}
    assert {checks[name] for name in ("prolog", "epilog", "slurm", "gres")} == {"ok"}
    assert checks["prolog-time"] != "fail"
    assert site.reason() == "" and sorted(site.n1.root.rglob("*")) == before


@pytest.mark.parametrize(
    ("key", "config_mode", "text", "mode", "trouble"),
    [
        ("webhook_file", 0o644, "{}", 0o600, None),
        ("webhook_file", 0o644, "{}", 0o644, "warn webhook: any user can read its address"),
        ("webhook_file", 0o644, "{}", 0o602, "fail webhook: .* any user may write it"),
        ("webhook_file", 0o644, "to {}", 0o600, "fail webhook: .* expected one http"),
        ("webhook", 0o644, "", 0o600, "warn webhook: any user can read its address"),
        ("webhook", 0o600, "", 0o600, "warn config: not all users can read"),
    ],
)
def test_users_can_read_the_config_and_not_the_webhooks_address(
    installed, key, config_mode, text, mode, trouble
):
    address = "http://127.0.0.1:1/s3cret"
    secret = installed.write("webhook", text.format(address))
    secret.chmod(mode)
    installed.machine.configure(notify={key: address if key == "webhook" else secret})
    installed.machine.config_file.chmod(config_mode)
    found = "\n".join(installed.troubles())
    assert re.fullmatch(f"{trouble}.*" if trouble else "", found)
    assert "s3cret" not in found
