"""Write the node's metrics in the Prometheus text format.

Metric names and labels are a public interface. No label holds a message or a user's text.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, Optional

from slurm_gpuhealth import __version__
from slurm_gpuhealth.checks.overrides import active_silences
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.clock import HOUR, MINUTE, within
from slurm_gpuhealth.model.drain import DrainRecord
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.finding import HealthReport
from slurm_gpuhealth.model.snapshot import Gpu, Snapshot
from slurm_gpuhealth.model.text import printable, shorten
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.node.counters import counters_of
from slurm_gpuhealth.state.queue import notification_queues
from slurm_gpuhealth.util.files import write_atomically

Sample = tuple[Mapping[str, object], Optional[float]]

MAX_LABEL = 80
_FILE = "gpuhealth.prom"
_MIB = 1 << 20
_STATUSES = ("ok", "warn", "fail")
_STATES = ("in-service", "diagnosing", "recovering", "needs-person", "rma", "quarantine")
_SLOWDOWNS = ("sw-power-cap", "sw-thermal", "hw-slowdown", "hw-thermal", "power-brake")


# fmt: off
_GPU_READINGS: tuple[tuple[str, str, Callable[[Gpu], Optional[float]]], ...] = (
    ("up", "Whether the driver reaches the GPU.", lambda gpu: gpu.lost is None),
    ("temperature_celsius", "Of the GPU's die.", lambda gpu: gpu.thermal.gpu_c),
    ("memory_temperature_celsius", "Of the GPU's memory.", lambda gpu: gpu.thermal.memory_c),
    ("power_watts", "Power drawn.", lambda gpu: gpu.thermal.power_w),
    ("power_limit_watts", "The power limit in force.", lambda gpu: gpu.thermal.power_limit_w),
    ("clock_hertz", "The SM clock.", lambda gpu: _scaled(gpu.thermal.clock_mhz, 1e6)),
    ("utilisation_ratio", "Share of time busy.", lambda gpu: _scaled(gpu.utilisation, 0.01)),
    ("memory_used_bytes", "Memory in use.", lambda gpu: _scaled(gpu.memory.used_mib, _MIB)),
    ("memory_size_bytes", "Memory installed.", lambda gpu: _scaled(gpu.memory.total_mib, _MIB)),
    ("remap_pending", "Whether a row remap is pending.", lambda gpu: gpu.memory.remap_pending),
    ("remap_failed", "Whether a row remap has failed.", lambda gpu: gpu.memory.remap_failed),
    ("pcie_generation", "Of the link now; it falls at idle.", lambda gpu: gpu.pcie.gen),
    ("pcie_lanes", "The link's width now.", lambda gpu: gpu.pcie.width),
    ("links_up", "NVLink or xGMI links that are up.",
     lambda gpu: None if gpu.links is None else sum(link.up for link in gpu.links)),
    ("throttled_seconds_total", "Time slowed down.",
     lambda gpu: gpu.counters.get("throttled_seconds")),
)


class Family(NamedTuple):
    name: str
    help: str
    samples: list[tuple[dict[str, str], float]]

    @property
    def kind(self) -> str:
        return "counter" if self.name.endswith("_total") else "gauge"


def metrics_text(context: Context, health: HealthReport) -> bytes:
    """Return the node's metrics in the Prometheus text format."""
    # Importing prometheus_client would cost a periodic run as much as starting Python and NVML.
    lines = []
    for family in _families(context, health):
        lines += [f"# HELP {family.name} {family.help}", f"# TYPE {family.name} {family.kind}"]
        for labels, value in family.samples:
            pairs = ",".join(f'{key}="{_escaped(text)}"' for key, text in sorted(labels.items()))
            lines.append(f"{family.name}{{{pairs}}} {value}" if pairs else f"{family.name} {value}")
    return "".join(f"{line}\n" for line in lines).encode()


def textfile_path(config: Config) -> Optional[str]:
    path = config.paths.textfile
    if path is not None and (path.endswith(os.sep) or os.path.isdir(path)):
        return os.path.join(path, _FILE)
    return path


def write_textfile(context: Context, health: Optional[HealthReport] = None) -> None:
    """Replace node_exporter's textfile, from this health report or else the stored one."""
    path, health = textfile_path(context.config), health or context.state.last_health()
    if path is None or health is None:
        return
    try:
        with context.state.lock("textfile", 5):  # or a slow writer could put back an old state
            write_atomically(path, metrics_text(context, health))
    except OSError as error:
        raise GpuHealthError(f"cannot write the metrics to {path}: {error.strerror}") from None


def _scaled(value: Optional[float], factor: float) -> Optional[float]:
    return None if value is None else round(value * factor, 6)
# fmt: on


def _families(context: Context, health: HealthReport) -> Iterator[Family]:
    """Return the metrics that have samples. An unknown value has no sample."""
    snapshot, drain = health.snapshot, context.state.drain_record()
    found = (
        *_health(health, drain),
        *_recovery(context, drain),
        *_inventory(context, snapshot),
        *_gpus(snapshot),
        *_ports(snapshot),
    )
    return (family for family in found if family.samples)


def _family(name: str, help: str, values: Iterable[Sample]) -> Family:
    """Build a metric with one sample per label set: node_exporter rejects duplicates."""
    samples = {
        tuple((key, _label(text)) for key, text in labels.items()): float(value)
        for labels, value in values
        if value is not None
    }
    return Family(
        f"gpuhealth_{name}", help, [(dict(key), number) for key, number in samples.items()]
    )


