"""`gpuhealth job`, from the epilogs of simulated nodes."""

import json
import os
import re

import pytest

from slurm_gpuhealth.export.report import write_report
from slurm_gpuhealth.fleet.culprit import runs_of
from slurm_gpuhealth.fleet.job_text import headline
from slurm_gpuhealth.model.clock import DAY
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.report import JobEnd
from slurm_gpuhealth.model.slurm import JobId
from slurm_gpuhealth.state import fleet_history
from tests.support.cli import invoke
from tests.support.fleets import NOW, fault, fleet_of, publish, report

TIMEOUT = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
TYPO = "ModuleNotFoundError: No module named 'torhc'"
FULL = "OSError: [Errno 28] No space left on device"
UNPROVEN = "had a fault while it ran, not proven to have ended it"
XID_79 = "fell off the bus (Xid 79)"


def ask(machine, *words, status=0):
    result = invoke(["--config", str(machine.config_file), "job", *words])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in words else result.stdout or result.output


def xid_79(node):
    node.xid(79, 1, "GPU has fallen off the bus.")


def under(**settings):
    def happen(node):
        node.configure(**settings)
        xid_79(node)

    return happen


def silenced(node):
    node.cli("silence", "xid-79", "--for", "1h", "--why", "a test")
    xid_79(node)


@pytest.mark.parametrize(
    ("count", "happen", "output", "ending", "expected"),
    [
        (2, xid_79, TIMEOUT, {"status": 1}, f"n2 GPU1 failed first: {XID_79}"),
        (2, xid_79, "", {"signal": 15, "state": "CANCELLED"}, f"n2 GPU1 {UNPROVEN}: {XID_79}"),
        (1, xid_79, "", {"signal": 15, "state": "TIMEOUT"}, f"n1 GPU1 {UNPROVEN}: {XID_79}"),
        (2, xid_79, "", {}, f"n2 GPU1 {UNPROVEN}: {XID_79}"),
        (2, under(policy={"mode": "observe"}), "", {"status": 1}, "n2 GPU1 failed first"),
        (2, under(checks={"xid-79": "warn"}), "", {"status": 1}, f"n2 GPU1 {UNPROVEN}: {XID_79}"),
        (2, under(checks={"xid-79": "warn"}), ECC, {"status": 1}, f"n2 {UNPROVEN}"),
        (2, silenced, "", {"status": 1}, f"n2 GPU1 {UNPROVEN}: {XID_79}"),
        (2, xid_79, TYPO, {"status": 1}, "no node is to blame: application,*n2 also had a fault"),
        (2, id, ECC, {"status": 1}, "its output reports an error, but names no node: gpu_hardware"),
        (1, id, ECC, {"status": 1}, "n1 is named by the job's output"),
        (1, id, FULL, {"status": 1}, "no node is to blame: system_software"),
        (2, id, TIMEOUT, {"status": 1}, "the cause is not known: collective_timeout"),
        (1, id, "", {"status": 1, "state": "NODE_FAIL"}, "it ended early: scheduler, Slurm lost"),
    ],
)
def test_the_headline_agrees_with_the_cause(
    simulation, tmp_path, count, happen, output, ending, expected
):
    nodes = [simulation.node(name) for name in ("n1", "n2")[:count]]
    (tmp_path / "out").write_text(output + "\n")
    names = [node.name for node in nodes]
    job = simulation.slurm.start_job(*names, uid=os.getuid(), stdout=str(tmp_path / "out"))
    for node in nodes:
        node.configure(paths={"fleet": tmp_path / "fleet"}, policy={"requeue": False})
        assert node.prolog(job)
    simulation.clock.sleep(60)
    happen(nodes[-1])
    simulation.slurm.finish_job(job, **ending)
    for node in nodes:
        node.epilog(job, node_count=count)
        with node.context() as context:
            write_report(context)
    said = ask(nodes[0], str(job))
    assert re.search(": " + ".*".join(map(re.escape, expected.split("*"))), said, re.S), said
    assert "n2 only followed" not in said


def test_a_report_of_the_first_release_shows_an_unproven_fault_too():
    cancelled = JobEnd(7, NOW, "gpu_hardware", XID_79, started_at=NOW - 99, named=True)
    for found in (
        report("a", jobs=(cancelled._replace(fault_time=NOW - 9),)),
        report("a", jobs=(cancelled,), faults=(fault("a", 9),)),
    ):
        assert headline(*runs_of(fleet_of([found]), 7)) == f"a {UNPROVEN}: {XID_79}"


