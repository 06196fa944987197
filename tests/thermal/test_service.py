"""The real guard, over stand-in sensors, with real child processes."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from slurm_gpuhealth.node.busy import guard_must_wait
from slurm_gpuhealth.state.files import RESETTING
from slurm_gpuhealth.thermal.reader import SensorReader
from tests.support.cluster import needs_slurm
from tests.support.guarded import (
    CPU_KHZ,
    QUICK,
    Guarded,
    children_of,
    guard_findings,
    is_paused,
    is_running,
    state_of,
)
from tests.support.machine import wait_for

H100 = "NVIDIA H100 80GB HBM3"


def checks(node):
    return {finding.check: finding for finding in guard_findings(node.context())}


def throttled(node):
    """Returns the work, once it is paused and every limit is in force."""
    work = node.gpu_work(100, 200)
    node.start_guard()
    node.zone(96)
    wait_for(lambda: is_paused(*work) and node.locked_mhz and 0 < node.cpu_khz < CPU_KHZ)
    return work


def all_is_back(node, work):
    return is_running(*work) and not node.locked_mhz and node.cpu_khz == CPU_KHZ


def test_stages_up_and_down(guarded):
    node = guarded()
    light, heavy = node.gpu_work(100, 9000)
    bystander = node.spawn()
    node.start_guard()
    node.zone(88.9)
    node.let_cycles_pass()
    assert not node.locked_mhz

    node.zone(89)
    wait_for(lambda: node.locked_mhz == 1952)
    node.nvml("celsius=92")  # a GPU counts as a zone does
    wait_for(lambda: node.locked_mhz == 1502)
    assert is_running(light, heavy) and node.cpu_khz == CPU_KHZ

    node.nvml("celsius=40")
    node.zone(94)
    wait_for(lambda: is_paused(heavy) and node.cpu_khz == CPU_KHZ // 2)
    for celsius in (93.9, 94, 92, 94.1, 91.5):  # each for longer than resume_seconds
        node.zone(celsius)
        node.let_cycles_pass(8)
        assert is_paused(heavy) and is_running(light)

    node.zone(96)
    wait_for(lambda: is_paused(light, heavy))
    node.zone(92)
    wait_for(lambda: is_running(light))
    assert is_paused(heavy) and is_running(bystander)
    assert "node-hot" in checks(node)

    node.zone(60)
    wait_for(lambda: all_is_back(node, [light, heavy]) and not checks(node))
    wait_for(lambda: len(node.events("job-continue")) == 2)
    lost = {e.detail["pids"][0]: e.detail["paused_seconds"] for e in node.events("job-continue")}
    assert lost[heavy.pid] > lost[light.pid] + 1
    wait_for(lambda: len(node.events("job-pause")) == 2)
    wait_for(lambda: not (node.state / "guard-undo.json").exists())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_whatever_ends_the_guard_undoes_its_work(guarded, number):
    node = guarded()
    work = throttled(node)
    helpers = children_of(node.guard.pid)
    if number == signal.SIGKILL:
        node.config_file.write_text(node.config_file.read_text() + "[broken")
    os.killpg(node.guard.pid, number)
    assert node.guard.wait(40) == (-number if number == signal.SIGKILL else 0)
    wait_for(lambda: all_is_back(node, work))
    wait_for(lambda: all(state_of(pid) in "XZ" for pid in helpers), what="its helpers to end")


def test_a_record_that_cannot_be_stored_still_reaches_the_watchdog(guarded):
    node = guarded()
    (node.state / "guard-undo.json/in-the-way").mkdir(parents=True)
    work = throttled(node)
    node.stop_guard(signal.SIGKILL)
    wait_for(lambda: all_is_back(node, work))


@pytest.mark.parametrize("successor", ["undo", "guard"])
def test_the_stored_record_serves_when_the_watchdog_dies_too(guarded, successor):
    node = guarded()
    work = throttled(node)
    node.guard.send_signal(signal.SIGSTOP)
    wait_for(lambda: is_paused(node.guard))
    for pid in children_of(node.guard.pid):
        os.kill(pid, signal.SIGKILL)
    node.stop_guard(signal.SIGKILL)
    node.zone(50)
    assert is_paused(*work)
    if successor == "undo":
        assert node.cli("guard", "--undo").returncode == 0
    else:
        node.start_guard()
    wait_for(lambda: all_is_back(node, work) and not (node.state / "guard-undo.json").exists())


def test_stop_hold_and_lift_without_slurm(guarded):
    node = guarded(stop_seconds=0.5, hold_minutes=0.01, hold_mean_minutes=0.01)
    notices = node.root / "notices"
    node.configure(notify={"command": ["/bin/sh", "-c", f"cat >> {notices}"]})
    (work,) = node.gpu_work(100)
    node.start_guard()
    node.zone(97)
    assert work.wait(40) == -signal.SIGTERM
    hold = wait_for(lambda: checks(node).get("thermal-hold"))
    assert (hold.severity, hold.repair_action, hold.observable) == ("fail", "wait", True)

    node.memory(1000)
    node.zone(50)
    node.let_cycles_pass(25)
    assert {"thermal-hold", "memory-low"} <= checks(node).keys()
    node.memory(50_000)
    wait_for(lambda: not checks(node))
    wait_for(lambda: notices.exists() and "the hold is lifted" in notices.read_text())
    wait_for(lambda: "was stopped with acpitz:0 at 97 C; check the cooling" in notices.read_text())


def test_work_that_ignores_sigterm_is_killed(guarded):
    node = guarded(stop_seconds=0.2)
    deaf = node.spawn("sh", "-c", "trap '' TERM; echo; exec sleep 600", stdout=subprocess.PIPE)
    with deaf.stdout:
        deaf.stdout.readline()
    bystander = node.spawn()
    node.nvml(f"processes={deaf.pid}:10")
    node.zone(97)
    node.start_guard()
    assert deaf.wait(40) == -signal.SIGKILL and is_running(bystander)


@needs_slurm
def test_a_stop_drains_the_node_and_the_hold_lifts_by_itself(site, tmp_path):
    times = {"stop_seconds": 0.2, "hold_minutes": 0.01, "hold_mean_minutes": 0.01}
    node = Guarded(tmp_path / "hot", gpus=4, model=H100, profile="gb10", **QUICK, **times)
    node.more_env = {**site.n1.more_env, "PATH": os.environ["PATH"]}
    try:
        node.start_guard()
        node.zone(98)
        assert site.wait_for_reason("gpuhealth: thermal-hold GPU work was stopped")
        node.zone(50)
        site.wait_until_in_service()
    finally:
        node.close()


def test_children_and_device_holders_are_work_and_daemons_are_not(guarded):
    node = guarded()
    parent = node.spawn("sh", "-c", "sleep 600 & echo $!; wait", stdout=subprocess.PIPE)
    with parent.stdout:
        child = int(parent.stdout.readline())
    node.show(child)
    node.write("dev/nvidia0", "", under=node.root)
    shutil.copy(shutil.which("sleep"), node.root / "nv-hostengine")
    with open(node.root / "dev/nvidia0") as device:
        holder = node.spawn(stdin=device)
        daemon = node.spawn(node.root / "nv-hostengine", "600", stdin=device)
    # Whatever service this test runs under, the holder is a user's.
    (node.proc / str(holder.pid)).unlink()
    (node.proc / str(holder.pid)).mkdir()
    for name in ("stat", "status", "fd"):
        (node.proc / str(holder.pid) / name).symlink_to(f"/proc/{holder.pid}/{name}")
    suspended = node.spawn()
    suspended.send_signal(signal.SIGSTOP)
    wait_for(lambda: is_paused(suspended))
    node.nvml(f"processes={parent.pid}:10,{suspended.pid}:10")
    node.start_guard()
    node.zone(96)
    wait_for(lambda: is_paused(parent, child, holder))
    assert is_running(daemon)
    node.stop_guard()
    assert is_running(parent, child, holder) and is_paused(suspended)


def test_the_busiest_job_is_the_heaviest(guarded):
    node = guarded()
    busy, large = node.gpu_work(100, 50_000)
    node.nvml(f"process_utilisation={busy.pid}:90,{large.pid}:2")
    node.start_guard()
    node.let_cycles_pass(2)
    node.zone(94)
    wait_for(lambda: is_paused(busy))
    assert is_running(large)


def test_a_hung_driver_does_not_blind_it(guarded):
    node = guarded()
    node.configure(limits={"probe_seconds": 1})
    work = node.gpu_work(100)
    node.start_guard()
    node.let_cycles_pass(2)
    node.nvml("celsius=!hang")
    assert "NVML gives no answer" in wait_for(lambda: checks(node).get("sensor-bad")).message
    node.zone(96)
    wait_for(lambda: is_paused(*work))
    node.nvml("celsius=40")
    node.zone(40)
    wait_for(lambda: all_is_back(node, work))
    node.let_cycles_pass(2)


def test_it_closes_nvml_for_a_reset_and_then_sets_the_cap_again(guarded):
    node = guarded()
    assert node.cli("clock-cap").returncode == 0
    guard = node.start_guard()

    def holds_nvml():
        maps = (Path(f"/proc/{pid}/maps") for pid in (guard.pid, *children_of(guard.pid)))
        try:
            return any("libnvidia-ml" in each.read_text() for each in maps)
        except OSError:
            return True  # one has just ended; look again

    node.let_cycles_pass(1)
    assert holds_nvml()
    state = node.context().state
    with state.lock("worker"):
        state.set_flag(RESETTING)
        node.wait_for_cycles(2)
        wait_for(lambda: not holds_nvml())
        node.nvml("0.locked_mhz=0")
        state.clear_flag(RESETTING)
    wait_for(lambda: node.locked_mhz == 2000)

    node.zone(89)
    wait_for(lambda: node.locked_mhz == 1700)
    node.stop_guard(signal.SIGKILL)
    wait_for(lambda: node.locked_mhz == 2000)


def test_a_flag_file_that_a_dead_reset_left_does_not_blind_it(guarded):
    node = guarded()
    node.context().state.set_flag(RESETTING)
    os.utime(node.state / RESETTING, (0, time.time() - 3600))
    work = node.gpu_work(100)
    node.nvml("celsius=96")
    node.start_guard()
    wait_for(lambda: is_paused(*work) and node.locked_mhz)
    node.stop_guard()
    wait_for(lambda: all_is_back(node, work))


@pytest.mark.parametrize(
    ("alive", "minutes", "waits"), [(True, 1, True), (False, 1, False), (True, 60, False)]
)
def test_it_waits_for_no_reset_that_is_dead_or_hung(guarded, alive, minutes, waits):
    node = guarded()
    context = node.context()
    context.state.set_flag(RESETTING)
    os.utime(node.state / RESETTING, (0, time.time() - 60 * minutes))
    with context.state.lock("worker" if alive else "periodic"):
        assert guard_must_wait(context) is waits


def test_the_first_sample_waits_for_no_driver(guarded):
    node = guarded(interval_seconds=10)
    waits = []
    sensors = SensorReader(node.context())
    sensors.feed.wait = waits.append
    sensors.next_reading()
    assert waits[0] < 1


def test_a_python_without_memfd_still_has_a_watchdog(guarded):
    node = guarded()
    node.write("sitecustomize.py", "import os\ndel os.memfd_create", under=node.root / "python")
    paths = (str(node.root / "python"), os.environ.get("PYTHONPATH"))
    node.more_env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    (node.state / "guard-undo.json/in-the-way").mkdir(parents=True)
    work = throttled(node)
    node.stop_guard(signal.SIGKILL)
    wait_for(lambda: all_is_back(node, work))


def test_undo_without_the_right_to_the_lock_is_refused(guarded):
    node = guarded()
    node.write("guard.lock", "", under=node.state)
    (node.state / "guard.lock").chmod(0o666)  # refused to root too
    refused = node.cli("guard", "--undo")
    assert refused.returncode == 2 and "run this as root" in refused.stderr


def test_absurd_sensors_are_reported_and_trigger_nothing(guarded):
    node = guarded()
    work = node.gpu_work(100)
    node.zone(255)
    node.zone(-273, number=1)
    node.write("class/thermal/thermal_zone2/type", "wifi")
    node.nvml("celsius=255")
    node.start_guard()
    node.let_cycles_pass()
    assert all_is_back(node, work)
    assert checks(node).keys() == {"sensor-bad"}
    assert checks(node)["sensor-bad"].message == (
        "left out: GPU0 reads 255 C, acpitz:0 reads 255 C, acpitz:1 reads -273 C,"
        " wifi:2 cannot be read"
    )


@pytest.mark.parametrize("model, mode", [("NVIDIA GB10", "observe"), (H100, "enforce")])
def test_observe_mode_and_other_models_change_nothing(guarded, model, mode):
    node = guarded(model=model, stop_seconds=0.1)
    node.configure(policy={"mode": mode})
    work = node.gpu_work(100)
    node.zone(99)
    node.start_guard()
    node.let_cycles_pass(10)
    assert all_is_back(node, work) and node.nvml_value("0.locked_mhz") is None
    assert "node-hot" in checks(node)
    assert ("as if: pid" in node.said) == (mode == "observe")
    assert not (node.state / "case.json").exists()


def test_limits_leave_an_h100_at_full_load_alone(guarded):
    node = guarded(model=H100, profile="limits")
    work = node.gpu_work(100)
    node.nvml("celsius=87", "margin=0")
    node.start_guard()
    node.let_cycles_pass()
    assert all_is_back(node, work) and not checks(node)
    node.nvml("margin=-6", "celsius=93")
    wait_for(lambda: is_paused(*work))


def test_a_power_cut_is_reported_after_the_next_boot(guarded):
    node = guarded()
    node.kernel_says(*(f"NVRM: Out of memory [NV_ERR_NO_MEMORY] at {n}" for n in range(4400)))
    node.nvml("celsius=88")
    node.start_guard()
    node.let_cycles_pass(2)
    node.wait_for_errands()
    node.zone(97.4)
    node.let_cycles_pass(2)
    node.wait_for_errands()
    node.stop_guard(signal.SIGKILL)
    with open(node.state / "blackbox", "ab") as box:
        box.write(b"1 0badc0de [17000")
    node.reboot()
    node.zone(40)
    node.start_guard()

    boot = wait_for(lambda: [e for e in node.events("power-cut") if e.kind == "boot"])[0]
    assert "likely heat; last seen: acpitz:0 at 97.4 C, GPU0 at 88 C" in boot.message
    assert "no clue: it came 4,400 times" in boot.message
    assert "4,400" in node.cli("blackbox").stdout.splitlines()[-1]

    node.let_cycles_pass(2)
    node.wait_for_errands()
    node.stop_guard()
    node.reboot()
    assert node.json("blackbox")["last_boot"]["ending"] == "clean"
