"""What benchmarks/fuzz.py has found, and the samples that it starts from."""

import pytest

from tests.support.parsers import PARSERS, survives

FINDS = [
    ("node-set", b"7" * 113),
    ("slurm-conf", b"NodeName=n[1]&-2N5555555555[1-23]Hoste\n"),
]
# One value of a sample, and what it is replaced with.
EDITS = [
    ("fleet-history", '"gpus": [0, 1]', '"gpus": null'),
    ("fleet-history", '"gpus": [0, 1]', '"gpus": [[1]]'),
    ("fleet-history", '"gpus": [0]', '"gpus": 1'),
    ("fleet-history", '"started_at": 1799999100', '"started_at": []'),
    ("fleet-history", '"fault_time": 1799999910', '"fault_time": "x"'),
    ("fleet-history", '"witnessed": true', '"witnessed": 0'),
    ("fleet-history", '"advice": "wait"', '"advice": 1'),
    ("fleet-history", '"node_count": 2', '"node_count": 1.5'),
    ("fleet-history", '"array_id": 6', '"array_id": "x"'),
    ("fleet-history", '"uid": 1000', '"uid": -1'),
    ("fleet-history", '"job": 7', f'"job": {1 << 64}'),
    ("accept", '"checks"', '"x"'),
    ("fleet-state", '"tried": []', '"tried": 1'),
    ("fleet-state", '"findings": [', '"findings": 1, "x": ['),
]


@pytest.mark.parametrize(("parser", "value", "other"), EDITS)
def test_a_sample_with_one_bad_value_is_read_or_refused(parser, value, other):
    (seed,) = PARSERS[parser].seeds
    assert value in seed
    assert survives(parser, seed.replace(value, other).encode()) in ("read", "refused")


def test_figures_without_their_stage_are_no_result_of_a_node():
    (seed,) = PARSERS["accept"].seeds
    assert survives("accept", seed.replace('"loopback"', '"x"').encode()) == "refused"


@pytest.mark.parametrize(("parser", "data"), FINDS)
def test_a_find_is_read_or_refused(parser, data):
    assert survives(parser, data) in ("read", "refused")


@pytest.mark.parametrize("parser", PARSERS)
def test_the_fuzzers_samples_reach_past_the_first_refusal(parser):
    assert {survives(parser, seed.encode()) for seed in PARSERS[parser].seeds} == {"read"}
