"""The planner and the verdicts together, on made-up clusters."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.network import run, simulate
from slurm_gpuhealth.network.evidence import Layout
from slurm_gpuhealth.network.model import Measurement
from slurm_gpuhealth.network.plan import MAX_ROUNDS, next_round, run_rounds
from slurm_gpuhealth.network.verdict import conclude


def names(count):
    return [f"n{number}" for number in range(1, count + 1)]


def block(node, size):
    return f"b{(int(node[1:]) - 1) // size + 1}"


def report_of(count, answer, size=0, model=lambda node: "H100", in_blocks=0, **settings):
    """`answer` gives each test's GB/s or its outcome, or None for the usual 441."""

    def test(nodes):
        got = answer(set(nodes)) or 441
        if isinstance(got, str):
            return Measurement(nodes, got, why=f"an {got}")
        return Measurement(nodes, "ran", got, model=model(nodes[0]))

    blocks = {node: block(node, size) for node in names(in_blocks or count) if size}
    layout = Layout(dict.fromkeys(names(count), ""), blocks, **settings)
    return conclude(layout, run(layout, test))


def with_partner(bad, what=88):
    return lambda nodes: what if len(nodes) > 1 and nodes & set(bad) else None


def having(report, result):
    return {node.name for node in report.nodes if node.result == result}


def spans(nodes, size):
    return len({block(node, size) for node in nodes}) > 1


def test_one_slow_node_of_232():
    report = report_of(232, with_partner(["n117"]), size=8)
    assert (report.result, report.rounds) == ("fail", 4)
    assert report.summary == (
        "n117 is slow with 3 different good partners, 88 GB/s against 441; 231 nodes passed"
    )


