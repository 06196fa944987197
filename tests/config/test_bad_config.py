"""One typo in the config turns no check off, never begins to enforce, and is not silent."""

import json
import os
import subprocess
import sys

import pytest

from slurm_gpuhealth.config.salvage import salvage
from slurm_gpuhealth.node.context import known_names, load_settings
from slurm_gpuhealth.node.settings import open_context, working_settings
from tests.support.cluster import needs_slurm
from tests.support.guarded import QUICK, Guarded, is_paused
from tests.support.machine import wait_for
from tests.support.site import workers_of
from tests.support.webhook import SECRET, Webhook

TYPO = '\n[nodes."other".limits]\nprobe_second = 3\n'


def append(machine, text):
    machine.config_file.write_text(machine.config_file.read_text() + text)


def in_use(machine):
    return working_settings(str(machine.config_file), machine.name)


@pytest.fixture
def store(machine, monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", machine.name)
    return lambda: open_context(str(machine.config_file)).config


@pytest.mark.parametrize("typo", [TYPO, "\n[limits\n", '\n[checks]\nacs = "of\n', "\n\x01é =\n"])
@pytest.mark.parametrize("ran_before", [True, False])
def test_the_prolog_still_stops_a_job(machine, typo, ran_before):
    if ran_before:
        assert machine.hook("prolog", job=1).returncode == 0
    append(machine, typo)
    machine.nvml("2.dbe=1")
    assert machine.hook("prolog", job=2).returncode == 1


@needs_slurm
def test_on_slurm_a_node_drains_and_returns_with_a_bad_config(site):
    site.n1.configure(dcgm={"hardware_drain": 0})
    append(site.n1, TYPO)
    site.n1.nvml("2.remap_pending=1")
    site.cluster.sbatch("true", "--gres=gpu:4", "-w", "n1")
    site.wait_for_reason("remap-pending GPU2")
    site.cluster.cancel_jobs()
    site.settle()
    site.n1.heal()
    site.n1.hook("periodic")
    site.wait_until_in_service()


def test_it_is_told_once_and_shown_until_it_is_corrected(machine, tmp_path):
    def run():
        machine.hook("periodic")
        machine.hook("prolog", job=1)
        wait_for(lambda: not workers_of(machine))
        node = json.loads(machine.cli("status", "--json", "--config", good).stdout)["nodes"][0]
        return node["status"], node["cause"], (tmp_path / "m.prom").read_text()

    (tmp_path / "fleet").mkdir()
    with Webhook() as webhook:
        paths = {"textfile": tmp_path / "m.prom", "fleet": tmp_path / "fleet"}
        machine.configure(notify={"webhook": webhook.address}, paths=paths)
        machine.configure(checks={"bad-config": "fail"}, policy={"mode": "observe"})
        good = tmp_path / "good.toml"
        good.write_text(machine.config_file.read_text())
        assert "gpuhealth_config_valid 1" in run()[2]
        assert (machine.state / "last-good-config.json").stat().st_mode & 0o777 == 0o600
        append(machine, TYPO)
        run()
        status, cause, metrics = run()
        assert (status, cause) == ("warn", "bad-config") and "gpuhealth_config_valid 0" in metrics
        assert len(webhook.texts) == 1
        assert "using the last good config" in webhook.texts[0]
        assert "did you mean limits.probe_seconds?" in webhook.texts[0]
        assert "bad-config" in machine.cli("status", "--own-report").stdout
        assert {machine.cli(name).returncode for name in ("check", "config", "status")} == {2}
        machine.configure()
        assert run()[:2] == ("ok", "")
        append(machine, TYPO)
        run()
        assert len(webhook.texts) == 2


def test_a_refused_value_is_not_shown(machine):
    machine.configure(notify={"command": f"curl {SECRET}"})
    assert "notify.command: expected a list" in in_use(machine).problem
    assert SECRET not in in_use(machine).problem


def test_the_last_good_config_comes_before_what_can_be_read(machine, store):
    machine.configure(checks={"acs": "off"}, policy={"mode": "observe"})
    good = store()
    machine.configure(checks={"acs": "of"}, policy={"mode": "enforce"})
    assert store()._replace(problem="") == good
    other = machine.root / "other.toml"
    other.write_text(machine.config_file.read_text())
    assert not working_settings(str(other), "n1").checks
    assert not working_settings(str(machine.config_file), "n2").checks


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("state =", "stat ="),
        ("state =", "state"),
        ('state = "/', 'state = "'),
        ('/state"', "/state"),
        ("[paths]", "[pahts]"),
        ("[paths]", "[paths"),
        ("[paths]", "[pa ths]"),
    ],
)
def test_a_typo_in_the_state_directory_still_finds_the_copy(machine, store, old, new):
    good = store()
    machine.config_file.write_text(machine.config_file.read_text().replace(old, new))
    assert in_use(machine).problem and in_use(machine)._replace(problem="") == good