def end(job, category="application", cause="a bug", time=NOW - 200 * DAY, **detail):
    return Event(
        time, "job", category, cause, job, 1000, detail={"started_at": time - 60, **detail}
    )


def broke(job, **detail):
    return end(job, "gpu_hardware", XID_79, proven=True, advice="Run it again.", **detail)


def remember(machine, **events):
    """Give these nodes a history, and reports that have dropped all of it."""
    directory = publish(machine, *map(report, events))
    for node, own in events.items():
        fleet_history.append(str(directory), node, own, NOW)
    return directory


def test_a_job_is_remembered_after_its_reports_have_dropped_it(machine):
    drain = Event(NOW - 200 * DAY - 1, "action", "drain", "it is drained")
    directory = remember(
        machine,
        a=[end(8, "collective_timeout", "timed out", node_count=2), end(80), end(81)],
        b=[drain, broke(8, node_count=2), *(end(job) for job in range(100, 200))],
        c=[end(8, "none", "ended", NOW - 199 * DAY, attempt=2)],
    )
    (directory / "b.json").unlink()
    summary = ask(machine, "8", "--json")
    assert (summary["culprit"], summary["advice"]) == ("b", "Run it again.")
    assert [len(run["nodes"]) for run in summary["attempts"]] == [2, 1]
    assert "drain" in [entry["what"] for entry in summary["timeline"]]


def test_a_verdict_outlasts_forty_other_failures(simulation, tmp_path):
    node = simulation.node()
    node.configure(paths={"fleet": tmp_path / "fleet"})
    job = simulation.slurm.start_job("n1", uid=os.getuid(), array_id=900, array_task=0)
    simulation.slurm.finish_job(job, signal=11)
    node.epilog(job)
    with node.context() as context:
        context.record(*(end(100 + n, time=simulation.clock.time() + n) for n in range(40)))
        write_report(context)
    assert "crashed" not in (tmp_path / "fleet/n1.json").read_text()
    assert "no node is to blame: application, the program crashed" in ask(node, "900_0")


def test_a_foreign_line_is_named_and_the_rest_is_shown(machine):
    remember(
        machine, a=[broke(8), end(8, time=NOW, het_leader="x"), end(8, time=NOW + 1, advice=1)]
    )
    summary = ask(machine, "8", "--json")
    file = str(machine.root / "fleet/.history/a.jobs.jsonl")
    assert (summary["culprit"], [each["source"] for each in summary["skipped"]]) == ("a", [file])


def test_an_array_and_its_tasks(machine):
    remember(
        machine,
        a=[end(raw, array_id=8, array_task=task) for raw, task in ((20, 0), (22, 2), (23, 3))],
        b=[broke(21, array_id=8, array_task=1), end(31, array_id=9, array_task=1)],
        c=[end(21, "none", "ended", NOW - 199 * DAY, attempt=2)],
    )
    for name in ("8_1", "8_1.batch", "21", "8"):
        summary = ask(machine, name, "--json")
        assert [summary[key] for key in ("job", "id", "culprit")] == [21, "8_1", "b"]
        assert len(summary["attempts"]) == 2
    assert ask(machine, "8").splitlines()[:3] == [
        "Array 8: its nodes know of 4 tasks.",
        f"  8_1: b failed first: {XID_79}",
        "  8_[0,2-3]: no node is to blame: application, a bug",
    ]
    assert "only by its JobIDRaw" in ask(machine, "8_4", status=2)
    assert "job 8+1: no node" in ask(machine, "8+1", status=2)


def test_a_component_is_not_cleared_of_another_ones_fault(machine):
    waited = {"category": "collective_timeout", "cause": "timed out"}
    remember(
        machine,
        a=[end(8, **waited, het_leader=8), end(10, **waited, het_leader=8), end(30), end(31)],
        b=[broke(9, het_leader=8)],
    )
    for name in ("8", "8+0", "8+2", "10"):
        assert ask(machine, name).startswith("Job 8, on 2 nodes: b failed first"), name
    for name in ("8+1", "9"):
        assert ask(machine, name).startswith("Job 8+1, on 1 node: b failed first"), name
    assert "no node's report lists it" in ask(machine, "30+1", status=2)


@pytest.mark.parametrize("text", ["0", "8_", "8_[1-3]", "8_1+1", "٨", "8" * 11, "x"])
def test_what_is_no_job_id(text):
    with pytest.raises(ValueError, match="like 8, 8_1"):
        JobId.parse(text)
