"""Simulate twelve weeks of a cluster: its jobs, random faults and some injected ones.

The real checks and classifier word the faults and the verdicts.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Optional

from slurm_gpuhealth.checks.overrides import Overrides
from slurm_gpuhealth.checks.registry import CheckInput
from slurm_gpuhealth.checks.run import run_checks
from slurm_gpuhealth.classify.run import ExitInfo, classify_job, load_signatures
from slurm_gpuhealth.config.schema import Config, Policy, Recovery
from slurm_gpuhealth.demo.node import simulated_node, with_gpu
from slurm_gpuhealth.export import report_past
from slurm_gpuhealth.export.report import with_health, with_temperatures
from slurm_gpuhealth.kernel.events import kernel_events
from slurm_gpuhealth.model.clock import DAY, HOUR, MINUTE
from slurm_gpuhealth.model.drain import DrainRecord
from slurm_gpuhealth.model.event import Event
from slurm_gpuhealth.model.finding import CheckReport, Finding, HealthReport, reason_for
from slurm_gpuhealth.model.kernel import KernelEvent, KernelRecord
from slurm_gpuhealth.model.report import Report, TemperaturePoint
from slurm_gpuhealth.model.snapshot import Driver, Snapshot
from slurm_gpuhealth.model.verdict import Verdict
from slurm_gpuhealth.node.drain_rules import needing_person
from slurm_gpuhealth.node.kernel_events import findings_in
from slurm_gpuhealth.node.limits import REBOOTING

GPUS = 8
TIMEOUT = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8812)"
OWN_FAILURE = "Traceback (most recent call last):\nKeyError: 'lr'"

_NODE = simulated_node(gpu_count=GPUS)
_READINGS: dict[str, dict[str, Any]] = {
    "remap-pending": {"memory": {"remap_pending": True}},
    "hw-slowdown": {"slowdowns": ("hw-thermal",), "thermal": {"gpu_c": 89}},
    "pcie-width": {"pcie": {"width": 8}},
    "power-limit": {"thermal": {"power_limit_w": 500}},
}
_XID_TEXTS = {
    "xid-48": "An uncorrectable double bit error (DBE) has been detected on GPU",
    "xid-74": "NVLink: fatal error detected on link 4",
    "xid-79": "GPU has fallen off the bus.",
    "xid-119": "Timeout after 6s of waiting for RPC response from GPU GSP!",
}


BIG_JOB = 4242
BAD_DRIVER = "575.51.03"
RACK_SIZE = 16
FEWEST_NODES = 6 * RACK_SIZE
STALE_MINUTES = 7 * 24 * 60

_SPAN = 83 * DAY
_FAULTS_A_NODE = 0.3  # in the whole span
_RANDOM_FAULTS = ("xid-79", "xid-48", "remap-pending", "xid-74")
_RECOVERY = Recovery(reset=True, reboot=True)


class Simulation:
    def __init__(self, count: int, seed: int, now: float) -> None:
        self._random, self._now = random.Random(seed), now
        self.names, self.start = _names(count), now - _SPAN
        self.racks = {
            f"rack{start // RACK_SIZE + 1:02}": self.names[start : start + RACK_SIZE]
            for start in range(0, count, RACK_SIZE)
        }
        self._events: dict[str, list[Event]] = {name: [] for name in self.names}
        self._drains: dict[str, DrainRecord] = {}
        self._injected = False
        self._next_job = 10_000
        self._busy = {name: self._random.uniform(0.3, 0.95) for name in self.names}
        for rack in self.racks.values():
            self._run_jobs(rack)
        weights = list(self._busy.values())
        for name in self._random.choices(self.names, weights, k=round(count * _FAULTS_A_NODE)):
            check, gpu = self._random.choice(_RANDOM_FAULTS), self._random.randrange(GPUS)
            self._fault(name, gpu, check, self._random.uniform(HOUR, _SPAN))

    @staticmethod
    def canaries_and_good(count: int) -> tuple[list[str], list[str]]:
        names = _names(count)
        return names[4:8] + names[20:24], names[8:16]

    def inject_faults(self) -> None:
        """Add the demo's faults, by position, so that a fleet of any size has them all."""
        self._injected, names, rng = True, self.names, self._random
        for name in self.racks["rack03"][:13]:
            ago = 3 * HOUR + rng.uniform(0, 8 * MINUTE)
            self._drains[name] = self._fault(name, rng.randrange(GPUS), "hw-slowdown", ago, True)
        for number, name in enumerate(self.canaries_and_good(len(names))[0][:-1]):
            gpu, stays_drained = rng.randrange(GPUS), number % 2 == 1
            drain = self._fault(name, gpu, "xid-119", (2 + 2.5 * number) * HOUR, stays_drained)
            if stays_drained:
                self._drains[name] = needing_person(drain, "a reboot did not repair it")
        moved_uuid = simulated_node(names[28], GPUS).gpus[5].uuid
        for days in (70, 58, 47):
            self._fault(names[1], 2, "xid-48", days * DAY, uuid=moved_uuid)
        for days in (31, 17, 6):
            self._fault(names[28], 5, "xid-48", days * DAY)
        for number, days in enumerate((75, 66, 52, 40, 22, 13, 4)):
            uuid = f"GPU-simulated-returned-{number // 2}" if number < 4 else None
            self._fault(names[57], 6, "xid-79", days * DAY, uuid=uuid)
        self._drains[names[19]] = self._fault(names[19], 3, "pcie-width", 2 * DAY, True)
        self._big_job(names[48:96], names[75])

    def nodes(self) -> Iterator[tuple[str, HealthReport, Optional[DrainRecord]]]:
        """Yield each node's name, its last health check and its drain record."""
        canaries = self.canaries_and_good(len(self.names))[0] if self._injected else ()
        for number, name in enumerate(self.names):
            planted = number if self._injected else None
            silent = planted == 30
            now = self._now - (
                STALE_MINUTES * MINUTE + DAY if silent else self._random.uniform(0, 300)
            )
            snapshot = simulated_node(name, GPUS)._replace(taken_at=now)
            if name in canaries:
                snapshot = snapshot._replace(driver=Driver(version=BAD_DRIVER))
            drain = self._drains.get(name)
            for fault in drain.findings if drain else ():
                snapshot = with_fault_readings(snapshot, fault.check, fault.gpu or 0)
            if planted == 18:
                snapshot = with_fault_readings(snapshot, "power-limit", 3)
                snapshot = with_gpu(snapshot, 3, vbios="96.00.74.00.0D")
            report = checked(snapshot) if planted == 18 else CheckReport()
            yield name, HealthReport(snapshot, report), drain

    def reports(self) -> Iterator[Report]:
        for number, (name, health, drain) in enumerate(self.nodes()):
            planted, now = number if self._injected else None, health.snapshot.taken_at or 0
            config = Config(node=name, recovery=_RECOVERY)
            report = with_health(Report(name, now), health, drain, config, now)
            events = self.events(report)
            report = report_past.with_events(report, (), events, Policy(), self._now)[0]
            yield self._with_temperatures(report, 5 if planted == 25 else None)

    def events(self, report: Report) -> list[Event]:
        """Return the node's history up to this report."""
        past = (event for event in self._events[report.node] if event.time < report.time)
        return sorted(past, key=lambda event: event.time)

    def _with_temperatures(self, report: Report, hot_gpu: Optional[int]) -> Report:
        loaded = {
            gpu.uuid or "": round(self._random.gauss(62 + 6 * (gpu.gpu % 2), 1.2))
            + 14 * (gpu.gpu == hot_gpu)
            for gpu in report.gpus
        }
        last, usual = report.time // HOUR * HOUR, max(loaded.values())
        series = []
        for hour in range(23, -1, -1):
            overheated = report.cause == "hw-slowdown" and hour in (3, 4)
            celsius = usual + self._random.randint(0, 3) + 18 * overheated
            series.append(TemperaturePoint(int(last - hour * HOUR), celsius))
        return with_temperatures(report, loaded, series)

    def _run_jobs(self, rack: Sequence[str]) -> None:
        """Run one job a week on the whole rack. Some fail through no node's fault."""
        for week in range(12):
            self._next_job += 1
            end = self._now - (week * 7 + self._random.uniform(1, 2)) * DAY
            output = self._random.choices(("", OWN_FAILURE, TIMEOUT), (80, 10, 10))[0]
            verdict = simulated_verdict(output)
            uid = self._random.randrange(1000, 1040)
            for name in rack:
                start = end - self._busy[name] * 5 * DAY
                detail = {"started_at": start, "node_count": len(rack)}
                self._events[name].append(_job_end(end, verdict, self._next_job, uid, detail))

    def _big_job(self, names: Sequence[str], culprit: str) -> None:
        ago = 50 * MINUTE
        fault_time = self._now - ago
        facts = {"started_at": fault_time - 9 * HOUR, "node_count": len(names)}
        drain = self._fault(culprit, 3, "xid-79", ago - 200, True)
        self._drains[culprit] = drain._replace(step=REBOOTING)
        proof = {"fault_time": fault_time, "account": "vision"}
        for name in names:
            end = fault_time + 10 * MINUTE + self._random.uniform(0, 20)
            if name == culprit:
                verdict = simulated_verdict(TIMEOUT, "xid-79")
                event = _job_end(end, verdict, BIG_JOB, 1007, facts | proof)
                event = event._replace(gpu=3)
            else:
                event = _job_end(end, simulated_verdict(TIMEOUT), BIG_JOB, 1007, facts)
            self._events[name].append(event)

    def _fault(
        self,
        name: str,
        gpu: int,
        check: str,
        ago: float,
        stays_drained: bool = False,
        uuid: Optional[str] = None,
    ) -> DrainRecord:
        at, finding = self._now - ago, simulated_finding(check, gpu)
        device = simulated_node(name, GPUS).gpus[gpu]
        identity: dict[str, Any] = {"gpu_uuid": uuid or device.uuid, "slot": device.bus_id}
        self._events[name] += [
            Event(at, "fault", check, finding.message, gpu=gpu, **identity),
            Event(at, "action", "drain", reason_for([finding]), gpu=gpu),
        ]
        if not stays_drained:
            seconds = self._random.uniform(20, 55) * MINUTE
            message = f"back in service after {check}"
            detail = {"out_seconds": seconds}
            self._events[name].append(
                Event(at + seconds, "action", "resume", message, detail=detail)
            )
        return DrainRecord((finding,), at, reason_set=True)


