"""Whatever happens to a cluster, the invariants hold. The model is in tests/support/model."""

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from slurm_gpuhealth.node.drain_record import close_record
from slurm_gpuhealth.recovery.plan import next_step
from tests.support.model import invariants
from tests.support.model.cluster import SITES, STEPS, Site, clusters
from tests.support.model.episodes import episode, failure_of, run, summary


def sampled(choices):
    return {name: st.sampled_from(values) for name, values in choices.items()}


def rule_for(step, choices):
    def take(self, **arguments):
        self.intact = False
        self.cluster.take(step, **arguments)
        self.intact = True

    take.__name__ = step
    return rule(**sampled(choices))(take)


class Machine(RuleBasedStateMachine):
    """Each step of the model is a rule. The model checks the invariants as things happen."""

    def __init__(self, make_cluster):
        super().__init__()
        self.make_cluster, self.intact = make_cluster, False

    @initialize(**sampled(SITES))
    def choose_site(self, **site):
        self.cluster = self.make_cluster(Site(**site))

    def teardown(self):
        if self.intact:
            self.cluster.settle()


for name, (_, choices) in STEPS.items():
    setattr(Machine, name, rule_for(name, choices))


@pytest.fixture
def make_cluster(tmp_path):
    with clusters(tmp_path) as make:
        yield make


def test_the_invariants_hold(tmp_path):
    quick = settings(max_examples=40, stateful_step_count=50, suppress_health_check=HealthCheck)
    with clusters(tmp_path, through_json=True) as make_cluster:
        run_state_machine_as_test(lambda: Machine(make_cluster), settings=quick)


def test_the_soaks_first_episodes_hold_and_reach_each_situation(make_cluster):
    seen = set().union(*(run(make_cluster, *episode(seed)) for seed in range(30)))
    assert seen >= {
        *(f"{what}s begun" for what in ("reset", "reboot", "diagnostic")),
        *(f"{what} killed" for what in ("prolog", "epilog", "periodic", "worker")),
        *(f"told {what}" for what in ("drain", "resume", "hidden-fault", "needs-person")),
        *("jobs stopped", "jobs that the breaker let start", "faults forgiven"),
        "nodes returned on request",
    }


FOUND_BY_THE_SOAK = {
    1677: "DCGM fails a second GPU of a node that waits for an RMA",
    2326: "the same, on a GPU with another fault, which a person then repairs",
    3286: "a reset by hand ends a pending remap and the Xid beside it",
    4143: "someone else's drain ends in the second in which the cap's drains are rewritten",
    4484: "a critical fault that a boot has ended is no way past the cap",
    4809: "a node that was left DOWN after a passing state boots again",
    5925: "someone else's drain ends, and a job comes while the cap is reached",
}


@pytest.mark.parametrize("seed", FOUND_BY_THE_SOAK)
def test_an_episode_that_the_soak_found_holds(make_cluster, seed):
    site, steps = episode(seed, variant_share=0)
    assert failure_of(make_cluster, site, steps) is None, FOUND_BY_THE_SOAK[seed]


def test_a_seed_gives_the_same_run(make_cluster):
    assert run(make_cluster, *episode(1)) == run(make_cluster, *episode(1))


def plan_as_if_idle(record, facts, recovery):
    return next_step(record, facts._replace(idle=True), recovery)


def close_while_down(context, record, node):
    close_record(context, record, "after its repair")


BREAKAGES = {
    "hooks.prolog.faults_affecting": (lambda *_: [], invariants.NO_JOB_ON_A_FAULT),
    "recovery.worker.resume": (lambda context, *_: context.clock.sleep(600), invariants.BACK),
    "node.transient.within": (lambda *_: False, invariants.NO_FALSE_DRAIN),
    "node.drain_record.owner_of": (lambda *_: "ours", invariants.REASON_STANDS),
    "model.slurm.NodeState.in_maintenance": (False, invariants.NO_REPAIR),
    "recovery.worker.next_step": (plan_as_if_idle, invariants.NO_REPAIR),
    "node.limits._drains_ahead": (lambda *_: 0, invariants.CAP_HOLDS),
    "node.context.Context.record_and_notify": (lambda *_: None, invariants.TOLD),
    "recovery.resume._leave_down": (close_while_down, invariants.TRUE_MESSAGES),
}


@pytest.mark.parametrize("part", BREAKAGES)
def test_each_invariant_fails_once_the_product_is_broken(make_cluster, monkeypatch, part):
    replacement, invariant = BREAKAGES[part]
    monkeypatch.setattr(f"slurm_gpuhealth.{part}", replacement)
    episodes = (episode(seed)[1] for seed in range(100))
    failures = (summary(failure_of(make_cluster, Site(), steps)) for steps in episodes)
    assert invariant in failures


N1 = {"node": "n1"}
ASKS = [("admin_drains", N1), ("admin_validates", N1), ("wait", {"seconds": 5})]
BROKEN_VALIDATIONS = {
    invariants.NO_JOB_ON_A_FAULT: (
        {"_latched": lambda *_: [], "_test": lambda *_: "untested"},
        [("fault", {**N1, "name": "xid-95", "gpu": 0}), ("periodic", N1), *ASKS],
    ),
    invariants.REASON_STANDS: (
        {"_require_same_drain": lambda *_: None},
        [*ASKS, ("admin_drains", N1)],
    ),
}


def test_the_same_drain_given_again_in_its_second_is_still_the_one_to_validate(make_cluster):
    steps = [*ASKS[:2], ("admin_resumes", N1), ("admin_drains", N1)]
    assert failure_of(make_cluster, Site(), steps) is None


@pytest.mark.parametrize("invariant", BROKEN_VALIDATIONS)
def test_a_broken_validation_fails_an_invariant(make_cluster, monkeypatch, invariant):
    replacements, steps = BROKEN_VALIDATIONS[invariant]
    assert failure_of(make_cluster, Site(), steps) is None
    for name, replacement in replacements.items():
        monkeypatch.setattr(f"slurm_gpuhealth.recovery.requested_validation.{name}", replacement)
    assert summary(failure_of(make_cluster, Site(), steps)) == invariant
