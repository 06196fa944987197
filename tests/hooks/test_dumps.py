"""The epilog finds a timed-out job's dumps, and the node that its ranks waited for."""

import os
import time

import pytest

from slurm_gpuhealth.export.report import write_report
from slurm_gpuhealth.hooks import dump_search, job_dumps
from tests.support.flight_recorder import Job, Op, data_parallel

TIMEOUT = (
    "[rank0]:[E ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=4, OpType=ALLREDUCE, NumelIn=1024, NumelOut=1024, Timeout(ms)=600000) ran "
    "for 600017 milliseconds before timing out.\n"
)


class Cluster:
    def __init__(self, simulation, root):
        self.simulation, self.work = simulation, root / "work"
        self.work.mkdir()
        self.output = self.work / "out"
        self.nodes = [simulation.node(name) for name in ("n1", "n2", "n3")]
        for node in self.nodes:
            node.configure(paths={"fleet": root / "fleet"})

    def run(self, hang, folder="traces", script="", output=TIMEOUT, age=0, then=None):
        """Run a job that leaves these dumps, and return each node's verdict."""
        slurm, clock = self.simulation.slurm, self.simulation.clock
        self.output.write_text(output)
        self.id = slurm.start_job("n1", "n2", "n3", uid=os.getuid(), stdout=str(self.output))
        slurm.scripts[self.id] = script
        for node in self.nodes:
            assert node.prolog(self.id)
        began = clock.time()
        clock.sleep(700)
        folder = self.work / folder.format(self.id)
        hang.write(folder, began=began + 1 - age, written=clock.time() - age)
        if then:
            then(folder)
        slurm.finish_job(self.id, status=1)
        for node in self.nodes:
            node.epilog(self.id, node_list="n[1-3]", node_count=3, work_dir=str(self.work))
        return [node.events("job")[-1] for node in self.nodes]

    @property
    def told(self):
        return [line for line in self.output.read_text().splitlines() if "gpuhealth:" in line]


@pytest.fixture
def cluster(simulation, tmp_path, monkeypatch):
    monkeypatch.setattr(dump_search, "OLD_DEFAULT", str(tmp_path / "tmp"))
    monkeypatch.setattr(dump_search, "_home", lambda job: str(tmp_path / "home"))
    return Cluster(simulation, tmp_path)


def stalled(rank, ranks=12):
    return data_parallel(ranks).hang({rank: 3})


def blamed(verdicts):
    return [verdict.detail["points_here"] for verdict in verdicts]


def test_the_owner_and_the_admin_read_which_node_the_others_waited_for(cluster):
    verdicts = cluster.run(stalled(6))
    assert blamed(verdicts) == [False, True, False]
    assert (verdicts[1].gpu, verdicts[1].detail["culprit_ranks"]) == (2, [6])
    assert cluster.told[0] == "gpuhealth: This job hung: the other ranks waited for rank 6, on n2."
    assert len(cluster.told) == 2 and not any(node.in_slurm.drained for node in cluster.nodes)
    for node in cluster.nodes:
        with node.context() as context:
            write_report(context)
    summary = cluster.nodes[0].json("job", cluster.id)
    assert (summary["culprit"], summary["gpu"], summary["basis"]) == ("n2", 2, "dumps")
    assert "n2 shows no fault of its own" in cluster.nodes[0].cli("job", cluster.id).stdout


@pytest.mark.parametrize(
    "where",
    [
        {"folder": "../home/.cache/torch"},
        {"folder": "../cache/torch", "script": "export XDG_CACHE_HOME=$PWD/../cache\n"},
        {"folder": "../home/.cache/torch", "script": "export XDG_CACHE_HOME=$PWD/../cache\n"},
        {"folder": "../tmp"},
        {"folder": "outputs/run1/comm_traces"},
        {
            "folder": "../scratch/{}",
            "script": "D=$SLURM_SUBMIT_DIR/../scratch\n"
            'export TORCH_FR_DUMP_TEMP_FILE="$D/${SLURM_JOB_ID}/comm_lib_trace_rank_"\n',
        },
        {
            "folder": "../elsewhere",
            "output": TIMEOUT + "Finished writing NCCLPG debug info to ../elsewhere/trace_0\n",
        },
    ],
)
def test_where_dumps_are_found(cluster, where):
    assert blamed(cluster.run(stalled(11), **where)) == [False, False, True]


