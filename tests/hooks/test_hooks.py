"""The hooks as whole processes, with no Slurm behind them."""

import os
import re
import socket

import pytest

FAILED = {"SLURM_JOB_EXIT_CODE2": "1:0"}


@pytest.fixture
def slurm_calls(machine):
    """Make Slurm's programs log each call, and fail as if the controller were down."""
    log = machine.root / "slurm.log"
    log.touch()
    for name in ("scontrol", "squeue"):
        program = machine.root / name
        program.write_text(
            f"#!/bin/sh\necho {name} $* >> {log}\necho Unable to contact slurm >&2; exit 1\n"
        )
        program.chmod(0o755)
    machine.configure(slurm={"bin_dir": machine.root, "backend": "scontrol"})
    return lambda: log.read_text().splitlines()


@pytest.fixture
def syslog(machine):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.bind(str(machine.root / "syslog"))
        server.setblocking(False)

        def lines():
            try:
                return [server.recv(4096).decode(), *lines()]
            except BlockingIOError:
                return []

        yield lines


def test_a_healthy_job_costs_no_slurm_call_and_no_heavy_import(machine, slurm_calls, syslog):
    machine.hook("prolog", job=1)
    for hook in ("prolog", "epilog"):
        result = machine.hook(hook, job=2, PYTHONPROFILEIMPORTTIME=1, GPUHEALTH_NO_AGENT=1)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert (result.returncode, "slurm_gpuhealth.node.evaluate" in imported) == (0, True)
        assert not imported & {
            "click",
            "pyslurm",
            "rich",
            "sqlite3",
            "dataclasses",
            "subprocess",
            "ClusterShell",
        }
    assert slurm_calls() == []
    assert [line.partition(": ")[2] for line in syslog()[1:]] == [
        "prolog: job 2 starts; the node is healthy",
        "epilog: job 2 ended, and nothing was found",
    ]


def test_a_failed_job_costs_one_query(machine, slurm_calls):
    machine.hook("prolog", job=1)
    assert machine.hook("epilog", job=1, **FAILED).returncode == 0
    assert len(slurm_calls()) == 1


def test_a_fault_stops_the_job_though_slurm_is_silent(machine, slurm_calls):
    machine.nvml("2.remap_pending=1")
    assert [machine.hook("prolog", job=1, gpus=gpus).returncode for gpus in ("2", "0,1", "")] == [
        1,
        0,
        0,
    ]
    assert machine.hook("epilog", job=1).returncode == machine.hook("periodic").returncode == 0


def test_a_call_for_a_reboot_stops_jobs_on_every_gpu(machine, slurm_calls):
    machine.nvml("2.recovery=2")
    assert machine.hook("prolog", job=1, gpus="0").returncode == 1


def test_observe_mode_logs_one_line_and_changes_nothing(machine, slurm_calls, syslog):
    machine.configure(policy={"mode": "observe"})
    machine.nvml("2.remap_pending=1")
    assert machine.hook("prolog", job=1).returncode == 0
    (line,) = syslog()
    assert (
        "job 1 would be stopped; observe mode, would drain: gpuhealth: remap-pending GPU2" in line
    )
    assert slurm_calls() == []
    machine.hook("periodic")
    names = [event["name"] for event in machine.json("history")["events"]]
    assert names == ["would-drain", "would-stop"]


def test_lines_from_before_the_first_run_only_warn_and_those_of_a_new_boot_count(
    machine, slurm_calls
):
    machine.xid(79, 1)
    assert machine.json("check")["status"] == "warn"
    assert [machine.hook("prolog", job=job).returncode for job in (1, 2)] == [0, 0]
    machine.reboot()
    machine.xid(79, 1)
    assert machine.json("check")["reason"].startswith("gpuhealth: xid-79 GPU1")
    assert machine.hook("prolog", job=3).returncode == 1


def test_a_line_that_a_program_wrote_or_a_site_turned_off_stops_no_job(machine, slurm_calls):
    machine.configure(checks={"xid-62": "warn"})
    machine.hook("prolog", job=1)
    machine.kernel_says("NVRM: Xid (PCI:0000:18:00): 79, GPU has fallen off the bus.", priority=12)
    machine.xid(62, 0)
    machine.xid(13, 0)
    assert machine.hook("prolog", job=2).returncode == 0


