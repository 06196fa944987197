import json

import pytest
from click.testing import CliRunner

from slurm_gpuhealth.cli.main import gpuhealth
from slurm_gpuhealth.network.jobs import JobResult, JobSpec
from slurm_gpuhealth.network.run import measurement
from tests.support.all_reduce import COLUMNS, HEAD, table
from tests.support.shared_data import DATA, needs_data

GOOD = table()
OK = "# Out of bounds values : 0 OK\n"
LAST_ROW = GOOD.splitlines()[-4] + "\n"
INFO = "gpu-1.example:3442:3450 [0] NCCL INFO Connected 8 rings 16 2 float 1 2 3 4 5 6 7 8\n"
FAILURE = (
    "n2: Test NCCL failure common.cu:1005 'remote process exited or there was a network error'\n"
)


@pytest.fixture
def judge(tmp_path):
    def judge(text, *options):
        (tmp_path / "run.log").write_bytes(text if isinstance(text, bytes) else text.encode())
        words = ["network-test", "--from", str(tmp_path / "run.log"), "--json", *options]
        done = CliRunner().invoke(gpuhealth, words, catch_exceptions=False)
        run = json.loads(done.stdout) if done.exit_code != 2 else {"summary": done.output}
        return done.exit_code, run.get("busbw_gbps"), run["summary"]

    return judge


def prefixed(prefix, text=GOOD):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


@needs_data
@pytest.mark.parametrize(("name", "gbps"), [("allreduce", 235.26), ("alltoall", 224.31)])
def test_the_published_logs_are_judged_by_their_largest_size(judge, name, gbps):
    text = (DATA / f"benchmarks/nccl_{name}.log").read_text()
    assert judge(text, "--min-gbps", "200")[:2] == (0, gbps)
    assert judge(text, "--min-gbps", "240")[:2] == (1, gbps)


@pytest.mark.parametrize(
    "line",
    [
        "\nn1:7:9 [0] transport/net_ib.cc:203 NCCL WARN NET/IB : port active\n",
        "\n[2026-03-03 10:00:00] n1:7:9 [0] net_ib.cc:203 NCCL WARN NET/IB : port active\n",
        "\n[2026-03-03 10:00:00] n1:7:9 [0] common.cc:9 (poll) NCCL WARN NET/IB : port active\n\n",
        "[2026-03-03 10:00:00] n1:7:9 [0] NCCL INFO Connected\n",
    ],
    ids=["2.24", "2.26", "2.30.7", "dated INFO"],
)
def test_a_line_of_nccls_log_in_the_last_row_does_not_lose_it(judge, line):
    slow = LAST_ROW.replace("441.00", "88.00")
    for row in (slow.replace("-1", f"-1{line}"), line + slow + line):
        assert judge(GOOD.replace(LAST_ROW, row))[:2] == (0, 88)


SPLIT = GOOD.replace(
    "2147483648     536870912     float     sum      -1", f"2147483648 5 float sum -1{INFO}{INFO}"
)
FORMS = {
    "today": GOOD,
    "srun --label": prefixed(" 0: ", SPLIT),
    "mpirun --tag-output": prefixed("[1,0]<stdout>:", SPLIT),
    "a log's times": prefixed("2026-03-01 12:00:00 "),
    "NCCL's log inside a row": SPLIT,
    "every task": "".join(line * 2 for line in GOOD.splitlines(keepends=True)),
    "windows": GOOD.replace("\n", "\r\n").encode("utf-16"),
    "without its last lines": GOOD.partition("# Out of")[0],
    "no root, rounding errors": "1024 256 float sum 2.1e+05 9.00 441.00 2e-07 16 9.0 440.0 1e+00\n"
    + OK,
    "the first release": " 1024 256 float sum 0.1 9.00 441.00 \tN/A 0.1 9.0 440.0 \tN/A\n" + OK[1:],
    "per iteration": "8 2 half sum -1"
    + " 5 9 441.00 0 4.1 5.2 5.1 3.50" * 2
    + " 2026-03-01 12:00:00\n# #wrong\n"
    + OK,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form(judge, form):
    assert judge(FORMS[form])[:2] == (0, 441)


@pytest.mark.parametrize(
    ("text", "status", "why"),
    [
        (table(wrong=12), 1, "wrong"),
        (table(wrong="1e+06").partition("# Out of")[0], 1, "wrong"),
        (GOOD.replace("0 OK", "2 FAILED"), 1, "wrong"),
        (GOOD + table(wrong=1) + table(hosts=["n3", "n4"]), 1, "worst of 3 runs"),
        (GOOD.partition(LAST_ROW)[0], 3, "cut off"),
        (GOOD.partition(LAST_ROW)[0] + LAST_ROW[:-30], 3, "cut off"),
        (HEAD + COLUMNS, 3, "no row"),
        (HEAD + FAILURE, 3, "network error"),
        (GOOD.replace("Rank  1", "Rank  0"), 3, "MPI=1"),
        (table("0.00", hosts=["n1"]), 3, "one rank"),
        ("", 2, "not the output of"),
        (
            "#bytes #iterations BW peak[MB/sec]\n 8388608 5000 23925.84 23925.84 0.002991\n",
            2,
            "not the",
        ),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_what_does_not_pass(judge, text, status, why):
    got, _, summary = judge(text)
    assert got == status and why in summary


@pytest.mark.parametrize(
    ("result", "outcome"),
    [
        (JobResult("finished", "", 0, GOOD), "ran"),
        (JobResult("finished", "exit status 1", 1, table(wrong=3)), "wrong"),
        (JobResult("finished", "exit status 139", 139, GOOD), "error"),
        (JobResult("finished", "", 0, GOOD.partition(LAST_ROW)[0]), "error"),
        (JobResult("finished", "exit status 3", 3, HEAD + FAILURE), "error"),
        (JobResult("finished", "exit status 4", 4, HEAD + "n1: Test timeout (60s) a.cu:1"), "hung"),
        (JobResult("timeout", "late", None, HEAD, silent_seconds=280), "hung"),
        (JobResult("timeout", "late", None, HEAD, silent_seconds=20), "error"),
        (JobResult("timeout", "late", None, GOOD, silent_seconds=280), "error"),
        (JobResult("not-started", "no answer", None, HEAD, silent_seconds=280), "error"),
    ],
)
def test_what_a_job_shows(result, outcome):
    assert measurement(JobSpec("", ("n1", "n2"), [], 300), result).outcome == outcome
