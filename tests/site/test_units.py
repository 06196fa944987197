"""Our units as `gpuhealth install` writes them, enabled as the docs say, under real systemd."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.on_slurm.test_prolog import nodes_that_ran, run_job
from tests.support.dcgmi import FakeDcgmi
from tests.support.guarded import QUICK, Guarded, is_paused, is_running, state_of
from tests.support.machine import wait_for
from tests.support.nvidia_smi import FakeNvidiaSmi
from tests.support.site import workers_of
from tests.thermal.test_service import all_is_back

UNITS = Path("/etc/systemd/system")
AGENT, GUARD, CAP = (f"gpuhealth-{name}.service" for name in ("agent", "guard", "clock-cap"))
PERIODIC, TIMER = "gpuhealth-periodic.service", "gpuhealth-periodic.timer"


def systemctl(*words, check=True):
    done = subprocess.run(["systemctl", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stderr
    return done.stdout.strip()


def show(unit, name):
    return systemctl("show", "--value", f"--property={name}", unit)


def main_pid(unit):
    return int(show(unit, "MainPID"))


def journal(*matches):
    argv = ["journalctl", "--quiet", "--output=cat", *matches]
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout


def drop_in(unit, name, text):
    (UNITS / f"{unit}.d").mkdir(exist_ok=True)
    (UNITS / f"{unit}.d/{name}.conf").write_text(text)
    systemctl("daemon-reload")


@pytest.fixture
def install(tmp_path):
    """Installs for a machine, and returns the folder of its units."""

    def install_for(machine):
        machine.configure(paths={"syslog": "/dev/log"})
        done = machine.cli("install", "--prefix", tmp_path / "opt")
        assert done.returncode == 0, done.stderr
        # install itself must pass on the config, slurm.conf and the driver's libraries.
        written = ("GPUHEALTH_CONFIG", "SLURM_CONF", "LD_LIBRARY_PATH")
        lines = [f"Environment={k}={v}\n" for k, v in machine.env.items() if k not in written]
        drop_in("gpuhealth-.service", "stand-ins", "".join(["[Service]\n", *lines]))
        return tmp_path / "opt/etc/systemd"

    yield install_for
    print(journal("--unit=gpuhealth-*", "--lines=40"))
    systemctl("stop", "gpuhealth-*")
    for path in sorted(UNITS.rglob("gpuhealth-*")):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    systemctl("daemon-reload")
    systemctl("reset-failed")


def doctor(machine, check):
    (result,) = (each for each in machine.json("doctor")["checks"] if each["check"] == check)
    return result


def wait_for_agent(site):
    wait_for(lambda: doctor(site.n1, "agent")["status"] == "ok", what="the agent")


@pytest.fixture
def agent(site, install):
    systemctl("enable", "--now", install(site.n1) / AGENT)
    wait_for_agent(site)


def hold_a_reset(site):
    """Plant a fault whose reset waits for release()."""
    site.n1.configure(recovery={"reset": True})
    FakeDcgmi(site.n1.root)
    site.n1.nvml("2.remap_pending=1")
    return FakeNvidiaSmi(site.n1, ["2.remap_pending=0"], held=True)


def test_the_agent_drains_for_the_kernel_log_and_says_so_once_in_the_journal(site, agent):
    site.n1.xid(79, 3, "GPU has fallen off the bus.")
    site.wait_for_reason("xid-79 GPU3")
    since = f"_SYSTEMD_INVOCATION_ID={show(AGENT, 'InvocationID')}"
    wait_for(lambda: "xid-79" in journal("--identifier=gpuhealth", since))
    assert journal(since).count("agent: listening") == 1
    assert doctor(site.n1, "periodic")["message"] == "the agent runs it"


def test_slurms_prolog_runs_in_the_agents_cgroup(site, agent):
    seen = site.n1.root / "cgroup"
    command = ["/bin/sh", "-c", f"cat /proc/self/cgroup > {seen}"]
    site.n1.configure(scripts={"where": {"command": command, "hooks": ["prolog"]}})
    assert nodes_that_ran(site, run_job(site, "--gres=gpu:4", "-w", "n1")) == ["n1"]
    assert f"/system.slice/{AGENT}" in seen.read_text()


def test_a_killed_agent_comes_back_however_often(site, agent):
    drop_in(AGENT, "quick", "[Service]\nRestartSec=10ms\n")
    for _ in range(7):  # systemd's own limit is five starts in ten seconds
        pid = main_pid(AGENT)
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: main_pid(AGENT) not in (0, pid))  # noqa: B023
    wait_for_agent(site)


def test_a_stopped_agent_has_not_failed_and_doctor_misses_it(site, agent):
    systemctl("stop", AGENT)
    assert (show(AGENT, "ActiveState"), show(AGENT, "Result")) == ("inactive", "success")
    assert doctor(site.n1, "agent")["status"] == "warn"
    site.n1.nvml("2.width=8")
    assert nodes_that_ran(site, run_job(site, "--gres=gpu:4")) == ["n2"]


@pytest.mark.parametrize("verb", ["restart", "stop"])
def test_a_reset_outlives_the_agent(site, install, verb):
    smi = hold_a_reset(site)
    systemctl("enable", "--now", install(site.n1) / AGENT)
    wait_for(lambda: smi.calls, what="the reset")
    workers = workers_of(site.n1, "worker")
    systemctl(verb, AGENT)
    assert workers and is_running(*workers)
    smi.release()
    site.wait_until_in_service()
    assert smi.calls == ["--gpu-reset -i 2"]


def test_the_timer_checks_again_and_again_and_a_reset_outlives_its_run(site, install):
    units = install(site.n1)
    quick = "OnBootSec=1s\nOnUnitActiveSec=2s\nRandomizedDelaySec=0\nAccuracySec=100ms\n"
    drop_in(TIMER, "quick", f"[Timer]\n{quick}")
    systemctl("link", units / PERIODIC)
    systemctl("enable", "--now", units / TIMER)
    wait_for((site.n1.state / "look.json").exists, what="the first run")
    assert doctor(site.n1, "periodic")["message"] == "a systemd timer runs it"
    smi = hold_a_reset(site)
    wait_for(lambda: smi.calls, what="the reset")
    assert "remap-pending GPU2" in site.reason()
    workers, run = workers_of(site.n1, "worker"), show(PERIODIC, "InvocationID")
    wait_for(lambda: show(PERIODIC, "InvocationID") not in (run, ""), what="another run")
    assert workers and is_running(*workers)
    smi.release()
    site.wait_until_in_service()
    assert show(PERIODIC, "Result") == "success"


def test_a_reset_stops_and_starts_only_the_services_that_ran(site):
    for unit in ("exporter", "idle"):
        Path(f"/run/systemd/system/{unit}.service").write_text("[Service]\nExecStart=sleep 600\n")
    needs_it = "[Unit]\nRequires=exporter.service\n[Service]\nExecStart=sleep 600\n"
    Path("/run/systemd/system/reader.service").write_text(needs_it)
    systemctl("daemon-reload")
    systemctl("start", "reader")
    smi = hold_a_reset(site)
    stop = {"stop_for_reset": ["exporter", "idle", "absent"]}
    site.n1.configure(recovery=stop, paths={"systemctl": "systemctl"})
    site.n1.hook("periodic")
    wait_for(lambda: smi.calls, what="the reset")
    assert [show(unit, "ActiveState") for unit in ("exporter", "reader")] == ["inactive", "active"]
    smi.release()
    site.wait_until_in_service()
    assert [show(unit, "ActiveState") for unit in ("exporter", "idle")] == ["active", "inactive"]
    systemctl("stop", "exporter")


def test_doctors_fix_for_the_boot_order_works_on_debians_slurmd_unit(site):
    site.n1.configure(paths={"systemctl": "systemctl"})
    unit = UNITS / "nvidia-fabricmanager.service"
    unit.write_text("[Service]\nExecStart=true\n[Install]\nWantedBy=multi-user.target\n")
    systemctl("enable", unit.name)
    try:
        assert f"After={unit.name}" in doctor(site.n1, "boot-order")["fix"]
        drop_in("slurmd.service", "order", f"[Unit]\nAfter={unit.name}\n")
        assert doctor(site.n1, "boot-order")["status"] == "ok"
    finally:
        systemctl("disable", unit.name)


@pytest.fixture
def gb10(tmp_path):
    node = Guarded(tmp_path / "gb10", **QUICK)
    yield node
    node.close()


@pytest.fixture
def paused_work(gb10, install):
    work = gb10.gpu_work(100, 200)
    units = install(gb10)
    drop_in(GUARD, "quick", "[Service]\nWatchdogSec=15\n")
    systemctl("enable", "--now", units / GUARD)
    gb10.zone(96)
    wait_for(lambda: is_paused(*work) and gb10.locked_mhz)
    return work


def test_a_stopped_guard_gives_all_back(gb10, paused_work):
    systemctl("stop", GUARD)
    assert all_is_back(gb10, paused_work)
    assert (show(GUARD, "ActiveState"), show(GUARD, "Result")) == ("inactive", "success")


def test_systemd_undoes_the_work_of_a_guard_that_died_with_its_watchdog(gb10, paused_work):
    drop_in(GUARD, "stay-down", "[Service]\nRestart=no\n")
    pids = Path(f"/sys/fs/cgroup{show(GUARD, 'ControlGroup')}/cgroup.procs").read_text().split()
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another die
        subprocess.run(["kill", f"-{number}", *pids], check=False)
    wait_for(lambda: all_is_back(gb10, paused_work))


def test_a_guard_that_runs_is_left_and_one_that_hangs_is_replaced(gb10, paused_work):
    pid, ping = main_pid(GUARD), show(GUARD, "WatchdogTimestampMonotonic")
    wait_for(lambda: show(GUARD, "WatchdogTimestampMonotonic") != ping, what="a ping")
    assert show(GUARD, "NRestarts") == "0"
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: state_of(pid) == "T")
    gb10.zone(50)
    wait_for(lambda: all_is_back(gb10, paused_work))
    wait_for(lambda: main_pid(GUARD) not in (0, pid), what="a new guard")
    gb10.zone(96)
    wait_for(lambda: is_paused(*paused_work))


def test_the_clock_cap_waits_for_a_late_driver_and_the_guard_does_not(gb10, install):
    units = install(gb10)
    drop_in(CAP, "quick", "[Service]\nRestartSec=3\n")
    gb10.nvml("init=!9")
    systemctl("enable", units / CAP, units / GUARD)
    systemctl("start", CAP, GUARD, check=False)
    assert (show(GUARD, "ActiveState"), gb10.locked_mhz) == ("active", 0)
    gb10.nvml("init=0")
    wait_for(lambda: show(CAP, "ActiveState") == "active")
    assert gb10.locked_mhz == 2000


def test_all_units_boot_with_slurmd_in_no_ordering_cycle(gb10, install):
    units = install(gb10)
    systemctl("link", units / PERIODIC)
    systemctl("enable", *(units / name for name in (AGENT, GUARD, CAP, TIMER)))
    assert {GUARD, CAP} <= set(show("slurmd.service", "After").split())
    assert AGENT in show("slurmd.service", "Before").split()
    systemctl("start", "multi-user.target", "timers.target")
    assert systemctl("is-active", AGENT, GUARD, CAP, TIMER).split() == ["active"] * 4
