import threading
import time

from slurm_gpuhealth.config.schema import Config, Limits, Paths, SlurmAccess
from slurm_gpuhealth.fleet.load import load_fleet
from slurm_gpuhealth.fleet.status import lost_hours
from slurm_gpuhealth.model.clock import HOUR
from slurm_gpuhealth.model.report import Loss
from slurm_gpuhealth.state import reports
from tests.support.fleets import NOW, fleet_of, publish, report
from tests.support.machine import Machine
from tests.support.ssh import stand_in_ssh


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_slurm_is_asked_once_and_a_node_without_a_fresh_report_is_stale(machine, tmp_path):
    nodes = "".join(f"NodeName=n{n} \n   State=IDLE\n   BootTime=1\n\n" for n in range(1, 6))
    program(tmp_path / "scontrol", f"echo >> {tmp_path}/calls; printf '{nodes}'")
    now = time.time()
    folder = publish(
        machine, report("n1"), report("n2", at=now - HOUR), report("n3", at=now + HOUR)
    )
    (folder / "n4.json").write_text("{")
    config = Config(Paths(fleet=str(folder)), slurm=SlurmAccess("scontrol", str(tmp_path)))
    assert [(node.status, node.reason) for node in load_fleet(config).nodes] == [
        ("ok", ""),
        ("stale", "no report for 60 min"),
        ("stale", "its report is dated in the future; check the clocks"),
        ("stale", "no usable report: torn, or not JSON"),
        ("stale", "no report"),
    ]
    assert (tmp_path / "calls").read_text() == "\n"
    without_reports = load_fleet(config._replace(paths=Paths()), "n[5-6]")
    assert [node.status for node in without_reports.nodes] == ["ok", "stale"]


def test_a_directory_that_stops_answering_is_left(monkeypatch, tmp_path):
    released = threading.Event()

    def hanging(*_):
        yield report("n1")
        released.wait()

    monkeypatch.setattr(reports, "read_all", hanging)
    program(tmp_path / "scontrol", "exit 1")
    slurm = SlurmAccess("scontrol", str(tmp_path))
    fleet = load_fleet(Config(Paths(fleet="/hung"), limits=Limits(file_seconds=0.3), slurm=slurm))
    released.set()
    assert ([node.name for node in fleet.nodes], fleet.notes[-1]) == (
        ["n1"],
        "/hung: no answer in 0.3 s",
    )


def test_gpu_hours_lost():
    job = Loss(NOW - 12 * HOUR, NOW - 2 * HOUR, 16, job=7)
    fleet = fleet_of(
        [
            report("a", losses=(Loss(NOW - 30 * HOUR, NOW - 23 * HOUR, 8), job)),
            report("b", status="fail", out_since=NOW - 2 * HOUR, losses=(job,)),
        ]
    )
    assert lost_hours(fleet, NOW - 24 * HOUR) == (8 * 1 + 8 * 2, 16 * 10)


def test_live_asks_each_node_through_ssh(machine, tmp_path, monkeypatch):
    other = Machine(tmp_path / "n2", "n2")
    other.nvml("1.remap_pending=1")
    stand_in_ssh(tmp_path / "bin", monkeypatch, machine, other)
    seen = machine.json("status", "--live", "-w", "n[1-3]")
    assert [(node["status"], node["cause"]) for node in seen["nodes"]] == [
        ("ok", ""),
        ("fail", "remap-pending"),
        ("stale", "silent"),
    ]
    assert seen["skipped"] == [{"source": "n3", "why": "ssh: no route to n3"}]
    gpus = machine.json("inventory", "--live", "-w", "n2")["gpus"]
    assert [gpu["uuid"] for gpu in gpus] == [other.uuid(index) for index in range(4)]