def test_an_earlier_jobs_dumps_blame_nobody(cluster):
    assert not any(blamed(cluster.run(stalled(6), age=3600))) and not cluster.told


def test_one_torn_dump_does_not_make_an_earlier_jobs_count(cluster):
    def tear_one(folder):
        file, now = min(folder.iterdir()), cluster.simulation.clock.time()
        file.write_bytes(file.read_bytes()[:300])
        os.utime(file, (now, now))

    assert not any(blamed(cluster.run(stalled(6), age=3600, then=tear_one)))


def test_old_dumps_in_the_named_directory_do_not_hide_this_jobs(cluster):
    long_ago = cluster.simulation.clock.time() - 3600
    stalled(1).write(cluster.work.parent / "old", began=long_ago, written=long_ago)
    script = "export TORCH_FR_DUMP_TEMP_FILE=../old/comm_lib_trace_rank_\n"
    assert blamed(cluster.run(stalled(11), script=script)) == [False, False, True]


def test_what_a_rank_left_in_an_earlier_job_is_not_taken_for_this_ones(cluster):
    def replace_one(folder):
        long_ago = cluster.simulation.clock.time() - 3600
        stalled(1).write(folder, ranks=[9], began=long_ago, written=long_ago)

    assert blamed(cluster.run(stalled(9), then=replace_one)) == [False, False, True]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_another_users_files_blame_nobody(cluster):
    def give_away(folder):
        for file in folder.iterdir():
            os.chown(file, 12345, 12345)

    assert not any(blamed(cluster.run(stalled(6), folder="../tmp", then=give_away)))


def test_unlike_collectives_are_the_programs_fault(cluster):
    programs = [
        [Op("0"), Op("0", "broadcast" if rank == 5 else "all_reduce")] for rank in range(12)
    ]
    job = Job({"0": list(range(12))}, programs).hang(gpu_hangs=dict.fromkeys(range(12), 1))
    verdicts = cluster.run(job)
    assert {verdict.name for verdict in verdicts} == {"application"} and not any(blamed(verdicts))
    assert "rank 5 made another collective call" in cluster.told[0]


def test_only_the_third_hang_of_a_day_asks_for_a_diagnostic_and_only_there(cluster):
    drained = []
    for _ in range(3):
        cluster.run(stalled(6))
        with cluster.nodes[1].context() as context:
            drained.append(context.state.drain_record())
    assert drained[:2] == [None, None] and drained[2].diag_only
    assert not cluster.nodes[0].in_slurm.drained and not cluster.nodes[2].in_slurm.drained


def test_in_a_big_job_a_node_that_only_waited_reads_few_dumps(cluster, monkeypatch, tmp_path):
    def counting(files, seconds):
        with open(tmp_path / os.environ["SLURMD_NODENAME"] / "read", "a") as log:
            log.write("x" * len(files))
        return read_dumps(files, seconds)

    read_dumps = job_dumps.read_dumps
    monkeypatch.setattr(job_dumps, "read_dumps", counting)
    assert blamed(cluster.run(stalled(100, ranks=120))) == [False, False, True]
    counts = [len((node.root / "read").read_text()) for node in cluster.nodes]
    assert counts[0] == counts[2] == 120 and counts[1] < 50


def test_dumps_that_take_too_long_leave_the_verdict_as_it_was(cluster, monkeypatch):
    monkeypatch.setattr(job_dumps, "find_dumps", lambda *_: time.sleep(60))
    for node in cluster.nodes:
        node.configure(limits={"probe_seconds": 1})
    verdicts = cluster.run(stalled(6))
    assert {each.name for each in verdicts} == {"collective_timeout"} and not any(blamed(verdicts))


def test_observe_mode_writes_to_no_output(cluster):
    cluster.nodes[0].configure(policy={"mode": "observe"})
    assert blamed(cluster.run(stalled(6)))[1] and not cluster.told