def with_fault_readings(snapshot: Snapshot, check: str, gpu: int) -> Snapshot:
    """Return the snapshot with the readings that trigger this check. An Xid changes none."""
    return with_gpu(snapshot, gpu, **_READINGS.get(check, {}))


def checked(snapshot: Snapshot) -> CheckReport:
    return run_checks(CheckInput(snapshot, gres_gpus=GPUS, held_gpus=()), Overrides())


@cache
def simulated_finding(check: str, gpu: int) -> Finding:
    seen = checked(with_fault_readings(_NODE, check, gpu)).findings
    logged = findings_in(_logged(check, gpu), Overrides(), _NODE)
    return next(finding for finding in (*seen, *logged) if finding.check == check)


@cache
def simulated_verdict(output: str, check: Optional[str] = None) -> Verdict:
    """Classify a job that printed this output; with no output, one that succeeded."""
    exit_info = ExitInfo(1 if output else 0)
    return classify_job([[output.encode()]], _logged(check, 0), (), exit_info, load_signatures())


def _logged(check: Optional[str], gpu: int) -> tuple[KernelEvent, ...]:
    if check is None or check not in _XID_TEXTS:
        return ()
    address = (_NODE.gpus[gpu].bus_id or "").removesuffix(".0")
    line = f"NVRM: Xid (PCI:{address}): {check.removeprefix('xid-')}, {_XID_TEXTS[check]}"
    return tuple(kernel_events([KernelRecord(line)]))


def _names(count: int) -> list[str]:
    return [f"gpu{number:0{max(len(str(count)), 3)}}" for number in range(1, count + 1)]


def _job_end(at: float, verdict: Verdict, job: int, uid: int, facts: Mapping[str, Any]) -> Event:
    detail = {**facts, "proven": verdict.proven, "advice": verdict.advice if verdict.proven else ""}
    return Event(at, "job", verdict.category, verdict.cause, job, uid, detail=detail)
