"""The verdict in a job's AdminComment. tests/on_slurm/test_job_ids.py has it on a real Slurm."""

import os
import time
from unittest import mock

import pytest

from slurm_gpuhealth.export.report import write_report
from slurm_gpuhealth.hooks import job_comment
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.slurm import JobId, UnknownJob
from slurm_gpuhealth.slurm.admin_comment import comment_with, put_verdict

OURS = "gpuhealth: it broke; see gpuhealth job 8_1"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", OURS),
        ("gpuhealth:requeued=1,4", f"gpuhealth:requeued=1,4; {OURS}"),
        ("gpuhealth: other; see gpuhealth job 8_1", OURS),
        (
            "gpuhealth:requeued=1; gpuhealth: x; see gpuhealth job 8",
            f"gpuhealth:requeued=1; {OURS}",
        ),
        *((old, old) for old in ("ticket 5", "gpuhealth:requeued=1 refund", f"{OURS}, refunded")),
    ],
)
def test_our_mark_stays_and_so_does_a_sites_comment(old, new):
    assert comment_with(old, "it broke", JobId(8, 1)) == new


def test_a_verdict_stays_one_field_of_one_line():
    said = comment_with("", 'it\'s\n"a|b"\\', JobId(8))
    assert said == "gpuhealth: it`s  a b  ; see gpuhealth job 8"


@pytest.mark.parametrize(
    ("record", "done", "writes"),
    [
        ("FAILED|99|", False, True),
        (f"FAILED|99|{OURS}", True, False),
        ("FAILED|99|ticket\n5", True, False),
        ("RUNNING|Unknown|", False, False),  # a site's comment comes with the job's end
        ("REQUEUED|99|", False, False),
    ],
)
def test_only_the_tasks_own_record_is_written_once_it_has_ended(record, done, writes):
    """sacct's answer for the task that has its array's id."""
    rows = f"9|8_0|n1|FAILED|99||\n8|8_1|n1|{record}|\n".replace("|", "\x1f")
    slurm = mock.Mock(**{"job.side_effect": UnknownJob, "run.return_value": rows})
    assert put_verdict(slurm, 8, "it broke") == done
    changes = [call.args[-3:] for call in slurm.run.call_args_list if call.args[0] == "sacctmgr"]
    assert changes == [("JobID=8_1", "set", f"AdminComment={OURS}")] * writes


def run(simulation, tmp_path, status, **policy):
    nodes = [simulation.node(name) for name in ("n1", "n2")]
    job = simulation.slurm.start_job("n1", "n2", uid=os.getuid())
    simulation.slurm.finish_job(job, status)
    for node in nodes:
        node.configure(paths={"fleet": tmp_path / "fleet"}, policy=policy)
        node.epilog(job, node_count=2)
    return job, nodes


@pytest.mark.parametrize(
    ("status", "policy", "starts"),
    [
        (1, {"admin_comment": True}, True),
        (0, {"admin_comment": True}, False),
        (1, {}, False),
        (1, {"admin_comment": True, "mode": "observe"}, False),
    ],
)
def test_only_a_failed_job_gets_one_where_the_site_asks(
    simulation, tmp_path, status, policy, starts
):
    _, nodes = run(simulation, tmp_path, status, **policy)
    assert ("comment" in nodes[0].detached) == starts


def test_one_node_waits_for_the_others_and_gives_up_on_slurm(simulation, tmp_path, monkeypatch):
    job, (n1, n2) = run(simulation, tmp_path, 1, admin_comment=True)
    monkeypatch.setenv("SLURM_JOB_ID", str(job))
    monkeypatch.setenv("SLURM_NODELIST", "n[1-2]")
    tries, published = [], []
    monkeypatch.setattr(job_comment, "put_verdict", lambda *_: tries.append(len(published)))

    def publish_and_comment(node):
        with node.context() as context:
            write_report(context)
            published.append(node)
            job_comment.comment_on_job(context)

    simulation.clock.after(3, lambda: publish_and_comment(n2))
    with pytest.raises(GpuHealthError, match="gets no AdminComment"):
        publish_and_comment(n1)
    assert tries == [2] * len(job_comment.PAUSES)
    assert not os.listdir(tmp_path / "fleet" / job_comment.CLAIMS)


@pytest.mark.parametrize(("age", "writes"), [(60, 0), (3600, 1)])
def test_a_killed_writers_claim_expires(simulation, tmp_path, monkeypatch, age, writes):
    job, (node, _) = run(simulation, tmp_path, 1, admin_comment=True)
    monkeypatch.setenv("SLURM_JOB_ID", str(job))
    monkeypatch.setattr(job_comment, "put_verdict", put := mock.Mock(return_value=True))
    claims = tmp_path / "fleet" / job_comment.CLAIMS
    for mark in (f"{job}.0", "99.0"):
        (claims / mark).mkdir(parents=True)
        os.utime(claims / mark, (time.time() - age,) * 2)
    with node.context() as context:
        write_report(context)
        job_comment.comment_on_job(context)
    assert (put.call_count, len(os.listdir(claims))) == (writes, 0 if writes else 2)
