"""The dashboard's queries, on a real Prometheus that scrapes the simulated fleet.

Each node has a real node_exporter, which reads the file that gpuhealth writes for it.
"""

import json
import os
import re
import shutil
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from pytest import approx

from slurm_gpuhealth import __version__
from slurm_gpuhealth.config.schema import Config, Notify, Paths, Policy
from slurm_gpuhealth.demo.node import with_gpu
from slurm_gpuhealth.demo.simulation import BAD_DRIVER, FEWEST_NODES, Simulation, checked
from slurm_gpuhealth.export.metrics import write_textfile
from slurm_gpuhealth.model.clock import DAY, HOUR
from slurm_gpuhealth.model.finding import HealthReport
from slurm_gpuhealth.model.state import Silence
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.state.queue import queue_notification
from tests.support.machine import wait_for

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("prometheus-node-exporter"))
    and os.environ.get("REQUIRE_SLURM") != "1",
    reason="prometheus or prometheus-node-exporter is not installed",
)

DASHBOARD = json.loads((Path(__file__).parents[2] / "etc/grafana/gpuhealth.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
# Of the demo's fleet: two canaries, a healthy node, and those with a low power limit, a narrow
# link, no recent check, and heat. The rest are like these.
SCRAPED = ("gpu006", "gpu008", "gpu009", "gpu019", "gpu020", "gpu031", "gpu033", "gpu034")
SHOWN, OBSERVING, HELD = "gpu009", "gpu033", "gpu034"
VARIABLES = {"$instance": SHOWN, "$__range": "86400s"}


def each_gpu(usual, **others):
    return {f"GPU{index}": others.get(f"GPU{index}", usual) for index in range(8)}


def near(seconds):
    return approx(seconds, abs=600)


def about(count):
    return approx(1.6 * count, abs=0.61 * count)  # from two samples, increase() may double it


# What each panel shows: a series by its legend, or a row by its cells. {NODE} stands for the GPU
# that the simulation has chosen for that node's fault.
EXPECTED = {
    "Nodes": {"": 8},
    "Drained": {"": 3},
    "Need a person": {"": 2},
    "Faulty, in service": {"": 2},
    "Held by the breaker": {"": 1},
    "Stale": {"": 1},
    "Bad config": {"": 1},
    "Observing": {"": 1},
    "Drained nodes": {
        "xid-119 gpu006 needs-person": near(4.5 * HOUR),
        "xid-119 gpu008 needs-person": near(9.5 * HOUR),
        "pcie-width gpu020 recovering": near(2 * DAY),
    },
    "Findings": {
        "xid-119 {gpu006} gpu006 fail": 1,
        "xid-119 {gpu008} gpu008 fail": 1,
        "power-limit 3 gpu019 warn": 1,
        "vbios-mixed 3 gpu019 warn": 1,
        "pcie-width 3 gpu020 fail": 1,
        "hw-slowdown {gpu033} gpu033 fail": 1,
        "hw-slowdown {gpu034} gpu034 fail": 1,
    },
    "Nodes out, by recovery state": {
        "needs-person": 2, "recovering": 1, "diagnosing": 0, "rma": 0, "quarantine": 0,
    },
    "Nodes out, by check": {"xid-119": 2, "pcie-width": 1},
    "Hottest GPUs": {
        "{gpu033} gpu033": 89,
        "{gpu034} gpu034": 89,
        **{f"{index} gpu009": 60 + index for index in range(8)},
    },
    "GPU errors": {"2 gpu009 ecc_correctable": about(40)},
    "RDMA errors": {"gpu009 symbol_error mlx5_0/1": about(7)},
    "Versions": {f"{BAD_DRIVER} 6.8.0 {__version__}": 2, f"570.124.06 6.8.0 {__version__}": 6},
    "Silences": {"power-limit 3 gpu019": near(HOUR)},
    "Notifications waiting": {"command gpu020": 1},
    "Temperature": {
        **{f"GPU{index}": 60 + index for index in range(8)},
        **{f"GPU{index} memory": 36 for index in range(8)},
    },
    "Power": {**each_gpu(70), "lowest limit": 700},
    "SM clock": each_gpu(1980e6),
    "Utilisation": each_gpu(0.95),
    "Slowdowns": {
        "sw-power-cap": 8, "sw-thermal": 0, "hw-slowdown": 0, "hw-thermal": 0, "power-brake": 0,
    },
    "Errors in the last hour": {"GPU2 ecc_correctable": about(40)},
    "NVLink or xGMI links up": each_gpu(18),
    "PCIe lanes": each_gpu(16),
    "RDMA ports up": {"ports": 8},
}  # fmt: skip


def at_work(snapshot, ecc_errors, symbol_errors):
    for index in range(8):
        thermal = {"gpu_c": 60 + index, "clock_mhz": 1980}
        snapshot = with_gpu(
            snapshot, index, thermal=thermal, utilisation=95, slowdowns=("sw-power-cap",)
        )
    snapshot = with_gpu(snapshot, 2, memory={"volatile_correctable": ecc_errors})
    first, *others = snapshot.rdma_ports
    first = first._replace(counters={"symbol_error": symbol_errors})
    return snapshot._replace(rdma_ports=(first, *others))


@pytest.fixture
def fleet():
    simulation = Simulation(FEWEST_NODES, 1, time.time())
    simulation.inject_faults()
    return [node for node in simulation.nodes() if node[0] in SCRAPED]


def with_state(fleet, folder):
    """Yield the context and the health of each node, with what the demo's reports do not hold."""
    now = time.time()
    for name, health, drain in fleet:
        config = Config(
            node=name,
            paths=Paths(state=f"{folder}/{name}", runtime="", textfile=f"{folder}/{name}/"),
            policy=Policy("observe" if name == OBSERVING else "enforce"),
            notify=Notify(command=("/bin/false",)),
            problem="a typo" if name == "gpu019" else "",
        )
        context = Context(config)
        if drain and name not in (OBSERVING, HELD):
            logged = tuple(each for each in drain.findings if each.check.startswith("xid-"))
            context.state.save_drain_record(drain._replace(latched_faults=logged, boot_id="1"))
        if name == HELD:
            context.state.update_persistent(breaker_held_at=now)
        if name == "gpu019":
            silence = Silence("power-limit", 3, now + HOUR, "", since=now)
            context.state.update_persistent(silences=(silence,))
        if name == "gpu020":
            queue_notification(context.state, config, context.event("action", "drain", "drained"))
        snapshot = health.snapshot._replace(host=health.snapshot.host._replace(boot_id="1"))
        yield context, HealthReport(snapshot, checked(snapshot))


@contextmanager
def serving(log, *argv):
    """Run a server on a free port of loopback, and yield a function that waits for its address."""
    with open(log, "w") as file:
        server = subprocess.Popen([*argv, "--web.listen-address=127.0.0.1:0"], stderr=file)
    address = re.compile(r"Listening on.*(127\.0\.0\.1:\d+)")
    try:
        yield lambda: wait_for(lambda: address.search(log.read_text()), what=log)[1]
    finally:
        server.kill()
        server.wait()


def ask(address, path, **parameters):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}") as got:
        answer = json.load(got)
    assert "warnings" not in answer
    return answer["data"]


@pytest.fixture
def prometheus(fleet, tmp_path):
    nodes = {
        context.config.node: (context, health) for context, health in with_state(fleet, tmp_path)
    }

    def show_errors(*counts):
        context, health = nodes[SHOWN]
        write_textfile(context, health._replace(snapshot=at_work(health.snapshot, *counts)))

    def is_true(query):
        return ask(address, "query", query=query)["result"]

    for context, health in nodes.values():
        write_textfile(context, health)
    show_errors(0, 0)
    with ExitStack() as servers:
        exporter = (
            "prometheus-node-exporter",
            "--collector.disable-defaults",
            "--collector.textfile",
        )
        exporters = {
            name: servers.enter_context(
                serving(
                    tmp_path / f"{name}.log",
                    *exporter,
                    f"--collector.textfile.directory={tmp_path / name}",
                    "--web.disable-exporter-metrics",
                )
            )
            for name in nodes
        }
        targets = [
            {"targets": [address()], "labels": {"instance": name}}
            for name, address in exporters.items()
        ]
        job = {"job_name": "node", "scrape_interval": "1s", "static_configs": targets}
        (tmp_path / "config").write_text(json.dumps({"scrape_configs": [job]}))
        options = (f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data")
        address = servers.enter_context(serving(tmp_path / "log", "prometheus", *options))()
        wait_for(lambda: "ready to receive" in (tmp_path / "log").read_text())
        wait_for(lambda: is_true(f"count(node_textfile_scrape_error == 0) == {len(nodes)}"), 90)
        show_errors(40, 7)
        wait_for(lambda: is_true("gpuhealth_rdma_errors_total == 7"))
        yield address


def shown(address, panel):
    """Return what Grafana would draw last, asking as it does."""
    values = {}
    for target in panel["targets"]:
        query = re.sub(r"\$\w+", lambda match: VARIABLES[match[0]], target["expr"])
        if target.get("instant"):
            found = ask(address, "query", query=query)["result"]
        else:
            now = time.time()
            span = {"start": f"{now - 60:.3f}", "end": f"{now + 1:.3f}", "step": 1}
            found = ask(address, "query_range", query=query, **span)["result"]
        for series in found:
            labels = series["metric"]
            name = target.get("legendFormat") or " ".join(labels[key] for key in sorted(labels))
            name = name.replace("{{", "{").replace("}}", "}").format_map(labels)
            assert name not in values, panel["title"]
            values[name] = float(series.get("value", series.get("values", [None])[-1])[1])
    return values


def test_every_panel_shows_the_fleet(fleet, prometheus):
    panels = {panel["title"]: shown(prometheus, panel) for panel in PANELS}
    at_fault = {name: drain.findings[0].gpu for name, _, drain in fleet if drain}
    assert panels == {
        title: {name.format_map(at_fault): value for name, value in values.items()}
        for title, values in EXPECTED.items()
    }
    (menu,) = (each for each in DASHBOARD["templating"]["list"] if each["type"] == "query")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", menu["query"]).groups()
    assert ask(prometheus, f"label/{label}/values", **{"match[]": metric}) == list(SCRAPED)


def test_the_panels_use_the_chosen_data_source_and_do_not_overlap():
    assert {panel["datasource"]["uid"] for panel in PANELS} == {"${datasource}"}
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
    cells = [
        (x, y)
        for place in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for x in range(place["x"], place["x"] + place["w"])
        for y in range(place["y"], place["y"] + place["h"])
    ]
    assert len(cells) == len(set(cells)) and max(cells)[0] < 24
