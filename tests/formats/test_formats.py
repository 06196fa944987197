"""What a release stored must open, whole, in every later one. Never change these samples."""

import json
import re
import shutil
from pathlib import Path

import pytest

from slurm_gpuhealth.collectors.saved import parse_snapshot
from slurm_gpuhealth.diag.stress_model import parse_run
from slurm_gpuhealth.export import fleet_copy
from slurm_gpuhealth.export.bundle_archive import kept_evidence
from slurm_gpuhealth.export.report_store import load_stored
from slurm_gpuhealth.hooks.requeue import PendingRequeue
from slurm_gpuhealth.hooks.spank_record import SpankRecord
from slurm_gpuhealth.model.codec import encode
from slurm_gpuhealth.model.drain import StoredPlan
from slurm_gpuhealth.model.state import ActiveAlerts
from slurm_gpuhealth.model.watch import Watched
from slurm_gpuhealth.network import results
from slurm_gpuhealth.network.accept.figures import read_figures
from slurm_gpuhealth.node.settings import ReportedError, StoredConfig
from slurm_gpuhealth.setup import install
from slurm_gpuhealth.slurm import node_conf
from slurm_gpuhealth.state import documents, files, fleet_history, reports, requests
from slurm_gpuhealth.state.files import State
from slurm_gpuhealth.state.history import History
from slurm_gpuhealth.state.queue import NotificationQueue
from slurm_gpuhealth.thermal import blackbox
from slurm_gpuhealth.thermal.files import ClockCap
from slurm_gpuhealth.thermal.model import AppliedLimits, KernelTally, LastBootRecord

V1 = Path(__file__).with_name("v1")  # as release 0.1.0 wrote them
SECOND = Path(__file__).with_name("0.2.0")

NEED_NO_SAMPLE = {
    *(files.DIAGNOSING, files.GPU_JOB_ENDED, files.IDLE_TESTED, files.RESETTING, files.WAKE),
    *(".announced", ".comments"),  # these and the flags above are empty
    files.OLDER_BLACKBOX,  # the black box, renamed
    files.DCGM_RESULTS,  # DCGM's own output
    files.BUNDLES,  # archives for a vendor; tests/export compares the manifest with its sample
}


def document(kind):
    return lambda state, name: documents.load(state.path(name), kind)


# How each JSON file of a state directory is opened, by the first part of its path.
READERS = {
    files.DRAIN_RECORD: lambda state, _: state.drain_record(),
    files.PERSISTENT: lambda state, _: state.persistent(),
    files.LAST_HEALTH: lambda state, _: state.last_health(),
    files.REQUESTS: lambda state, _: state.requests(),
    files.JOBS: lambda state, name: state.job(int(Path(name).name)),
    files.EVIDENCE: lambda state, _: kept_evidence(state)[0],
    files.NETWORK_RESULTS: lambda state, _: results.latest(state),
    files.NOTIFICATIONS: lambda state, _: next(
        notice for _, notice in NotificationQueue(state, "command").waiting()
    ),
    files.SLURM_CONF_CACHE: lambda state, name: node_conf._load(state.path(name)),
    files.LAST_GOOD_CONFIG: document(StoredConfig),
    files.CONFIG_ERROR: document(ReportedError),
    files.FLEET_COPY: document(fleet_copy._CopyId),
    files.PLAN: document(StoredPlan),
    files.GUARD_ALERTS: document(ActiveAlerts),
    files.GUARD_UNDO: document(AppliedLimits),
    files.CLOCK_CAP: document(ClockCap),
    files.LAST_BOOT: document(LastBootRecord),
    files.WATCH: document(Watched),
    files.REQUEUES: document(PendingRequeue),
    files.SPANK: document(SpankRecord),
}


@pytest.fixture
def state(tmp_path):
    """A copy, since opening may migrate."""
    return State(str(shutil.copytree(V1 / "state", tmp_path / "state")))


@pytest.fixture
def second(tmp_path):
    """A copy that nobody else can have written, whatever the umask of the checkout."""
    copy = shutil.copytree(SECOND, tmp_path / "second")
    for path in copy.rglob("*"):
        path.chmod(0o700)
    return copy


def holds(value, stored):
    """Whether all that was stored is in the value, which may have gained fields."""
    if isinstance(stored, dict):
        return all(holds(value[key], item) for key, item in stored.items())
    if isinstance(stored, list):
        return len(value) == len(stored) and all(map(holds, value, stored))
    return value == stored


def is_whole(value, name):
    return is_all_of(value, (V1 / name).read_text())


def is_all_of(value, text):
    stored = json.loads(text)
    return holds({**encode(value), "version": 1, "format": stored.get("format")}, stored)


def is_all_of_report(report, text):
    stored = {**json.loads(text), "version": reports.VERSION}
    return holds(json.loads(reports.encode_report(report)), stored)


def test_every_stored_name_has_a_sample():
    names = {value for key, value in vars(files).items() if key.isupper() and type(value) is str}
    # Other modules name what lies outside the state directory: hidden, or a file of JSON.
    constant = r'^(?!_SUFFIX)[A-Z_]+ = "(\.[a-z][a-z.-]*|[a-z.-]+\.jsonl?)"'
    for source in Path(files.__file__).parents[1].rglob("*.py"):
        names.update(re.findall(constant, source.read_text(), re.M))
    assert names >= {".history", "gpu-figures.jsonl", *NEED_NO_SAMPLE}
    samples = {path.name for path in Path(__file__).parent.rglob("*")}
    assert names - NEED_NO_SAMPLE - samples == set()


