"""The demo's hang and slow link are found, wherever they are put."""

import pytest

from slurm_gpuhealth.demo.hang import hung_job
from slurm_gpuhealth.demo.slow_link import slow_link


def test_the_demo_shows_a_hang_and_a_slow_link(machine):
    shown = machine.cli("demo").stdout
    assert "hangs: no output and no work for 10 min; the others wait for rank 5 on sim1" in shown
    assert "waited for rank 5 in all_reduce #8812" in shown
    assert 'NodeName=sim17 State=DRAIN Reason="gpuhealth: network-slow ' in shown


@pytest.mark.parametrize("rank", [0, 7])
def test_the_late_rank_is_named_once_the_job_has_been_quiet_long_enough(rank):
    job = hung_job(rank)
    assert [sample.minute for sample in job.samples if sample.hang] == [15]
    assert job.samples[-1].hang.cause.endswith(f"rank {rank} on sim1 GPU{rank}")
    assert job.verdict.culprit_ranks == (rank,)


def test_a_job_that_draws_power_does_not_hang():
    assert not any(sample.hang for sample in hung_job(watts=(640,) * 6).samples)


@pytest.mark.parametrize("slow, drained", [("sim2", ["NodeName=sim2"]), ("none", [])])
def test_only_the_slow_node_is_drained(slow, drained):
    assert [command.split()[2] for command in slow_link(slow).commands] == drained
