import pytest

from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.report import Skipped
from slurm_gpuhealth.state import fleet_history
from slurm_gpuhealth.state.fleet_history import NodeHistory

FAULT = Event(100, "fault", "xid-79", "fell off the bus \u00e9", gpu=1)
FAILED = Event(101, "job", "application", "a traceback", job=7, detail={"attempt": 2})


def read(directory, **options):
    return list(fleet_history.read_all(str(directory), **options))


def test_events_come_back_once_and_without_users_output(tmp_path):
    private = FAILED._replace(detail={**FAILED.detail, "evidence": ["SECRET"], "line": "SECRET"})
    for _ in range(2):
        fleet_history.append(str(tmp_path), "n1.a", [private, FAULT], 200)
    assert read(tmp_path) == [NodeHistory("n1.a", 100, [FAULT, FAILED])]
    assert read(tmp_path, containing=b'"job":7,')[0].events == [FAILED]
    assert read(tmp_path, nodes=["n2"]) == []


def test_a_torn_line_is_named_and_costs_no_other(tmp_path):
    fleet_history.append(str(tmp_path), "n1", [FAULT], 200)
    path = tmp_path / ".history/n1.faults.jsonl"
    path.write_bytes(path.read_bytes() + b'{"time":1')
    fleet_history.append(str(tmp_path), "n1", [FAULT._replace(time=150)], 200)
    skipped, history = read(tmp_path)
    assert skipped == Skipped(str(path), "1 of its lines, torn or foreign")
    assert [event.time for event in history.events] == [100, 150]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "torn"),
        ('{"format":"x"}', "not a gpuhealth history"),
        ('{"format":"gpuhealth-history","version":2}', "from a newer"),
        ('{"format":"gpuhealth-history","version":1,"node":"n2"}', "another node"),
    ],
)
def test_a_foreign_file_is_named(tmp_path, text, why):
    (tmp_path / ".history").mkdir()
    (tmp_path / ".history/n1.faults.jsonl").write_text(text)
    (skipped,) = read(tmp_path)
    assert why in skipped.why


def test_many_jobs_push_out_only_older_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(fleet_history, "MAX_BYTES", 2000)
    fleet_history.append(str(tmp_path), "n1", [FAULT, FAILED], 200)
    for number in range(200, 400):
        fleet_history.append(str(tmp_path), "n1", [Event(number, "job", "none", "", number)], 500)
    (history,) = read(tmp_path)
    assert (history.since, history.events[:2], history.events[-1].job) == (
        100,
        [FAULT, FAILED],
        399,
    )
    assert 10 < len(history.events) < 40
