import json
import pickle
import random

import pytest

from slurm_gpuhealth import api
from slurm_gpuhealth.classify.flight_recorder.parse import parse_dump
from slurm_gpuhealth.classify.flight_recorder.read import DumpFile
from slurm_gpuhealth.classify.flight_recorder.run import newest_run
from slurm_gpuhealth.classify.flight_recorder.waits import find_hang
from tests.support import job_logs
from tests.support.flight_recorder import (
    BEGAN,
    PREFIX,
    TIMEOUT,
    Job,
    Op,
    as_json,
    data_parallel,
    parallel_3d,
)
from tests.support.shared_data import DATA, needs_data

FORMS = {
    "whole": {},
    "wrapped": {"size": 24},
    "only active": {"only_active": True},
    "PyTorch 2.4": {"version": "2.2"},
    "PyTorch 2.3": {"version": "1.5"},
}


def hang_of(documents, written=BEGAN + TIMEOUT + 9, encode=pickle.dumps, timed_out=False):
    files = {DumpFile(str(rank), rank, ""): one for rank, one in documents.items()}
    run = newest_run({file: parse_dump(encode(one), written) for file, one in files.items()})
    hang = find_hang(run, timed_out)
    return hang.kind, sorted(hang.culprits)


def dumps(job, without=(), **form):
    return {rank: job.dump(rank, **form) for rank in range(len(job.done)) if rank not in without}


def as_gloo(documents, timed_out=False):
    for document in documents.values():
        document["pg_config"] = {"": {"name": "", "desc": "", "ranks": "[]"}}
        for entry in document["entries"]:
            name = entry["profiling_name"].replace("nccl", "gloo")
            entry.update(state="scheduled", profiling_name=name)
            entry["retired"] |= timed_out
    return documents


@needs_data
@pytest.mark.parametrize("case", ["gpu_error_1st", "lock_gil_2nd"])
def test_published_hangs_also_with_any_one_dump_missing(case):
    folder = DATA / "hangs" / case
    expected = json.loads((folder / "case.json").read_text())["culprit_ranks"]
    result = api.classify(flight_recorder=folder)
    assert (result.culprit_ranks, result.category) == (expected, "collective_timeout")
    assert not result.drain
    parsed = {
        DumpFile("", rank, ""): parse_dump((folder / f"_dump_{rank}").read_bytes())
        for rank in range(16)
    }
    for lost in parsed:
        run = newest_run({file: dump for file, dump in parsed.items() if file != lost})
        culprits = find_hang(run).culprits
        # Rank 12 is in a call with rank 13 alone, so it seems to wait for it.
        assert culprits == ({13} if (expected, lost.rank) == ([12], 13) else set(expected)), lost


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("fault", ["stalls", "dies", "gpu hangs"])
def test_the_rank_behind_chains_of_waiting(form, batched, fault):
    draw = random.Random(f"{form}{batched}{fault}")
    for _ in range(2):
        job = parallel_3d(steps=5, ahead=draw.choice([1, 2, 7]), batched=batched)
        rank = draw.randrange(16)
        step = len(job.programs[rank]) // 5
        at = {rank: draw.randrange(3 * step, 4 * step)}
        job.hang(gpu_hangs=at) if fault == "gpu hangs" else job.hang(stalls=at)
        documents = dumps(job, at if fault == "dies" else (), **FORMS[form])
        kind, culprits = hang_of(documents, encode=draw.choice([pickle.dumps, as_json]))
        if fault == "gpu hangs":
            # Its call has been issued, so those that are in the call with it look the same.
            op = job.programs[rank][at[rank]]
            partners = [peer for _, peer in op.peers] or job.groups[op.group]
            assert set(culprits) <= {rank, *partners}, (at, job.ahead)
            assert rank in culprits or (kind, op.group) == ("stuck", "0"), (at, job.ahead)
        else:
            assert (kind, culprits) == ("stall", [rank]), (at, job.ahead)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("batched", [False, True])
