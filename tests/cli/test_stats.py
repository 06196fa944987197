"""`gpuhealth stats` on planted histories, whose figures are worked out by hand."""

import csv
import io
import json
import os
import re
import time
from datetime import datetime
from itertools import chain

import pytest
from click.testing import CliRunner

from slurm_gpuhealth.cli.main import gpuhealth
from slurm_gpuhealth.demo.fleet import simulate_fleet
from slurm_gpuhealth.export.report_past import window_start, with_events
from slurm_gpuhealth.model.clock import DAY, HOUR
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.report import Loss
from slurm_gpuhealth.state import fleet_history, reports
from tests.support.fleets import report

JUNE = datetime(2025, 6, 1).timestamp()  # 30 days, in which no zone changes its clocks
IN_JUNE = ("--since", "2025-06-01", "--until", "2025-06-30")
NOBODY = 987_654
HELD = "needs-person"


def day(number):
    return JUNE + number * DAY


def drain(start, hours, check="xid-79", gpus=(0,), action="drain"):
    """With no hours, the drain is still open."""
    events = [Event(start, "fault", check, "it broke", gpu=gpu) for gpu in gpus]
    events.append(Event(start + 2, "action", action, f"gpuhealth: {check} GPU0 it broke; reboot"))
    if hours:
        detail = {"out_seconds": hours * HOUR}
        events.append(Event(start + hours * HOUR, "action", "resume", "back", detail=detail))
    return events


def job(number, end, hours, uid=0, **detail):
    detail = {"proven": True, "started_at": hours and end - hours * HOUR, "attempt": 1, **detail}
    return [Event(end, "job", "gpu_hardware", "it broke", number, uid, detail=detail)]


