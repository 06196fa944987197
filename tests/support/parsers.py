"""Each parser that we wrote, from bytes to its result, with samples to start a fuzzer from."""

import atexit
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from slurm_gpuhealth.checks.overrides import Overrides
from slurm_gpuhealth.checks.registry import CheckInput
from slurm_gpuhealth.checks.run import run_checks
from slurm_gpuhealth.classify.flight_recorder.parse import BadDump, parse_dump
from slurm_gpuhealth.classify.flight_recorder.read import DumpFile
from slurm_gpuhealth.classify.flight_recorder.run import newest_run
from slurm_gpuhealth.classify.flight_recorder.verdict import with_hang
from slurm_gpuhealth.classify.flight_recorder.waits import find_hang
from slurm_gpuhealth.classify.run import ExitInfo, classify_files, load_signatures
from slurm_gpuhealth.collectors.bmc import bad_sensors
from slurm_gpuhealth.collectors.saved import read_snapshot, snapshot_document
from slurm_gpuhealth.collectors.smi import dump  # noqa: F401  # so that a fuzzer instruments it
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.demo.node import simulated_node
from slurm_gpuhealth.diag.dcgm import diagnose_file
from slurm_gpuhealth.kernel.events import kernel_events
from slurm_gpuhealth.kernel.kmsg import read_since
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.verdict import Verdict
from slurm_gpuhealth.network.accept import figures, loopback, protocol, rules
from slurm_gpuhealth.network.accept.model import Figures, NodeRun, StageResult
from slurm_gpuhealth.network.nccl_output import judge_file
from slurm_gpuhealth.node.context import load_settings
from slurm_gpuhealth.node.ticket import check_files
from slurm_gpuhealth.slurm import conf, hostlist
from slurm_gpuhealth.slurm.reservations import parse_reservations
from slurm_gpuhealth.slurm.scontrol import parse_nodes, parse_topology
from slurm_gpuhealth.watch.ras import parse_status
from tests.support import (
    all_reduce,
    dcgm_tables,
    fleet_parsers,
    job_logs,
    nccl_ras,
    perftest,
    tickets,
)
from tests.support.flight_recorder import parallel_3d
from tests.support.kernel_lines import JOURNAL_FORMS, journal_entry
from tests.support.saved_logs import events_in_file
from tests.support.smi_dumps import text_dump, xml_dump

_descriptor, _FILE = tempfile.mkstemp(prefix="gpuhealth-fuzz-")
os.close(_descriptor)
atexit.register(os.unlink, _FILE)
_SIGNATURES = load_signatures()


class Parser(NamedTuple):
    read: Callable[[str], object]  # is given a path
    seeds: list[str]


def survives(name, data):
    Path(_FILE).write_bytes(data)
    try:
        PARSERS[name].read(_FILE)
    except GpuHealthError:
        return "refused"
    return "read"


def _text(path):
    return Path(path).read_bytes().decode(errors="replace")


def _kernel_log(path):
    classify_files([], events_in_file(path), ExitInfo(1), _SIGNATURES)
    kernel_events(read_since(path, None, "boot").records)


def _dump(path):
    snapshot = read_snapshot(path)
    report = run_checks(CheckInput(snapshot, snapshot), Overrides())
    assert not any("internal error" in finding.message for finding in report.findings), report
    assert len(report.reason or "") <= 200


def _ticket(path):
    report = check_files([path], None, Overrides()).health.report
    assert not any("internal error" in finding.message for finding in report.findings), report
    assert len(report.reason or "") <= 200


_HUNG = parallel_3d(tensor=2, data=1, stages=2, steps=1, ahead=3, batched=True).hang({2: 3})
_OTHER_RANKS = {
    DumpFile("", rank, ""): parse_dump(json.dumps(_HUNG.dump(rank)).encode()) for rank in (1, 2)
}


def _flight_recorder(path):
    """Fuzz the JSON form. A pickle gives the same values, but needs the limits of a child."""
    try:
        dump = parse_dump(b" " + Path(path).read_bytes())
    except BadDump as error:
        raise GpuHealthError(str(error)) from None
    run = newest_run({DumpFile("", 0, ""): dump, **_OTHER_RANKS})
    with_hang(Verdict("none"), run, find_hang(run))


def _scontrol(path):
    for parse in (parse_nodes, parse_topology, parse_reservations):
        parse(_text(path))