@pytest.mark.parametrize("size", [0, 2, 3, 4])
@pytest.mark.parametrize("count", range(3, 10))
def test_every_way_that_up_to_half_of_a_small_set_can_be_bad(count, size):
    for bad in (bad for k in range(count // 2 + 1) for bad in combinations(names(count), k)):
        report = report_of(count, with_partner(bad), size)
        if not size:
            assert having(report, "fail") == set(bad) and not report.fabric, bad
            assert having(report, "pass") == set(names(count)) - set(bad), bad
        elif len(bad) <= 1 and count > 2 * size:
            assert having(report, "fail") == set(bad), bad
        assert having(report, "fail") <= set(bad), bad
        if len(bad) <= 1:
            assert not having(report, "pass") & set(bad), bad
            assert (report.result == "pass") == (not bad), bad


def test_every_other_node_of_a_large_set():
    bad = names(64)[::2]
    assert having(report_of(64, with_partner(bad)), "fail") == set(bad)


@pytest.mark.parametrize("outcome", ["wrong", "hung"])
def test_wrong_and_hung_fail_a_node(outcome):
    report = report_of(6, lambda nodes: "n3" in nodes and outcome)
    assert [(node.name, node.check) for node in report.nodes if node.result != "pass"] == [
        ("n3", f"network-{outcome}")
    ]


def test_errors_fail_nobody():
    report = report_of(6, with_partner(["n3"], "error"))
    assert (report.result, having(report, "inconclusive")) == ("inconclusive", {"n3"})
    assert report.summary == "1 node inconclusive (an error); 5 nodes passed"
    report = report_of(6, lambda nodes: "error")
    assert (report.rounds, len(having(report, "inconclusive"))) == (1, 6)


def test_one_node_and_two():
    assert "no like node" in report_of(1, with_partner([])).summary
    assert "not judged" in report_of(2, with_partner([])).nodes[0].why
    for report in (
        report_of(2, with_partner(["n1"]), min_gbps=200),
        report_of(2, with_partner(["n1"], "hung")),
    ):
        assert having(report, "inconclusive") == {"n1", "n2"}


def test_one_bad_pair_fails_neither_node():
    assert report_of(16, lambda nodes: nodes == {"n1", "n2"} and 88).result == "pass"
    report = report_of(16, lambda nodes: nodes == {"n1", "n2"} and "wrong")
    assert having(report, "inconclusive") == {"n1", "n2"}


def test_one_good_partner_is_not_enough():
    def answer(nodes):
        return "error" if nodes in ({"n1", "n3"}, {"n1", "n4"}) else with_partner(["n1"])(nodes)

    assert having(report_of(4, answer), "inconclusive") == {"n1"}


def test_congestion_twice_in_a_row_fails_nobody():
    speeds = iter([300, 150])  # after a first test with the bad n2

    def answer(nodes):
        return len(nodes) == 2 and (88 if "n2" in nodes else "n1" in nodes and next(speeds, None))

    assert having(report_of(16, answer), "fail") == {"n2"}


def test_a_quiet_moment_does_not_make_the_earlier_tests_slow():
    pairs = [("n1", "n2"), ("n1", "n3"), ("n2", "n3")]
    tests = [Measurement((node,), "ran", round=1) for node in names(3)]
    tests += [Measurement(p, "ran", (9, 9, 30)[at], round=at + 2) for at, p in enumerate(pairs)]
    assert not having(conclude(Layout(dict.fromkeys(names(3), "")), tests), "fail")


def test_a_node_that_is_slow_only_alone_is_inconclusive():
    report = report_of(6, lambda nodes: nodes == {"n2"} and 100)
    assert report.summary.startswith("1 node inconclusive (is slow alone, 100 GB/s against 441")


def test_each_model_is_compared_with_its_like():
    older = set(names(12)[::3])

    def answer(nodes):
        assert nodes <= older or not nodes & older
        return with_partner(["n4"], 40)(nodes) or (nodes <= older and 180)

    report = report_of(12, answer, model=lambda node: "A100" if node in older else "H100")
    assert report.summary == (
        "n4 is slow with 3 different good partners, 40 GB/s against 180; 11 nodes passed"
    )


@pytest.mark.parametrize(
    ("answer", "settings"),
    [
        (with_partner([]), {"min_gbps": 500}),
        (with_partner(names(16), "hung"), {}),
        (with_partner(names(16)[4:], "wrong"), {}),
    ],
)
def test_if_most_fail_the_set_up_is_blamed(answer, settings):
    report = report_of(16, answer, **settings)
    assert report.result == "inconclusive" and "check the set-up" in report.summary


@pytest.mark.parametrize("across_only", [True, False])
def test_a_bad_switch_names_its_block_and_no_node(across_only):
    def answer(nodes):
        return (spans(nodes, 4) or not across_only) and with_partner(names(8)[4:])(nodes)

    report = report_of(24, answer, size=4)
    assert report.result == "fail" and not having(report, "fail")
    assert [fault.blocks for fault in report.fabric] == [("b2",)]


@pytest.mark.parametrize("what", [88, "hung"])
def test_two_halves_that_pass_and_cannot_reach_each_other(what):
    report = report_of(6, lambda nodes: spans(nodes, 3) and what, size=3)
    assert report.result == "fail" and not having(report, "fail")
    assert [fault.blocks for fault in report.fabric] == [("b1", "b2")]


def test_a_group_that_fails_is_halved():
    report = report_of(32, lambda nodes: nodes >= set(names(8)) and 88)
    assert report.result == "fail" and not having(report, "fail")
    assert [fault.nodes for fault in report.fabric] == [tuple(names(8))]


def test_blocks_that_are_slower_across_by_design_pass():
    assert report_of(32, lambda nodes: spans(nodes, 8) and 220, size=8).result == "pass"
    racks = report_of(36, lambda nodes: spans(nodes, 18) and 100, 18, lambda node: "NVIDIA GB200")
    assert racks.result == "pass"


def test_an_adapter_that_shows_only_across_nvlink_domains():
    report = report_of(72, lambda nodes: spans(nodes, 18) and with_partner(["n5"])(nodes), size=18)
    assert having(report, "fail") == {"n5"} and len(having(report, "pass")) == 71


def test_what_may_be_an_uplink_fails_no_node():
    def routed_badly(bad):
        return lambda nodes: spans(nodes, 8) and with_partner(bad)(nodes)

    assert not having(report_of(48, routed_badly(["n1", "n3", "n5"]), size=8), "fail")
    only_one_tested = report_of(17, routed_badly(["n17"]), size=8, in_blocks=24)
    assert having(only_one_tested, "inconclusive") == {"n17"}


@given(st.integers(1, 20), st.integers(0, 5), st.randoms(use_true_random=False))
def test_whatever_the_tests_say_a_failure_has_two_partners_that_passed(count, size, rng):
    report = report_of(
        count, lambda nodes: rng.choice([441] * 5 + [88, "wrong", "hung", "error"]), size
    )
    assert report.rounds <= MAX_ROUNDS and [node.name for node in report.nodes] == names(count)
    assert all(node.why for node in report.nodes if node.result != "pass")
    places = [(test.round, node) for test in report.tests for node in test.nodes]
    assert len(places) == len(set(places))
    pairs = [test for test in report.tests if len(test.nodes) == 2]
    worked = {node for test in pairs if test.outcome == "ran" for node in test.nodes}
    for node in having(report, "fail"):
        bad = [t for t in pairs if node in t.nodes and t.outcome != "error" and t.busbw_gbps != 441]
        assert len({other for test in bad for other in test.nodes} & worked - {node}) >= 2


@pytest.mark.parametrize("seed", range(20))
def test_five_bad_nodes_of_232_with_noise(seed):
    found, _, false, missed = simulate(232, 5, 8, seed)
    assert (found <= 4, false, missed) == (True, 0, 0)


SIXTEEN = "abcdefghijklmnop"
EIGHT_PAIRS = "ab cd ef gh ij kl mn op"
MANY = "".join(chr(0x100 + number) for number in range(258))

# The rounds of docs/network.md, one rule to a row. A node is a letter. A row gives the blocks, the
# rounds after the first, and the next round. A test is slow with "-", and an error with "?".
ROUND_RULES = {
    "round 2 pairs neighbours": ("abcdef", [], "ab cd ef"),
    "round 2 pairs within each block": ("abcd efgh", [], "ab cd ef gh"),
    "round 2 pairs the odd nodes of blocks across them": ("abc def", [], "ab de cf"),
    "round 3 pairs across blocks": ("ab cd", ["ab cd"], "ac bd"),
    "round 3 makes new pairs where there are no blocks": ("abcd", ["ab cd"], "ac bd"),
    "a set of up to 16 gets one more round of new pairs": ("abcd", ["ab cd", "ac bd"], "ad bc"),
    "in it, each meets its other neighbour": (
        SIXTEEN,
        ["", EIGHT_PAIRS],
        "bc de fg hi jk lm no ap",
    ),
    "a set of 17 runs together in round 4": (SIXTEEN + "q", [EIGHT_PAIRS, "aq"], SIXTEEN + "q"),
    "in round 4 a good node still gets a test across blocks": (
        f"q {SIXTEEN}",
        [EIGHT_PAIRS, "aq"],
        "bq acdefghijklmnop",
    ),
    "after it, a small block holds up no large one": ("a bcde", ["bc de", "ab", "ac"], "abcde"),
    "the good nodes run together": ("abcd", ["ab cd", "ac bd", "ad bc"], "abcd"),
    "a job has up to 256 nodes": (
        MANY,
        ["", " ".join(map(str.__add__, MANY[::2], MANY[1::2]))],
        f"{MANY[:129]} {MANY[129:]}",
    ),
    "three quarters of the good nodes make a group": (
        "abcdefghxy",
        ["", "", "ab cd ef gh xy-"],
        "hx ay bcdefg",
    ),
    "fewer wait for the rest": ("abcdefghxyz", ["", "", "ab cd ef gh xy-"], "hx ay bz"),
    "a group that passes ends the run": ("abcd", ["ab cd", "ac bd", "ad bc", "abcd"], ""),
    "three nodes make no group": ("abc", ["ab", "ac", "bc"], ""),
    "each node of a bad pair gets a partner that passed": ("abcd", ["ab- cd"], "ad bc"),
    "a suspect gets another good partner": ("abcd", ["ab- cd", "ad- bc"], "ac bd"),
    "an odd node gets a good partner": ("abc", ["ab"], "ac"),
    "a failed group is halved": ("abcdef", ["ab cd ef", "", "", "abcdef-"], "abc def"),
    "only a failed half is halved again, and not into pairs": (
        "abcdefghij",
        ["ab cd ef gh ij", "", "", "abcdefghij-", "abcde- fghij"],
        "cde",
    ),
    "a third test confirms a fault": ("abcde", ["bc de", "ab-", "ac-"], "ae"),
    "but only where a partner is left": ("abc", ["bc", "ab-", "ac-"], ""),
    "partners that passed only afterwards are met again": ("abc", ["ab-", "ac-", "bc"], "ab"),
    "one such partner could prove nothing": ("abc", ["ab-", "ac?", "bc"], ""),
    "six tests are a node's last": (
        "abcdefghi",
        ["ab- hi", "ac-", "ad-", "ae-", "af-", "ag-"],
        "bi ch",
    ),
    "a steady fault with three partners is tested no more": (
        "abcdef",
        ["ab- cd ef", "af- bc", "ae-"],
        "bcdef",
    ),
    "two errors with good partners end a node's tests": (
        "abcdef",
        ["ab? cd ef", "af? bc", "de"],
        "bcdef",
    ),
    "the twelfth round is run": ("abcd", [*[""] * 9, "ab cd"], "abcd"),
    "no thirteenth round is": ("abcd", [*[""] * 10, "ab cd"], ""),
}


def measured(word, number):
    nodes = tuple(word.rstrip("-?!"))
    outcome = {"?": "error", "!": "hung"}.get(word[-1], "ran")
    speed = 88 if word[-1] == "-" else 441
    return Measurement(nodes, outcome, speed if outcome == "ran" else None, round=number)


def planned(blocks, rounds):
    block_of = {node: nodes for nodes in blocks.split() for node in nodes}
    layout = Layout(dict.fromkeys(block_of, ""), block_of if " " in blocks else {})
    tests = [measured(word, at + 1) for at, words in enumerate(rounds) for word in words.split()]
    return sorted("".join(sorted(nodes)) for nodes in next_round(layout, tests))


@pytest.mark.parametrize("rule", ROUND_RULES)
def test_the_next_round(rule):
    blocks, rounds, expected = ROUND_RULES[rule]
    alone = " ".join(blocks.replace(" ", ""))
    assert planned(blocks, [alone, *rounds]) == sorted(expected.split())


ALONE_RULES = {
    "round 1 tests each node alone": ([], "a b c"),
    "a node that could not run alone gets no partner": (["a? b c"], "bc"),
    "if none passes alone, the set-up is at fault": (["a! b! c!"], ""),
    "a node that was bad alone is tested again, when it is free": (["a b c-"], "ab c"),
    "but only once": (["a b c-", "ab c-", "ac", "bc"], ""),
}


@pytest.mark.parametrize("rule", ALONE_RULES)
def test_the_tests_of_one_node(rule):
    rounds, expected = ALONE_RULES[rule]
    assert planned("abc", rounds) == sorted(expected.split())


RUN_RULES = {
    "two nodes are tested alone, and then together": ("ab", ["a b", "ab"]),
    "of three, each meets both others": ("abc", ["a b c", "ab", "ca", "bc"]),
}


@pytest.mark.parametrize("rule", RUN_RULES)
def test_a_whole_run(rule):
    def measure(jobs, number):
        assert ["".join(nodes) for nodes in jobs] == rounds[number - 1].split()
        return [Measurement(nodes, "ran", 441) for nodes in jobs]

    nodes, rounds = RUN_RULES[rule]
    assert run_rounds(Layout(dict.fromkeys(nodes, "")), measure) == [
        measured(word, at + 1) for at, words in enumerate(rounds) for word in words.split()
    ]
