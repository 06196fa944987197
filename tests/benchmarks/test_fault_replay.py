import json
import subprocess
import sys

import pytest

from benchmarks import fault_replay as replay
from slurm_gpuhealth.config.schema import Breaker, Recovery
from slurm_gpuhealth.model.clock import DAY
from tests.support.shared_data import DATA, needs_data

END = ("last", 100, 100)


@pytest.fixture
def trace_of(tmp_path):
    """Each fault is a node, its first and last day, and perhaps a description."""

    def read(*faults, size=10):
        records = [
            {
                "node_id": node,
                "event_time": day,
                "event_type": kind,
                "fault_type": {"Class": " gpu", "Desc": "".join(words)},
            }
            for node, start, end, *words in faults
            for day, kind in ((start, "fault_start"), (end, "fault_end"))
        ]
        (tmp_path / "trace.json").write_text(json.dumps(records))
        return replay.read_trace(str(tmp_path / "trace.json"), size)

    return read


def run(*arguments):
    argv = [sys.executable, replay.__file__, *arguments]
    return subprocess.run(argv, capture_output=True, text=True)


def test_faults_that_overlap_are_one(trace_of):
    outages = trace_of(("a", 1, 3), ("a", 2, 5), ("a", 6, 6)).outages
    assert {each.part for each in outages} == {"GPU"}
    assert [(each.start / DAY, each.end / DAY) for each in outages] == [(1, 5), (6, 6)]


def test_a_quarantine_avoids_what_falls_in_it_and_costs_the_days_in_service(trace_of):
    faults = [("a", day, day + 1) for day in (0, 2, 4, 6, 20, 90)]
    trace = trace_of(*faults, END)
    # Held from day 5 to 8, and down on one of those days anyway. A repaired node skips day 20 too.
    assert replay.quarantines(trace, Recovery(), 3) == (1, 1, 2, 2, 2)
    assert replay.quarantines(trace, Recovery(repeat_days=3), 3).begun == 0


def test_the_breaker_trips_on_a_burst_and_holds_only_the_degraded(trace_of):
    burst = [(f"n{each}", 1 + each / 1000, 2) for each in range(6)]
    faults = (*burst, ("slow", 1.01, 2, "NIC Link Speed low"), ("later", 1.5, 2))
    assert replay.trips(trace_of(*faults), Breaker()) == (1, 2, 1)
    assert replay.trips(trace_of(*faults, size=400), Breaker()) == (0, 0, 0)


def test_probation_counts_faults_and_days_at_risk(trace_of):
    trace = trace_of(("a", 0, 1), ("a", 1.5, 2), END)
    assert replay.probation(trace, 0, 24) == (1, 1.5)
    assert replay.probation(trace, 24, 48) == (0, 1)


def test_the_script_prints_its_tables(trace_of, tmp_path):
    trace_of(*[("a", day, day + 1) for day in (0, 2, 4, 6)], END)
    assert "| 3 in 30 days | 3 | 1 | 1 | 2 | 2.0 | 1 | 2 |" in run(tmp_path / "trace.json").stdout


@pytest.mark.parametrize("text", ["", "[]", "[{}]", '{"a": 1}'])
def test_a_bad_trace_is_one_line(tmp_path, text):
    (tmp_path / "bad.json").write_text(text)
    result = run(tmp_path / "bad.json")
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


@needs_data
def test_the_docs_tables_are_what_the_script_prints(pytestconfig):
    printed = run(DATA / "faults/fault_trace.json").stdout.splitlines()
    text = (pytestconfig.rootpath / "docs/performance.md").read_text()
    page = text.partition("## The defaults for recovery")[2].splitlines()
    rows = [line for line in page if line.startswith("| ") and line[2].isdigit()]
    assert rows
    assert [row for row in rows if row not in printed] == []