def _slurm_conf(path):
    lines = conf.read_lines(path, lambda name: _text(path) if name == path else "")
    conf.describe("n1", lines, lines)
    conf._node_of_host("host1", lines)


def _ras(path):
    if parse_status(_text(path)) is None:
        raise GpuHealthError("no answer")


def _accept(path):
    run = protocol.parse_output(_text(path))
    if run is None:
        raise GpuHealthError("no result")
    rules.judged({"n1": run}, (), Config())


def _gpu_figures(path):
    earlier = figures.read_figures(path)
    figures.Past(earlier, 5).compared(_FIGURES)
    rules.judged({"n1": _NODE_RUN}, earlier, Config())


_FIGURES = Figures(5, "n1", 0, "H100", "165", "GPU-1", "fp16", True, False, 640.5, 50, 370, 70)
_NODE_RUN = NodeRun(
    {"checks": StageResult("pass"), "loopback": StageResult("pass")},
    simulated_node(gpu_count=1),
    loopback_gbps={"mlx5_0/1": 390},
)
_RAS_RANK = "GPU 0 (NVML 1) managed by process 1005 on node 192.0.2.2"
_KERNEL_LINES = (
    "NVRM: Xid (PCI:0000:3b:00): 79, pid=7, name=python, GPU has fallen off the bus.",
    "NVRM: Xid (PCI:0000:3b:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Reboot)",
    "NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 01 (0x1 0x2)",
    "NVRM: Xid (PCI:0000:3b:00): 74, NVLink: fatal error detected on link 2(0x10, 0x0, 0x0)",
    "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12020, Fatal, Link 3 egress",
    "pcieport 0000:3a:01.0: AER: Uncorrected (Fatal) error received: 0000:3b:00.0",
    "amdgpu 0000:3b:00.0: amdgpu: 2 uncorrectable hardware errors detected in umc block",
    "Out of memory: Killed process 77 (python) total-vm:1kB",
)
_PREFIXES = (
    "4,17,5000000,-;",
    "[  12.5] ",
    "[Tue Mar  3 10:00:00 2026] ",
    "2026-03-03T10:00:00+0100 n1 kernel: ",
)
_WARNING = {"warning": "GPU 1 has 2 errors", "error_id": 4, "error_category": 10}
_RESULT = {
    "entity_id": 1,
    "entity_group": "GPU",
    "gpu_ids": "0,1",
    "status": "Fail",
    "warnings": [_WARNING],
}
_RUN = {
    "test_categories": [
        {"category": "Hardware", "tests": [{"name": "memory", "results": [_RESULT]}]}
    ]
}

