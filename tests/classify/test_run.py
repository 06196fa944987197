import gzip
import json

import pytest

from slurm_gpuhealth.classify.run import ExitInfo, classify_files, classify_job, load_signatures
from slurm_gpuhealth.model.errors import GpuHealthError
from tests.support import job_logs as log
from tests.support.saved_logs import events_in_file
from tests.support.shared_data import DATA, needs_data

STORY = "\n".join((log.steps(3), log.PEER_LOST, log.TRACEBACK, log.OOM, log.TIMEOUT, ""))
CASES = sorted(
    path.parent for name in ("failures", "job-logs") for path in DATA.glob(f"{name}/*/case.json")
)
SITE = """[[signature]]
id = "{id}"
category = "{category}"
cause = "ours"
advice = "Call us."
match = {match}
"""


def classify(path, site=None):
    return classify_files([str(path)], [], ExitInfo(1), load_signatures(site and str(site)))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("out of", "\x1b[1;31mout\x1b[0m of").encode(),
        lambda text: bytes(range(256)) * 9 + b"\n" + text.encode() + b"\xff\xfe\0\0",
    ],
)
def test_however_a_log_was_saved(tmp_path, saved):
    (tmp_path / "clean").write_text(STORY)
    (tmp_path / "saved").write_bytes(saved(STORY))
    assert classify(tmp_path / "saved") == classify(tmp_path / "clean")
    assert classify(tmp_path / "saved").evidence == (log.OOM,)


def test_the_parts_of_a_file_do_not_join_up():
    parts = [b"CUDA error: uncorrectable", b" NVLink error"]
    assert classify_job([parts], [], [], ExitInfo(1), load_signatures()).category == "application"


def test_progress_in_stderr_does_not_outlive_the_end_of_stdout():
    stdout, stderr = log.RETRY_EXCEEDED, log.steps(50) + "\n" + log.TIMEOUT
    outputs = [[stdout.encode()], [stderr.encode()]]
    assert classify_job(outputs, [], [], ExitInfo(1), load_signatures()).category == "network"


@pytest.mark.parametrize(
    ("site", "signature"),
    [
        ({"id": "quota", "category": "scheduler", "match": ["CUDA out of memory"]}, "quota"),
        ({"id": "noise", "category": "none", "match": ["Tried to"]}, "collective-timeout"),
        ({"id": "gpu-out-of-memory", "category": "none", "match": []}, "host-out-of-memory"),
    ],
)
@pytest.mark.parametrize("name", ["site", "site/a.toml"])
def test_a_sites_signatures_win(tmp_path, name, site, signature):
    (tmp_path / "job.log").write_text(STORY)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/a.toml").write_text(SITE.format(**site))
    (tmp_path / "site/README").write_text("not TOML")
    assert classify(tmp_path / "job.log", tmp_path / name).signature == signature


def test_missing_signatures_are_an_error(tmp_path):
    with pytest.raises(GpuHealthError, match="gone: No such file"):
        load_signatures(str(tmp_path / "gone"))


@needs_data
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_labelled_failures(case):
    label = json.loads((case / "case.json").read_text())
    job_logs = [str(path) for path in case.glob("job.log")]
    events = [event for path in case.glob("kernel.log") for event in events_in_file(str(path))]
    ending = ExitInfo(int(label["category"] != "none"))
    verdict = classify_files(job_logs, events, ending, load_signatures())
    assert verdict.category in (label["category"], *label["also_ok"])
    assert label["drain"] in (None, verdict.drain)
    assert list(verdict.xids) == label["xids"]
    assert verdict.host == label.get("host", verdict.host)
    assert label.get("evidence", "") in "".join(verdict.evidence[:1])