def test_a_job_that_ended_has_no_culprit_even_with_a_dump_missing(form, batched):
    assert hang_of(dumps(parallel_3d(batched=batched), [5], **FORMS[form])) == ("none", [])


def test_a_rank_that_is_late_explains_the_wait_of_one_with_no_dump():
    job = data_parallel().hang(stalls={2: 4})
    assert hang_of(dumps(job, [1])) == ("stall", [2])


def test_the_highest_rank_is_missing():
    assert hang_of(dumps(data_parallel().hang({3: 4}), [3])) == ("stall", [3])
    pairs = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3]}
    job = Job(pairs, [[Op("12"[rank // 2]), Op("0")] * 3 for rank in range(4)]).hang({3: 4})
    assert hang_of(as_gloo(dumps(job, [3]))) == ("stall", [3])


def test_one_nodes_dumps_blame_no_other_node():
    job = data_parallel(32).hang({20: 4})
    assert hang_of(dumps(job, range(8, 32))) == ("unseen", [])


def test_a_rank_that_never_made_a_call():
    assert hang_of(dumps(data_parallel().hang({1: 0}))) == ("stall", [1])


def test_all_ranks_in_one_call_point_at_none_unless_one_has_not_started_it():
    documents = dumps(data_parallel().hang(gpu_hangs={1: 4}))
    assert hang_of(documents) == ("stuck", [])
    for rank in (0, 2, 3):
        documents[rank]["entries"][-1]["state"] = "started"
    assert hang_of(documents) == ("stall", [1])


@pytest.mark.parametrize(("ahead", "kind"), [(1, "deadlock"), (2, "cycle")])
def test_a_circle_has_no_culprit(ahead, kind):
    one, two = Op("1"), Op("2")
    groups = {"0": [0, 1], "1": [0, 1], "2": [0, 1]}
    job = Job(groups, [[one, two, one, two], [one, two, two, one]], ahead).hang()
    assert hang_of(dumps(job)) == (kind, [])


def test_a_receive_that_was_posted_early_hides_no_culprit():
    world, early = Op("0"), Op("0", peers=(("recv", 0),))
    job = Job({"0": [0, 1, 2]}, [[world, world], [world, early, world], [world, world]]).hang()
    assert hang_of(dumps(job)) == ("stall", [1])


@pytest.mark.parametrize(
    ("odd", "found"),
    [
        (Op("0", "broadcast"), ("mismatch", [2])),
        (Op("0", elements=7), ("mismatch", [2])),
    ],
)
def test_unlike_collectives_under_one_number(odd, found):
    job = data_parallel().hang(gpu_hangs={2: 4})
    job.programs[2][4] = odd
    assert hang_of(dumps(job)) == hang_of(as_gloo(dumps(job), timed_out=True)) == found


def test_unequal_shares_and_namesakes_are_no_mismatch():
    shares = [[Op("0", "all_to_all", elements=rank)] * 3 for rank in range(4)]
    assert hang_of(dumps(Job({"0": [0, 1, 2, 3]}, shares).hang({1: 2}))) == ("stall", [1])
    programs = [[Op("1")] * 3] * 2 + [[Op("2", "broadcast")] * 3] * 2
    documents = dumps(Job({"1": [0, 1], "2": [2, 3]}, programs).hang({3: 2}))
    for rank in (2, 3):
        documents[rank] = json.loads(json.dumps(documents[rank]).replace('"2"', '"1"'))
    assert hang_of(documents) == ("stall", [3])


def test_nccl_retires_a_call_that_timed_out():
    documents = dumps(data_parallel().hang({2: 4}))
    for document in documents.values():
        document["entries"][-1]["retired"] = True
    assert hang_of(documents, written=BEGAN + 5) == ("stall", [2])


def test_gloo_retires_a_failed_call_like_any_other():
    job = data_parallel().hang({2: 4})
    late = as_gloo(dumps(job), timed_out=True)
    assert hang_of(late) == ("stall", [2])
    assert hang_of(late, written=BEGAN + 1) == ("none", [])  # rank 2 only dumped earlier
    del late[2]
    assert hang_of(late, written=BEGAN + TIMEOUT + 0.5) == ("stall", [2])
    assert hang_of(late, timed_out=True) == ("stall", [2])
    assert hang_of(late) == ("none", [])  # the end of a healthy job looks the same


def test_a_wait_of_the_usual_length_is_no_hang():
    documents = dumps(data_parallel(calls=9).hang({2: 8}))
    for document in documents.values():
        for at, entry in enumerate(document["entries"]):
            entry["time_created_ns"] = (BEGAN + 2 * at) * 10**9
    assert hang_of(documents, written=BEGAN + 17) == ("none", [])
    assert hang_of(documents, written=BEGAN + 30) == ("stall", [2])


@pytest.mark.parametrize("earlier", [30, 86400])
@pytest.mark.parametrize("copied", [False, True])
def test_dumps_of_an_earlier_and_larger_run_are_set_aside(tmp_path, earlier, copied):
    old = data_parallel(8, calls=40).hang({1: 30})
    old.write(tmp_path, began=BEGAN - earlier, written=not copied and BEGAN - earlier + 9)
    new = data_parallel().hang({2: 4})
    new.write(tmp_path, ranks=[0, 1, 3], written=not copied and BEGAN + TIMEOUT)
    result = api.classify(flight_recorder=tmp_path)
    stale = ", ".join(f"{PREFIX}{rank}" for rank in (2, 4, 5, 6, 7))
    assert result.culprit_ranks == [2]
    assert result.evidence[-1] == f"stale, from an earlier run: {stale}"


@pytest.mark.parametrize(
    ("began", "written", "form"),
    [(-30, None, {}), (-9000, None, {"size": 5}), (-30, -20, {"size": 5})],
)
def test_an_earlier_run_of_the_same_size(tmp_path, began, written, form):
    options = {"began": BEGAN + began, "written": written and BEGAN + written}
    data_parallel(calls=40).write(tmp_path, **options, **form)
    data_parallel(calls=40).hang({2: 20}).write(tmp_path, ranks=[0, 1, 3], **form)
    assert api.classify(flight_recorder=tmp_path).culprit_ranks == [2]


def test_the_dumps_name_the_rank_and_the_logs_keep_a_cause_that_they_show(tmp_path):
    data_parallel(16).hang({10: 4}).write(tmp_path / "dumps")
    start = "gpu07:51:88 [2] NCCL INFO comm 0x55 rank 10 nranks {} cudaDev 2 busId 3b000 - Init\n"
    log = tmp_path / "log"
    log.write_text(start.format(16) + start.format(12).replace("07", "09") + job_logs.TIMEOUT)
    result = api.classify(log, flight_recorder=tmp_path / "dumps")
    assert (result.rank, result.host, result.gpu) == (10, "gpu07", 2)
    assert (result.cause, result.suspect) == ("the other ranks waited for rank 10", False)
    log.write_text(job_logs.ECC)
    result = api.classify(log, flight_recorder=tmp_path / "dumps")
    assert (result.category, result.culprit_ranks, result.drain) == ("gpu_hardware", [10], False)


@pytest.mark.parametrize("call", ["ncclCommInitRank", "[Rank 2] ncclCommInitRankConfig"])
def test_the_start_up_lines_of_later_releases_of_nccl_name_the_host(tmp_path, call):
    data_parallel(4).hang({2: 4}).write(tmp_path / "dumps")
    start = f"gpu07:51:88 [2] NCCL INFO {call} comm 0x55 rank 2 nranks 4 cudaDev 2 nvmlDev 2\n"
    (tmp_path / "log").write_text(start + job_logs.TIMEOUT)
    assert api.classify(tmp_path / "log", flight_recorder=tmp_path / "dumps").host == "gpu07"


def test_without_dumps_the_rank_that_waited_is_not_named(tmp_path):
    (tmp_path / "log").write_text(job_logs.TIMEOUT + "\nsrun: error: n1: task 0: Aborted\n")
    result = api.classify(tmp_path / "log")
    assert (result.category, result.rank, result.host) == ("collective_timeout", None, None)
