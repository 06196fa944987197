import json

import pytest

from slurm_gpuhealth.kernel import storms
from slurm_gpuhealth.kernel.events import root_cause
from tests.support.kernel_lines import SAMPLES, xid
from tests.support.saved_logs import events_in_file
from tests.support.shared_data import DATA, expectations, needs_data


def drains(events):
    return any(event.effect == "drain" for event in events)


@pytest.mark.parametrize(
    "prefix",
    ["[{0:5}.000001] ", "4,{0},{0}000,-;", "2025-03-04T10:02:11.{0:06}Z n1 kernel: ", ""],
)
def test_folding_a_storm_changes_no_event(tmp_path, monkeypatch, prefix):
    texts = [text for text, *_ in SAMPLES if "\n" not in text]
    texts += [xid(code, address=f"000{n}:1{n}:00") for code in (13, 48) for n in range(3)]
    lines = [
        prefix.format(step) + text.replace("4711", str(1000 + step)) + "\n"
        for step in range(100, 140)
        for text in texts
    ]
    (tmp_path / "log").write_text("".join(lines))
    folded = events_in_file(str(tmp_path / "log"))
    monkeypatch.setattr(storms, "STORM_LINES", len(lines))
    assert folded == events_in_file(str(tmp_path / "log"))
    assert sum(event.repeats for event in folded) == len(lines)


@needs_data
@pytest.mark.parametrize(("path", "expected"), expectations("kernel"))
def test_published_logs(path, expected):
    events = events_in_file(str(path))
    assert drains(events) == expected.startswith("drain")
    assert any(event.effect == "warn" for event in events) == expected.startswith("warn")


@needs_data
@pytest.mark.parametrize(
    "path", sorted(DATA.glob("failures/*/kernel.log")), ids=lambda p: p.parent.name
)
def test_failed_jobs(path):
    case = json.loads(path.with_name("case.json").read_text())
    events = events_in_file(str(path))
    cause = root_cause(events)
    assert case["drain"] in (None, drains(events))
    assert sorted({event.code for event in events if event.kind == "xid"}) == case["xids"]
    assert (cause.category if cause else "none") in [case["category"], *case["also_ok"]]