def test_one_jobs_kernel_events_are_not_anothers(machine, slurm_calls):
    for job in (1, 2):
        machine.hook("prolog", job=job, gpus=str(job))
    machine.xid(31, 1, "pid=9, name=python, MMU Fault")
    machine.nvml("1.replays=150")
    for job in (2, 1):
        machine.hook("epilog", job=job, gpus=str(job), **FAILED)
    second, first = machine.json("history")["events"]
    assert (first["name"], first["detail"]["grew"]) == (
        "application",
        {"GPU1": {"pcie_replays": 30}},
    )
    assert (second["name"], second["detail"]["grew"]) == ("unknown", {})
    kinds = [event["kind"] for event in machine.json("timeline", "--job", 1)["events"]]
    assert kinds == ["scheduler", "kernel", "counter", "scheduler", "job"]


def test_an_unusable_baseline_is_logged_and_the_other_checks_still_run(machine, slurm_calls):
    machine.configure(paths={"baseline": machine.root / "none.json"})
    healthy = machine.hook("prolog", job=1)
    assert (healthy.returncode, "none.json" in healthy.stderr) == (0, True)
    machine.nvml("0.dbe=1")
    assert machine.hook("prolog", job=2).returncode == 1


def test_a_stalled_syslog_holds_no_job(machine, syslog):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client, pytest.raises(BlockingIOError):
        client.setblocking(False)
        while True:
            client.sendto(b"x", str(machine.root / "syslog"))
    assert machine.hook("prolog", job=1).returncode == 0


def test_xid_63_drains_only_where_mig_hides_the_pending_remap(machine, slurm_calls):
    machine.hook("prolog", job=1)
    machine.xid(63, 0)
    assert machine.hook("prolog", job=2).returncode == 0
    machine.nvml("0.mig=1", "0.mig_instances=1", "0.remap_pending=!3")
    machine.xid(63, 0)
    assert machine.hook("prolog", job=3).returncode == 1


def test_an_epilog_that_is_told_no_gpus_goes_by_its_prolog(machine, slurm_calls):
    machine.hook("prolog", job=1, gpus="2")
    machine.hook("epilog", job=1, gpus="")
    assert [event["detail"]["gpus"] for event in machine.json("history")["events"]] == [[2]]


def test_an_epilog_that_alone_is_told_the_gpus_still_blames_them(machine, slurm_calls):
    machine.hook("periodic")
    machine.hook("prolog", job=1, gpus="")
    machine.xid(95, 2)
    machine.hook("epilog", job=1, gpus="2", **FAILED)
    (job,) = (event for event in machine.json("history")["events"] if event["kind"] == "job")
    assert (job["gpu"], job["detail"]["proven"]) == (2, True)


def test_a_job_without_gpus_on_a_healthy_busy_node_costs_no_slurm_call(machine, slurm_calls):
    machine.hook("prolog", job=1, gpus="2")
    assert (machine.hook("prolog", job=2, gpus="").returncode, slurm_calls()) == (0, [])


def test_a_node_long_without_gpu_jobs_is_not_checked_for_a_job_without(machine, slurm_calls):
    for hook in ("prolog", "epilog"):
        machine.hook(hook, job=1)
    os.utime(machine.state / "gpu-job-ended", (1, 1))
    machine.nvml("0.remap_pending=1")
    assert (machine.hook("prolog", job=2, gpus="").returncode, slurm_calls()) == (0, [])
    machine.nvml("0.remap_pending=0")
    machine.hook("epilog", job=3)
    machine.nvml("0.remap_pending=1")
    assert machine.hook("prolog", job=4, gpus="").returncode == 0
    assert [call.split()[0] for call in slurm_calls()] == ["squeue"]


def test_the_debug_log_gives_the_time_of_each_part(machine):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind(str(machine.root / "syslog"))
        syslog.settimeout(5)
        machine.hook("prolog", job=6)
        machine.configure(log={"debug": True})
        machine.hook("prolog", job=7)
        *plain, debug = (syslog.recv(4096).decode() for _ in range(3))
    assert all("the node is healthy" in line for line in plain) and debug.startswith("<31>")
    times = {part.strip(): float(ms) for part, ms in re.findall(r"([a-z ]+) ([\d.]+) ms", debug)}
    total = times.pop("total")
    assert {"start", "collect", "checks", "kernel log"} < times.keys()
    assert sum(times.values()) == pytest.approx(total, abs=1)