def _single(name: str, help: str, value: Optional[float]) -> Family:
    return _family(name, help, [({}, value)])


def _label(value: object) -> str:
    return "" if value is None else shorten(printable(str(value)), MAX_LABEL)


def _health(health: HealthReport, drain: Optional[DrainRecord]) -> Iterator[Family]:
    snapshot, report = health
    if drain and drain.boot_id == snapshot.host.boot_id:
        # Only one health check sees a kernel log line, but its fault lasts until a repair.
        report = report._replace(findings=(*drain.latched_faults, *report.findings))
    uuids = {gpu.index: gpu.uuid for gpu in snapshot.gpus}

    def gpu_labels(gpu: Optional[int]) -> dict[str, object]:
        return {"gpu": gpu, "uuid": None if gpu is None else uuids.get(gpu)}

    yield _family(
        "node_status",
        "1 for the node's current status.",
        (({"status": status}, status == report.status) for status in _STATUSES),
    )
    yield _family(
        "finding",
        "1 for each check that warns or fails; gpu is empty for the node as a whole.",
        (
            ({"check": finding.check, "severity": finding.severity, **gpu_labels(finding.gpu)}, 1)
            for finding in report.findings
        ),
    )
    yield _single("last_run_timestamp_seconds", "When the node was read.", snapshot.taken_at)


def _recovery(context: Context, drain: Optional[DrainRecord]) -> Iterator[Family]:
    config, now = context.config, time.time()
    persistent = context.state.persistent()
    if drain is None:
        state = "in-service"
    elif drain.phase in ("rma", "quarantine"):
        state = drain.phase
    elif drain.hold or drain.needs_person:
        state = "needs-person"
    else:
        state = "diagnosing" if drain.diag_only else "recovering"
    yield _single(
        "drained", "Whether gpuhealth has drained the node.", bool(drain and drain.reason_set)
    )
    yield _family(
        "recovery_state",
        "1 for the node's recovery state.",
        (({"state": name}, name == state) for name in _STATES),
    )
    yield _family(
        "drain_timestamp_seconds",
        "When the node was drained, and for which check.",
        [({"check": drain.findings[0].check}, drain.opened_at)] if drain else (),
    )
    on_probation = within(persistent.probation_since, now, config.recovery.probation_hours * HOUR)
    yield _single("probation", "Whether the node is on probation after a resume.", on_probation)
    held = within(persistent.breaker_held_at, now, config.breaker.minutes * MINUTE)
    yield _single("breaker_held", "Whether the breaker recently kept this node in service.", held)
    yield _family(
        "silence_end_timestamp_seconds",
        "When a silence ends; gpu is empty for all.",
        (
            ({"check": silence.check, "gpu": silence.gpu}, silence.until)
            for silence in active_silences(persistent.silences, now)
        ),
    )
    yield _family(
        "notices_waiting",
        "Notifications not yet delivered.",
        (
            ({"audience": queue.sink}, len(queue))
            for queue in notification_queues(context.state, context.config.notify)
        ),
    )


def _inventory(context: Context, snapshot: Snapshot) -> Iterator[Family]:
    node = {
        "version": __version__,
        "node": context.config.node,
        "mode": context.config.policy.mode,
        "driver": snapshot.driver.version,
        "kernel": snapshot.host.kernel,
        "bios": snapshot.host.bios,
        "product": snapshot.host.product,
    }
    yield _family("node_info", "The node's names and versions.", [(node, 1)])
    yield _single("config_valid", "Whether the config file is valid.", not context.config.problem)
    yield _single("gpus", "GPUs that the driver lists.", len(snapshot.gpus))
    keys = ("vendor", "serial", "bus_id", "vbios")
    yield _family(
        "gpu_info",
        "Each GPU's identity.",
        (
            (_gpu_labels(gpu, model=gpu.name, **{key: getattr(gpu, key) for key in keys}), 1)
            for gpu in snapshot.gpus
        ),
    )


def _gpu_labels(gpu: Gpu, **more: object) -> dict[str, object]:
    return {"gpu": gpu.index, "uuid": gpu.uuid, **more}


def _gpus(snapshot: Snapshot) -> Iterator[Family]:
    gpus, totals = snapshot.gpus, counters_of(snapshot)
    for name, help, read in _GPU_READINGS:
        yield _family(f"gpu_{name}", help, ((_gpu_labels(gpu), read(gpu)) for gpu in gpus))
    yield _family(
        "gpu_slowdown",
        "Whether the clock is held down for this reason.",
        (
            (_gpu_labels(gpu, reason=reason), reason in gpu.slowdowns)
            for gpu in gpus
            if gpu.slowdowns is not None
            for reason in _SLOWDOWNS
        ),
    )
    yield _family(
        "gpu_errors_total",
        "Error counters; most start again at a reset.",
        (
            (_gpu_labels(gpu, kind=kind), total)
            for gpu in gpus
            for kind, total in totals[gpu.key].items()
            if kind != "throttled_seconds"
        ),
    )


def _ports(snapshot: Snapshot) -> Iterator[Family]:
    ports = snapshot.rdma_ports or ()
    yield _family(
        "rdma_port_up",
        "Whether the port is active.",
        (({"port": port.name}, port.active) for port in ports),
    )
    yield _family(
        "rdma_errors_total",
        "The port's error counters.",
        (
            ({"port": port.name, "kind": kind}, total)
            for port in ports
            for kind, total in port.counters.items()
        ),
    )


def _escaped(label: str) -> str:
    return label.replace("\\", "\\\\").replace('"', '\\"')  # it is printable, so on one line
