"""For the fuzzer: read each kind of file of the fleet directory, and use what it holds."""

import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path

from slurm_gpuhealth.export import fleet_copy
from slurm_gpuhealth.export.report_past import Week, with_events, with_older_events
from slurm_gpuhealth.fleet.events import _past, report_events
from slurm_gpuhealth.fleet.incidents import incidents
from slurm_gpuhealth.fleet.lemons import find_lemons
from slurm_gpuhealth.fleet.losses import open_drain
from slurm_gpuhealth.fleet.outages import past_of_history, past_of_report
from slurm_gpuhealth.fleet.outliers import find_outliers
from slurm_gpuhealth.fleet.requests import Addressed, silences_of
from slurm_gpuhealth.fleet.status import grouped, lost_hours
from slurm_gpuhealth.model import report as rows
from slurm_gpuhealth.model.codec import decode, encode
from slurm_gpuhealth.model.drain import DrainRecord
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.finding import Finding, ReportFinding
from slurm_gpuhealth.model.request import Answer, Request, Taken
from slurm_gpuhealth.model.state import PersistentState
from slurm_gpuhealth.node.timeline import timeline
from slurm_gpuhealth.slurm.hostlist import expand
from slurm_gpuhealth.state import fleet_history, reports, requests
from tests.support.fleets import NOW, fault, fleet_of, report

_DIRECTORY = tempfile.mkdtemp(prefix="gpuhealth-fuzz-")
atexit.register(shutil.rmtree, _DIRECTORY)
_OTHERS = [report(f"n{number}") for number in range(2, 6)]
_FLEET = fleet_of(_OTHERS)


def _document(module, **values):
    return json.dumps({"format": module.FORMAT, "version": module.VERSION, **values})


def _place(path, *names):
    target = Path(_DIRECTORY, *names)
    target.parent.mkdir(exist_ok=True)
    shutil.copyfile(path, target)
    os.chmod(target, 0o644)


def _unless_skipped(found):
    if isinstance(found, rows.Skipped):
        raise GpuHealthError(found.why)
    return found


def read_report(path):
    _place(path, "n1.json")
    found = _unless_skipped(*reports.read_all(_DIRECTORY, ["n1"]))
    fleet = fleet_of([found, *_OTHERS])
    past_of_report(fleet.nodes[0], found, open_drain(fleet.nodes[0], fleet))
    find_lemons(fleet, {}), incidents(fleet, {}, 0), find_outliers([found, *_OTHERS])
    grouped(fleet.nodes), lost_hours(fleet, 0), silences_of(fleet, [])
    timeline(_past(report_events(found), found), None, 7, 100)


def read_history(path):
    _place(path, fleet_history.FOLDER, "n1.faults.jsonl")
    events = _unless_skipped([*fleet_history.read_all(_DIRECTORY, ["n1"])][-1]).events
    past_of_history(_FLEET.nodes[0], events, None, 8)
    timeline(_past(events, None), None, 7, 100)
    for end in with_older_events(_OTHERS[0], events).jobs:
        decode(rows.JobEnd, end._asdict())
    # A diskless node takes these events back, and must still write a report that opens.
    reports.decode_report(reports.encode_report(with_events(_OTHERS[0], (), events, True, NOW)[0]))


def read_request(path):
    _place(path, requests.REQUESTS, "1.json")
    request = _unless_skipped(requests.read(_DIRECTORY, requests.REQUESTS, "1")).request
    request.is_in_force(NOW)
    silences_of(_FLEET, [Addressed(request, frozenset(expand(request.nodes)))])


def read_state(path):
    _place(path, fleet_copy.FOLDER, "n1.json")
    copy, _ = fleet_copy._read(_DIRECTORY, "n1")
    if copy is None:
        raise GpuHealthError("skipped")
    decode(fleet_copy.Copy, json.loads(json.dumps(encode(copy))))
    with_events(_OTHERS[0], copy.weeks, _EVENTS, False, NOW)


_REQUEST = Request("silence", "n[1-3]", NOW - 9, NOW + 60, "root", "why", "acs", 1, {"n1": "r"})
_JOB = {"started_at": NOW - 900, "gpus": [0, 1], "node_count": 2, "attempt": 1, "proven": True}
_JOB |= {"fault_time": NOW - 90, "witnessed": True, "advice": "wait", "account": "vision"}
_JOB |= {"array_id": 6, "array_task": 1, "het_leader": 5, "exit_code": "1:0"}
_EVENTS = [
    Event(NOW - 90, "fault", "xid-79", "it broke", gpu=0, detail={"category": "gpu_hardware"}),
    Event(NOW - 89, "action", "drain", "gpuhealth: xid-79 GPU0 it broke"),
    Event(NOW - 85, "action", "job-fault", "", 7, detail={"started_at": NOW - 900, "gpus_lost": 4}),
    Event(NOW - 80, "job", "gpu_hardware", "it broke", 7, 1000, 0, detail=_JOB),
    Event(NOW - 70, "dcgm", "pass", "", 7, detail={"level": 3, "gpus": [0]}),
    Event(NOW - 10, "action", "resume", "it passed", detail={"out_seconds": 79}),
]
_REPORT = report("n1", status="fail", cause="xid-79", reason="gpuhealth: xid-79", out_since=NOW - 9)
_REPORT = with_events(_REPORT._replace(gpus=_REPORT.gpus[:2]), (), _EVENTS, False, NOW)[0]._replace(
    release="0.2.0",
    faults=(fault("n1", 9000), fault("n1", 90)),
    open_jobs=(rows.OpenJob(8, NOW - 5, False, 60, True, "11 12"),),
    temperatures=(rows.TemperaturePoint(NOW - 60, 70),),
    load=(rows.LoadSample(NOW - 60, 8, 1400, 0, 600, "power"),),
    findings=(ReportFinding("xid-79", "fail", 0, "it broke", "reset it", "165"),),
    plan=(rows.PlanStep("reset", "reset GPU0"),),
    silences=(_REQUEST.silence,),
    answers=(Answer("1", "done", "it passed"),),
)
_COPY = fleet_copy.Copy(
    "5f",
    weeks=(Week(NOW // 604_800, {"n1-0 bus0": 2.5}, 3, 1),),
    record=DrainRecord((Finding("xid-79", "fail", 0, "it broke", "reset it"),), NOW - 90),
    persistent=PersistentState(silences=(_REQUEST.silence,)),
    requests=Taken((Answer("1", "done"),), _REQUEST),
)

REPORT = reports.encode_report(_REPORT).decode()
HISTORY = "\n".join(
    [_document(fleet_history, node="n1", since=NOW - 9000)]
    + [json.dumps(fleet_history._public(event)) for event in _EVENTS]
)
REQUEST = _document(requests, **encode(_REQUEST._replace(id="1")))
STATE = _document(fleet_copy, **encode(_COPY))