class Planted:
    def __init__(self, root):
        self.folder, self.config, self.slurm = root / "fleet", root / "config", root / "scontrol"
        self.config.write_text(
            f'[paths]\nfleet = "{self.folder}"\n[slurm]\nbackend = "scontrol"\nbin_dir = "{root}"\n'
        )
        self.states = {}

    def node(self, name, *events, joined=JUNE - 100 * DAY, state="IDLE", at=None, **changes):
        fleet_history.append(str(self.folder), name, list(chain(*events)), joined)
        own = report(name, at=at or time.time(), **changes)
        reports.write(str(self.folder), name, reports.encode_report(own))
        self.states |= {name: state} if state else {}

    def run(self, *words, status=0):
        nodes = (f"NodeName={n} \n   BootTime=1\n   State={s}\n\n" for n, s in self.states.items())
        self.slurm.write_text(f"#!/bin/sh\nprintf '{''.join(nodes)}'\n")
        self.slurm.chmod(0o755)
        words = ["--config", str(self.config), "stats", *words]
        result = CliRunner().invoke(gpuhealth, words, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    def json(self, *words):
        output = self.run(*words, "--json")
        return json.loads(output[output.index("{\n") :])


@pytest.fixture
def fleet(tmp_path):
    return Planted(tmp_path)


@pytest.fixture
def june(fleet):
    """120 node-days, 5 faults and 120 node-hours out."""
    fleet.node(
        "a",
        drain(day(-1), 36),  # May's fault, with 12 hours and its repair in June
        job(1, day(-1), 50),
        drain(day(10), 6, gpus=(0, 1, 2)),
        job(2, day(10) + 60, 10, node_count=4, account="vision"),
        drain(day(29.5), 100, "xid-48"),  # 12 hours in June, and repaired in July
    )
    fleet.node(
        "b",
        drain(day(10) + 5, 12),
        job(2, day(10) + 65, 10, node_count=4, account="vision"),
        drain(day(15), 1, "fabric", (), "transient"),
        drain(day(16), 2, "diagnosing", (), "diagnose"),
        job(2, day(17), 2, attempt=2, node_count=4, account="vision"),
        drain(day(20), 3, "driver", ()),
    )
    fleet.node(
        "c",
        job(3, day(27), 5, NOBODY, gpus=[1, 2], account="=1+1"),
        drain(day(27), None, "remap-failed", action="rma"),
        state="DOWN+DRAIN",
        at=day(28),  # switched off since
        out_since=day(27),
    )
    fleet.node("joined", joined=day(20))
    fleet.node("left", at=day(20), state=None)
    fleet.node("later", drain(day(40), 5), joined=day(35))
    return fleet


def test_a_month(june):
    found = june.json(*IN_JUNE)
    assert dict(list(found.items())[:15]) == pytest.approx(
        {
            "since": JUNE,
            "until": day(30),
            "node_count": 5,
            "faults": 5,
            "node_days": 3 * 30 + 10 + 20,
            "faults_per_1000_node_days": 5000 / 120,
            "mtbf_hours": 576,
            "repairs": 4,
            "mttr_hours": (36 + 6 + 12 + 3) / 4,
            "unrepaired": 2,
            "availability": 1 - (12 + 6 + 12 + 12 + 1 + 2 + 3 + 72) / (120 * 24),
            "jobs_interrupted": 3,
            "gpu_hours_lost": 960 + 394,
            "gpu_hours_drained": 8 * 120,
            "gpu_hours_in_jobs": 32 * 10 + 32 * 2 + 2 * 5,
        },
        abs=1e-6,
    )
    assert [(row["cause"], row["faults"], row["gpu_hours_lost"]) for row in found["by_cause"]] == [
        ("remap-failed", 1, 8 * 72 + 10),
        ("xid-79", 2, 8 * 30 + 320),
        ("xid-48", 1, 96),
        ("gpu_hardware", 0, 64),
        ("driver", 1, 24),
        ("diagnosing", 0, 16),
        ("fabric", 0, 8),
    ]
    assert [tuple(row.values()) for row in found["by_user"]] == [
        ("root", 0, 2, 384),
        (str(NOBODY), NOBODY, 1, 10),
    ]
    assert found["notes"] == ["left: silent or retired, so counted until its last report"]


def test_periods_add_up_wherever_they_meet(june):
    whole = june.json(*IN_JUNE)
    for moment in (day(10), day(10) + 62, day(10.25), day(27)):
        first = june.json("--since", "2025-06-01", "--until", f"@{moment}")
        second = june.json("--since", f"@{moment}", "--until", "2025-06-30")
        for key in ("faults", "node_days", "repairs", "jobs_interrupted", "gpu_hours_lost"):
            assert first[key] + second[key] == pytest.approx(whole[key]), (moment, key)


def test_seconds_since_1970_are_not_read_as_a_date(june):
    assert june.json("--until", "1750051200")["until"] == 1750051200  # and not 1750-05-12


def test_the_text_and_the_csv(june):
    text = june.run(*IN_JUNE)
    assert text.startswith("2025-06-01T00:00:00 to 2025-07-01T00:00:00: 5 nodes, 120.0 node-days")
    for words in ("95.833%", "24 days", "over 4 repairs; 2 still out", "from only 5 faults"):
        assert words in text
    assert "\nNote: left: silent" in text
    assert "no repair has ended; 1 still out" in june.run(*IN_JUNE, "-w", "c")
    assert june.run(*IN_JUNE, "-w", "a,b,c", "--csv", "--by", "account").splitlines() == [
        "account,jobs_interrupted,gpu_hours_lost",
        "vision,2,384.0",
        "'=1+1,1,10.0",
    ]
    (row,) = csv.DictReader(io.StringIO(june.run(*IN_JUNE, "-w", "b", "--csv")))
    assert (row["until"], row["faults"], row["mtbf_hours"]) == ("2025-07-01T00:00:00", "2", "360.0")
    assert june.run(*IN_JUNE, "-w", "c", "--by", "job").splitlines()[-1].split() == [
        *("3", str(NOBODY), "=1+1", "c", "remap-failed", "2025-06-28T00:00:00", "2", "10.0")
    ]


def test_how_long_a_job_runs(june):
    """576 hours on one node are 9 on 64. Saves of 7.5 minutes are best 1.5 hours apart."""
    sizes = ("--job-nodes", "64", "--job-nodes", "100000")
    small, huge = june.json(*IN_JUNE, *sizes, "--save", "450s", "--restart", "15m")["run_lengths"]
    assert tuple(small.values()) == (64, 9, 1.5, pytest.approx((8 / 9) / (13 / 12)), False)
    assert huge["useful_share"] == 0


def test_with_no_fault_there_are_only_bounds(fleet):
    fleet.node("a")
    found = fleet.json(*IN_JUNE)
    assert [found[key] for key in ("faults", "mtbf_hours", "mttr_hours", "availability")] == [
        *(0, None, None, 1)
    ]
    assert [(row["mtbf_hours"], row["at_least"]) for row in found["run_lengths"]] == [(240, True)]
    assert "lower bounds" in fleet.run()
    assert fleet.json()["node_days"] == pytest.approx(30)
    assert fleet.json("--until", "2999-01-01")["node_days"] == pytest.approx(30)
    assert fleet.json("--until", "9999-12-31")["node_days"] == pytest.approx(30)
    before = ("--until", "2020-01-01")
    assert fleet.json(*before)["availability"] is None and "No node was" in fleet.run(*before)


@pytest.mark.parametrize(("hours", "has_rates"), [(0.1, False), (11.9, False), (12.1, True)])
def test_a_new_site_is_shown_no_rate(fleet, hours, has_rates):
    joined = round(time.time() - hours * HOUR)
    for name in "abc":
        fleet.node(name, drain(joined, 0.01), joined=joined)
    page = ["--config", str(fleet.config), "report", "--output=-"]
    for text in (fleet.run(), CliRunner().invoke(gpuhealth, page).output):
        assert ("1,000 node-days" in text, "Runs for" in text) == (has_rates, has_rates)
        assert bool(re.search(r"MTBF of a node[^-\d]*\d", text)) == has_rates
        assert ("too few to tell a rate" in text) != has_rates
    assert fleet.json()["mtbf_hours"] == pytest.approx(hours, abs=0.05)


def test_a_retired_node_keeps_its_past(fleet):
    fleet.node("deleted", drain(day(1), 2), state=None)
    (fleet.folder / "deleted.json").unlink()
    for path in fleet.folder.glob(".history/deleted.*"):
        os.utime(path, (day(5), day(5)))
    fleet.node("dead", drain(day(2), None), state=None, at=day(3), out_since=day(2))
    fleet.states["no-hooks"] = "IDLE"
    found = fleet.json(*IN_JUNE)
    assert (found["faults"], found["node_days"], found["gpu_hours_lost"]) == (2, 5 + 3, 8 * 26)
    assert found["notes"][-1] == "no-hooks: no report or history, so not counted"


def test_a_drain_that_only_slurm_knows_of(fleet):
    began = round(time.time() - HOUR)
    for name, reason in {"a": "gpuhealth: network it is slow; see", "b": "an upgrade"}.items():
        fleet.node(name, state=f"IDLE+DRAIN\n   Reason={reason} [root@{began}]", status="fail")
    (row,) = fleet.json()["by_cause"]
    assert (row["cause"], row["faults"], round(row["gpu_hours_lost"])) == ("network", 1, 8)


def test_a_resume_that_the_report_has_not_seen_counts_once(fleet):
    fleet.node("a", drain(day(1), 2), state="IDLE+DRAIN", out_since=day(1))
    assert fleet.json(*IN_JUNE)["gpu_hours_lost"] == 16


def test_a_drain_that_a_killed_hook_ended_twice_counts_once(fleet):
    events = drain(day(1), 2) + drain(day(1), 3)[-1:]
    fleet.node("a", events)
    found = fleet.json(*IN_JUNE)
    assert (found["repairs"], found["mttr_hours"], found["gpu_hours_lost"]) == (1, 3, 24)
    assert with_events(report("a"), (), events, False, day(2))[0].losses == (
        Loss(day(1), day(1) + 3 * HOUR, 8),
    )


@pytest.mark.parametrize(
    ("events", "faults"),
    [
        # Two GPUs under an admin's drain, and a third on the next day.
        (drain(day(1), None, gpus=(0, 1))[:2] + drain(day(2), None)[:1], 2),
        # The breaker undid the first drain, and let the fault drain the node a day later.
        (drain(day(1), None)[:1] + drain(day(2), 1, gpus=()), 1),
        (drain(day(1), 1, "driver", ()) + drain(day(2), 1, "driver", ()), 2),
        (drain(day(1), 1, "driver", ()) + drain(day(1) + HOUR + 9, 1, "fabric", ()), 2),
        # A fault that is found with a resume is dated just before its own drain's start.
        (drain(day(1), 24) + drain(day(2) - 0.02, None)[:1] + drain(day(2) - 0.01, 1, gpus=()), 2),
        # A fault stands through a resume, and another comes while the node is out again.
        (drain(day(1), 1) + drain(day(1) + HOUR + 9, 30, gpus=()) + drain(day(2), None)[:1], 1),
        # In maintenance a fault is no strike, so it becomes one later.
        (drain(day(1), 1, gpus=()) + drain(day(1) + HOUR + 9, 1), 1),
        (drain(day(1), 1) + drain(day(1) + HOUR + 9, 1), 2),
        # The first fault shows again once the second is repaired.
        (
            drain(day(1), 0.1, "driver", ())
            + drain(day(1) + 400, 0.1)
            + drain(day(1) + 800, 1, "driver", ()),
            2,
        ),
        # Observe mode records each of two standing faults daily.
        (
            [
                drain(day(number + late), None, check, (), "would-drain")[0]
                for number in range(1, 8)
                for check, late in (("pcie-width", 0), ("remap-pending", 0.3))
            ],
            2,
        ),
        # Slurm left the node DOWN after a wait, and after a diagnostic that an admin approved.
        (
            drain(day(1), 2, "fabric", (), "transient")
            + drain(day(1) + 9, None, "fabric", (), HELD),
            0,
        ),
        (drain(day(1), 2, "diagnosing", ()), 0),
        (drain(day(1), 2, "network", (), HELD), 1),
        (drain(day(1), None, "fabric", (), HELD), 0),
    ],
)
def test_what_is_one_fault(fleet, events, faults):
    fleet.node("a", events)
    assert fleet.json(*IN_JUNE)["faults"] == faults


def test_a_new_fault_is_not_put_down_to_the_old_one_that_the_reason_names(fleet):
    again = day(1) + HOUR + 9
    new = drain(again + 2, None, "xid-48")[:1]
    fleet.node("a", drain(day(1), 1), drain(again, 1, gpus=()), new)
    causes = fleet.json(*IN_JUNE)["by_cause"]
    assert {row["cause"]: row["faults"] for row in causes} == {"xid-79": 1, "xid-48": 1}


def test_a_run_whose_start_one_node_missed_counts_once(fleet):
    fleet.node("a", job(1, day(1), 2), job(2, day(2), None), job(1, day(9), None))
    fleet.node("b", job(1, day(1) + 5, None), job(2, day(2) + 5, None))
    assert [row["gpu_hours_lost"] for row in fleet.json(*IN_JUNE)["by_job"]] == [16, 0, 0]


def test_a_node_without_a_history_counts_for_the_weeks_of_its_report(fleet):
    fleet.node("a")
    (fleet.folder / ".history/a.faults.jsonl").unlink()
    days = (time.time() - window_start(time.time())) / DAY
    assert fleet.json("--since", "52w")["node_days"] == pytest.approx(days, abs=0.01)


@pytest.mark.parametrize(
    "line",
    [
        b'{"time":17',
        b"\xff\x00[]",
        b"[1]",
        b"7",
        b'{"time":1749000000,"kind":"fault","name":7,"message":"","gpu":0}',
        b'{"time":NaN,"kind":"fault","name":"x","message":""}',
        *(
            b'{"time":1749000000,"kind":"action","name":"resume","message":"","detail":%s}' % detail
            for detail in (b"[]", b'{"out_seconds":"1"}', b'{"out_seconds":NaN}')
        ),
        b'{"time":1749000000,"kind":"job","name":"x","message":"","job":1,'
        b'"detail":{"proven":true,"started_at":1748000000,"node_count":-5}}',
    ],
)
def test_a_bad_line_is_named_and_the_rest_counts(fleet, line):
    fleet.node("a", drain(day(1), 2))
    with open(fleet.folder / ".history/a.faults.jsonl", "ab") as file:
        file.write(line + b"\n")
    found = fleet.json(*IN_JUNE)
    assert (found["faults"], found["gpu_hours_lost"]) == (1, 16)
    assert [os.path.basename(each["source"]) for each in found["skipped"]] == ["a.faults.jsonl"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--since", "2025-07-01", "--until", "2025-06-01"), "before both --until and now"),
        (("--since", "2999-01-01"), "before both --until and now"),
        (("--since", "999999w"), "after 1970"),
        (("--until", "2025-06-31"), "give 2026-03-01"),
        (("--csv", "--json"), "give one of"),
        (("--save", "0s"), "more than 0"),
        (("--job-nodes", "0"), "--job-nodes"),
        (("-w", "other"), "no report of other"),
    ],
)
def test_bad_input(fleet, words, message):
    fleet.node("a")
    assert message in fleet.run(*words, status=2)


def test_no_directory_is_not_taken_for_no_faults(fleet):
    assert "No such file" in fleet.run(status=2)
    fleet.config.write_text("")
    assert "set paths.fleet" in fleet.run(status=2)


def test_the_demos_histories_agree_with_its_reports(tmp_path):
    config = simulate_fleet(str(tmp_path), 96)
    stats, status = (
        json.loads(
            CliRunner().invoke(gpuhealth, ["--config", config, name, "--since=9w", "--json"]).output
        )
        for name in ("stats", "status")
    )
    assert not any("no history" in note for note in stats["notes"])
    assert stats["gpu_hours_lost"] == pytest.approx(sum(status["gpu_hours_lost"].values()), abs=0.5)
