"""Which rank the others wait for, in each form of NCCL's answer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_gpuhealth.watch.ras import Rank, parse_status
from tests.support.nccl_ras import json_status, text_status

EVEN = dict.fromkeys(range(8), 9)
AT_5 = "GPU 1 managed by process 1005 on node 192.0.2.2"
RANK_5 = Rank("192.0.2.2", 1005, 1, 5)
BEHIND = """#0-0 (27a079b828ff1a75) MISMATCH
  Communicator ranks have different AllReduce operation counts
  7 ranks have launched up to operation {0}
  Rank 5 has launched up to operation {1} -- {2}

"""
DEAD = """DEAD
  1 job process is considered dead (unreachable via the RAS network)
  Process 1005 on node 192.0.2.2 managing GPU 1

#0-0 (cf264af53edbe986) INCOMPLETE
  Missing communicator data from 1 rank
"""
ANSWERS = {
    "a rank behind": (json_status(EVEN | {5: 8}), [RANK_5]),
    "those that wait for it are behind elsewhere": (
        json_status(EVEN, {4: 3, 5: 2}, {0: 7, 4: 6}, {1: 7, 5: 6}),
        [RANK_5],
    ),
    "a silent rank": (json_status(EVEN | {2: 8}, silent=[5]), [RANK_5._replace(silent=True)]),
    "the missing comma of 2.28.9": (
        json_status(EVEN, silent=[5], comma=False),
        [RANK_5._replace(silent=True)],
    ),
    "no communicator of the whole job": (
        json_status({0: 1, 1: 1}, {4: 3, 5: 2}),
        [RANK_5._replace(rank=None)],
    ),
    "ranks that wait for each other": (json_status({0: 1, 1: 2}, {0: 2, 1: 1}), []),
    "text": (text_status(warnings=BEHIND.format(9, 8, AT_5)), [RANK_5]),
    "text, with CUDA_VISIBLE_DEVICES": (
        text_status(warnings=BEHIND.format(9, 8, AT_5.replace("GPU 1", "GPU 0 (NVML 1)"))),
        [RANK_5],
    ),
    "text, of a small communicator": (
        text_status(warnings=BEHIND.format(9, 8, AT_5), groups=[(2, 8, 16)]),
        [RANK_5._replace(rank=None)],
    ),
    "text, naming only a rank that is ahead": (text_status(warnings=BEHIND.format(8, 9, AT_5)), []),
    "text, of ranks that have launched nothing": (
        text_status(
            warnings="#0-0 (27a0) MISMATCH\n"
            "  Communicator ranks have different AllGather operation counts\n"
            "  6 ranks have launched up to operation 1\n"
            "  2 ranks have not launched any operations\n"
            f"  Rank 5 -- {AT_5}\n  Rank 6 -- GPU 2 managed by process 1006 on node 192.0.2.2\n\n"
        ),
        [RANK_5, Rank("192.0.2.2", 1006, 2, 6)],
    ),
    "text, of a dead rank": (
        text_status(f"{DEAD}  Rank 5 -- {AT_5}\n\n"),
        [RANK_5._replace(silent=True)],
    ),
    "text of 2.24, of a dead rank": (
        text_status(f"{DEAD}  The missing rank: 5\n\n"),
        [RANK_5._replace(gpu=None, silent=True)],
    ),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_the_ranks_that_are_waited_for(name):
    answer, culprits = ANSWERS[name]
    status = parse_status(answer)
    assert status.stuck and list(status.culprits) == culprits


@pytest.mark.parametrize(
    "answer",
    [
        json_status(EVEN),
        json_status(EVEN, absent=[5]),
        text_status(),
        text_status(
            warnings="#0-0 (9e17) MISMATCH\n  Communicator ranks have different status\n"
            f"  7 ranks have status RUNNING\n  Rank 5 has status FINALIZE -- {AT_5}\n\n"
        ),
    ],
    ids=["equal counts", "a rank has left", "text", "text, a rank is leaving"],
)
def test_nobody_is_waited_for(answer):
    status = parse_status(answer)
    assert (status.stuck, status.culprits) == (False, ())


def test_unequal_counts_before_2_26_prove_no_hang_as_cuda_graphs_skew_them():
    behind = BEHIND.format(9, 8, AT_5).replace("AllReduce", "collective")
    status = parse_status(text_status(warnings=behind))
    assert (status.stuck, status.culprits) == (False, (RANK_5,))
    dead, incomplete = DEAD.split("\n\n")
    assert parse_status(text_status(f"{dead}\n\n", behind)).stuck
    assert parse_status(text_status(f"{incomplete}\n", behind)).stuck


def test_the_digest_changes_with_the_counts_alone():
    def text(count):
        return text_status(warnings=BEHIND.format(count, count - 1, AT_5))

    assert parse_status(text(9)).digest != parse_status(text(10)).digest
    assert parse_status(text(9)).digest == parse_status(text(9).replace("0.01s", "2.05s")).digest
    later = json_status(dict.fromkeys(EVEN, 10))
    assert parse_status(json_status(EVEN)).digest != parse_status(later).digest


def test_only_addresses_and_numbers_are_taken_from_an_answer():
    answer = json_status(EVEN | {5: 8}).replace("192.0.2.2", "<!channel> n7").replace("1005", '"x"')
    assert parse_status(answer).culprits == (Rank("an unknown node", 0, 1, 5),)


@pytest.mark.parametrize(
    "answer",
    ["", "HTTP/1.1 400 Bad Request\r\n", "{}", '{"communicators": [1]}', "{" + '"a":[' * 100_000],
    ids=lambda answer: answer[:20],
)
def test_another_answer_says_nothing(answer):
    assert parse_status(answer) is None


@given(st.sampled_from([answer for answer, _ in ANSWERS.values()]), st.data())
def test_a_damaged_answer_is_no_crash(answer, data):
    start = data.draw(st.integers(0, len(answer)))
    junk = data.draw(st.sampled_from(["", "null", "[]", '"x"', "-1", "1e999", "\n", "\ud800"]))
    status = parse_status(answer[:start] + junk + answer[start + data.draw(st.integers(0, 9)) :])
    assert status is None or all(isinstance(rank.pid, int) for rank in status.culprits)