@pytest.mark.parametrize(
    ("name", "parse"), [("snapshot.json", parse_snapshot), ("stress.json", parse_run)]
)
def test_files_that_users_keep(name, parse):
    assert is_whole(parse((V1 / name).read_text(), name), name)


def test_the_state_files(state):
    values = {
        "case.json": state.drain_record(),
        "memo.json": state.persistent(),
        "sample.json": state.sample(),
        "look.json": state.last_health(),
        "jobs/77": state.job(77),
        "last-boot.json": documents.load(state.path(files.LAST_BOOT), LastBootRecord),
        "kernel-tally.json": documents.load(state.path(files.KERNEL_TALLY), KernelTally),
    }
    assert [name for name, value in values.items() if not is_whole(value, f"state/{name}")] == []
    assert state.cursor()[1] == 2
    assert [notice.event for _, notice in NotificationQueue(state, "command").waiting()] == [
        "silence",
        "drain",
    ]


def test_the_best_state(state):
    sample = shutil.copy(V1.with_name("best-state-v1") / "best.json", state.directory)
    assert holds({**encode(state.best_state()), "version": 1}, json.loads(Path(sample).read_text()))


def test_the_history_and_its_spool(state):
    history = History(state, keep_days=400)
    events = [(event.kind, event.name) for event in history.events()]
    assert events == [
        ("action", "silence"),
        ("job", "application"),
        ("kernel", "xid-95"),
        ("fault", "xid-95"),
        ("action", "drain"),
        ("action", "evidence"),
        ("dcgm", "pass"),
        ("job", "none"),
    ]
    assert history.events(["job"])[0].detail["evidence"] == ["KeyError: 'lr'"]
    assert [(step.counter, step.amount) for step in history.growth(0)] == [("pcie_replays", 30)]
    assert len(history.loads(0)) == 12


def test_the_black_box(state):
    records = list(blackbox.newest_first(state))
    assert [[gpu.celsius for gpu in record.gpus] for record in records] == [[31] * 4] * 3


@pytest.mark.parametrize(
    "path", [V1 / "fleet/n1.json", SECOND / "fleet/n1.json", SECOND / "fleet/n2.json"]
)
def test_the_fleet_report(path):
    report = reports.decode_report(path.read_bytes())
    assert report.node == path.stem
    assert is_all_of_report(report, path.read_text())


def test_the_nodes_copy_of_its_report(state, second):
    for each in (state, State(str(second / "state"))):
        report, progress = load_stored(each)
        lines = Path(each.path(files.FLEET_REPORT)).read_text().splitlines()
        assert is_all_of_report(report, lines[0]) and is_all_of(progress, lines[1])


def test_the_second_releases_state_files(second):
    state = State(str(second / "state"))
    paths = (path for path in (second / "state").rglob("*") if path.is_file())
    texts = {str(path.relative_to(state.directory)): path.read_text() for path in paths}
    del texts[files.FLEET_REPORT]
    assert {name.split("/")[0] for name in texts} == READERS.keys()
    for name, text in texts.items():
        assert json.loads(text)["version"] == 1, name
        assert is_all_of(READERS[name.split("/")[0]](state, name), text), name


@pytest.mark.parametrize(
    ("folder", "kinds"),
    [(requests.REQUESTS, ["silence", "recover", "validate"]), (requests.NOTES, ["note"])],
)
def test_requests_and_notes(second, folder, kinds):
    found = [owned.request for _, owned in requests.read_all(str(second / "fleet"), folder)]
    assert [request.kind for request in found] == kinds
    for request in found:
        assert is_all_of(request, Path(requests.path_of(second / "fleet", request)).read_text())


def test_the_fleets_copy_of_a_nodes_state(second):
    copy, trusted = fleet_copy._read(str(second / "fleet"), "n1")
    assert trusted and is_all_of(copy, (second / "fleet/.state/n1.json").read_text())


@pytest.mark.parametrize(
    "path", sorted(SECOND.glob("fleet/.history/*")), ids=lambda path: path.name
)
def test_the_fleets_copy_of_a_nodes_history(path):
    node, part, _ = path.name.split(".")
    header, *lines = map(json.loads, path.read_text().splitlines())
    (history,) = fleet_history.read_all(str(SECOND / "fleet"), [node], [part])
    assert history.since == header["since"]
    assert lines and holds(encode(history.events), sorted(lines, key=lambda line: line["time"]))


def test_the_burn_in_figures():
    path = SECOND / "fleet/gpu-figures.jsonl"
    figures, lines = read_figures(str(path)), path.read_text().strip().splitlines()
    assert len(figures) == len(lines) == 4 and all(map(is_all_of, figures, lines))


def test_nothing_that_we_put_in_the_fleet_directory_is_taken_for_a_bad_report():
    found = list(reports.read_all(str(SECOND / "fleet")))
    assert sorted(each[0] for each in found) == ["n1", "n2"]


def test_the_list_of_installed_files():
    path = SECOND / "opt/.installed.json"
    assert install._stored_hashes(str(path)) == json.loads(path.read_text())["files"] != {}