PARSERS = {
    "kernel-log": Parser(
        _kernel_log, ["".join(f"{p}{line}\n" for line in _KERNEL_LINES) for p in _PREFIXES]
    ),
    "job-output": Parser(
        lambda path: classify_files([path], (), ExitInfo(1), _SIGNATURES),
        [
            value
            for name, value in vars(job_logs).items()
            if name.isupper() and isinstance(value, str)
        ],
    ),
    "flight-recorder": Parser(_flight_recorder, [json.dumps(_HUNG.dump(0))]),
    "nvidia-smi": Parser(
        _dump,
        [
            text_dump(1),
            xml_dump(1),
            "Unable to determine the device handle for GPU1: 0000:28:00.0: Unknown Error",
        ],
    ),
    "journal": Parser(
        _kernel_log,
        [form(journal_entry(_KERNEL_LINES[0])) * 2 for form in JOURNAL_FORMS.values()],
    ),
    "fabric-manager": Parser(
        _kernel_log,
        [
            "[Mar 03 2026 10:02:11] [ERROR] [tid 7] failed to set up a multicast team\n",
            "Mar  3 10:02:11 n1 nv-fabricmanager[7]: NVLink initialization failed\n",
        ],
    ),
    "ipmitool": Parser(
        lambda path: bad_sensors(_text(path)),
        [
            "PS2 | C9h | ok  | 10.2 | Presence detected, Failure detected\nF | 4h | cr | 7.1 | 0 RPM\n"
        ],
    ),
    "smi-table": Parser(_ticket, [tickets.table(2)]),
    "nvlink": Parser(_ticket, [tickets.nvlink(2, links=2), tickets.matrix(4, lambda a, b: 6)]),
    "lspci": Parser(_ticket, [tickets.lspci(2, silent=[1])]),
    "ibstat": Parser(_ticket, [tickets.ibstat(2)]),
    "bug-report": Parser(
        _ticket,
        [
            tickets.bug_report(
                f"[  101.000000] {_KERNEL_LINES[5]}\n",
                f"  /var/log/kern.log:\n[  100.000001] {_KERNEL_LINES[0]}\n",
                tickets.table(1) + tickets.nvlink(1, links=1),
                tickets.lspci(1),
            )
        ],
    ),
    "dcgm-table": Parser(diagnose_file, [dcgm_tables.DCGM_3, dcgm_tables.DCGM_4]),
    "snapshot": Parser(_dump, [json.dumps(snapshot_document(simulated_node(gpu_count=2)))]),
    "dcgm": Parser(
        diagnose_file,
        [
            json.dumps({"DCGM Diagnostic": _RUN}),
            json.dumps({"iterations": [{"DCGM GPU Diagnostic": _RUN}]}),
        ],
    ),
    "nccl-ras": Parser(
        _ras,
        [
            nccl_ras.json_status({0: 2, 1: 1, 2: 0}, silent=[2], comma=False),
            nccl_ras.text_status(
                "DEAD\n  Process 1005 on node 192.0.2.2 managing GPU 1\n\n"
                f"#0-0 (cf26) INCOMPLETE\n  The missing rank: 5\n  Rank 5 -- {_RAS_RANK}\n\n",
                "#0-0 (27a0) MISMATCH\n  Communicator ranks have different Reduce operation counts\n"
                "  7 ranks have launched up to operation 9\n"
                f"  Rank 5 has not launched any operations -- {_RAS_RANK}\n\n",
            ),
        ],
    ),
    "nccl-tests": Parser(
        lambda path: judge_file(path, 100),
        [
            all_reduce.table(),
            all_reduce.table(wrong=2).replace(" -1", " -1\nn1:7:9 [0] a.cc:2 NCCL WARN a\n")
            + "n2: Test timeout (60s) common.cu:523\n",
        ],
    ),
    "perftest": Parser(
        lambda path: loopback.parse_bandwidth(_text(path)),
        [f"{perftest.HEADING}\n{perftest.ROW % (8388608, 5000, 391, 390, 0.0058)}\n"],
    ),
    "accept": Parser(_accept, [protocol.output_line(_NODE_RUN)]),
    "gpu-figures": Parser(_gpu_figures, [json.dumps({"version": 1, **_FIGURES._asdict()})]),
    "fleet-report": Parser(fleet_parsers.read_report, [fleet_parsers.REPORT]),
    "fleet-history": Parser(fleet_parsers.read_history, [fleet_parsers.HISTORY]),
    "fleet-request": Parser(fleet_parsers.read_request, [fleet_parsers.REQUEST]),
    "fleet-state": Parser(fleet_parsers.read_state, [fleet_parsers.STATE]),
    "scontrol": Parser(
        _scontrol,
        [
            "NodeName=n1 A=b\n   Gres=gpu:h100:8(S:0)\n   State=IDLE+DRAIN\n   BootTime=5\n   Reason=a [root@7]\n",
            "SwitchName=s1 Level=0 Nodes=n[1-4]\nBlockName=b1 BlockIndex=0 Nodes=n[5-8]\n",
            "ReservationName=r StartTime=1 EndTime=2 Nodes=n[1-2] Flags=SPEC_NODES Users=a\n",
        ],
    ),
    "slurm-conf": Parser(
        _slurm_conf,
        [
            "NodeName=DEFAULT Sockets=2 CoresPerSocket=4 \\\n Gres=gpu:h100:4,shard:8 # a\nInclude x\n"
            "NodeName=n[1-2] NodeHostname=host[1-2] CPUs=8\nName=gpu File=/dev/nvidia[0-3] AutoDetect=off\n"
        ],
    ),
    "node-set": Parser(
        lambda path: hostlist.fold(hostlist.expand(_text(path))), ["r[1-2]n[01-08/2],a!r1n01"]
    ),
    "config": Parser(
        lambda path: load_settings(path, "gpu007"),
        [
            '[checks]\nxid-94 = "fail"\n[rates.ecc-rate]\nwarn = 5\n[nodes."gpu[001-480],a*".limits]\nprobe_seconds = 3\n'
        ],
    ),
}