@pytest.mark.parametrize(
    ("text", "observes"),
    [
        ('[policy]\nmode = "observe"' + TYPO, True),
        ('[policy]\nmode = "obsrve"', True),
        ('[policy]\nmode = "dry-run"', True),
        ('[policy]\nmode = "Observe"', True),
        ("[policy]\nmode = observe", True),
        ("[policy]\nmode = “observe”", True),
        ("[policy]\nmode: observe", True),
        ('[policy]\nmod = "observe"', True),
        ("[policy]\nobserve = true", True),
        ('[polcy]\nmode = "observe"', True),
        ('[policy] mode = "observe"', True),
        ('mode = "observe"', True),
        ('[policy]\nmode = "observe"\nmode = "enforce"', True),
        ('[nodes."n[1-4]"]\npolicy = { mode = "observe"', True),
        ('[nodes."n[1-".policy]\nmode = "observe"', True),
        ('[nodes.n[1-4].policy]\nmode = "observe"', True),
        ('[policy]\nmode = "enforce"\n[nodes.n1.policy]\nmode = "obsreve"', True),
        ('[policy]\nmode = "enforec"', False),
        ('[policy]\n# mode = "observe"\n[limits', False),
        ('[nodes.n2.policy]\nmode = "observe"\n[limits', False),
        ('[nodes.n2.policy]\nmode = "obsrve"', False),
        ('[nodes.n1.policy]\nmode = "enforce"\n[policy]\nmode = "observe"\n[limits', False),
        ('[notify]\ncommand = [\n  "/opt/observe",\n]\n[limits', False),
    ],
)
@pytest.mark.parametrize("ran_before", [True, False])
def test_it_never_enforces_where_the_file_may_ask_to_observe(
    machine, store, ran_before, text, observes
):
    if ran_before:
        store()
    append(machine, f"\n{text}\n")
    assert in_use(machine).problem and in_use(machine).observing == observes


def test_no_slip_of_one_key_ends_observe_mode():
    text = '[limits]\nfile_seconds = 4\n[nodes.n2.log]\ndebug = true\n[policy]\nmode = "observe"\n'
    for at in range(text.index("[policy"), len(text)):
        for slip in ["", *'x ="[].\n']:
            slipped = text[:at] + slip + text[at + 1 :]
            assert salvage(slipped, "n1", known_names).asks_to_observe, slipped


def test_without_a_copy_every_valid_setting_holds(machine):
    text = """
[checks]
mount = "warn"
acs = "off"
[scripts.mount]
seconds = 3
command = [
  "/bin/true",  # a comment
]
[nodes."n[1-2]".guard]
slow_c = 98
slower_c = 99
pause_c = 100
pause_all_c = 101
stop_c = 102
"""
    append(machine, text)
    good = load_settings(str(machine.config_file), "n1")
    append(machine, "[limits]\nprobe_seconds = 3 s\n")
    assert in_use(machine)._replace(problem="") == good


def test_a_file_that_cannot_be_read_observes(tmp_path):
    assert working_settings(str(tmp_path / "gone.toml"), "n1").observing


@pytest.mark.skipif(os.geteuid() != 0, reason="only root refuses such a file")
def test_nothing_is_taken_from_a_file_that_any_user_may_write(machine, store):
    machine.configure(notify={"command": ["/bin/true"]})
    machine.config_file.chmod(0o666)
    assert in_use(machine).observing and not in_use(machine).notify.command
    machine.config_file.chmod(0o644)
    good = store()
    machine.config_file.chmod(0o666)
    assert in_use(machine).problem and in_use(machine)._replace(problem="") == good


def test_the_guard_still_guards(tmp_path):
    node = Guarded(tmp_path / "n1", **QUICK)
    try:
        append(node, TYPO)
        work = node.gpu_work(1000)
        node.start_guard()
        node.zone(95)
        wait_for(lambda: is_paused(*work))
    finally:
        node.close()


def test_an_unchanged_file_is_not_parsed_again(machine):
    def imports():
        argv = [sys.executable, "-X", "importtime", "-m", "slurm_gpuhealth.hook", "prolog"]
        env = {**machine.env, "SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "0"}
        return subprocess.run(argv, env=env, capture_output=True, text=True).stderr

    machine.configure(checks={"acs": "off"})
    assert "checks.catalogue" in imports()
    again = imports()
    assert "checks.run" in again and "checks.catalogue" not in again and "toml" not in again
    machine.configure(checks={"acs": "warn"})
    assert in_use(machine).checks == {"acs": "warn"}
    machine.configure(checks={"acs": "off"})
    copy = machine.state / "last-good-config.json"
    copy.write_text(json.dumps(json.loads(copy.read_text()) | {"release": "0.0.1"}))
    assert "checks.catalogue" in imports()
