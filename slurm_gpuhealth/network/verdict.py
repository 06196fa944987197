"""Say from the tests which nodes fail, and what is the fabric's or the set-up's. It is pure."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Optional

from slurm_gpuhealth.checks.external import NETWORK_HUNG, NETWORK_SLOW, NETWORK_WRONG
from slurm_gpuhealth.model.text import pluralize, shorten
from slurm_gpuhealth.network.evidence import PAIR_SCOPES, Evidence, Graded, Layout, weigh
from slurm_gpuhealth.network.model import (
    FabricFault,
    Measurement,
    NetworkReport,
    NodeVerdict,
    Result,
)
from slurm_gpuhealth.network.nccl_output import speed

_CHECKS = {"wrong": NETWORK_WRONG, "hung": NETWORK_HUNG, "slow": NETWORK_SLOW}  # gravest first
_VERBS = {"wrong": "gives wrong results", "hung": "hangs", "slow": "is slow"}
_MOST_NAMED = 5


def conclude(
    layout: Layout, tests: Sequence[Measurement], left_out: Mapping[str, str] = {}
) -> NetworkReport:
    verdicts = {
        test.nodes[0]: NodeVerdict(test.nodes[0], "inconclusive", test.why)
        for test in tests
        if test.round == 1
    }
    fabric: list[FabricFault] = []
    for evidence in weigh(layout, tests):
        judge = _Judge(evidence)
        verdicts.update((node, judge.verdict(node)) for node in evidence.nodes)
        fabric += judge.fabric
    untested = (NodeVerdict(name, "inconclusive", why) for name, why in left_out.items())
    nodes = (*verdicts.values(), *untested)
    results = {node.result for node in nodes}
    result: Result = "pass" if results == {"pass"} else "inconclusive"
    result = "fail" if fabric or "fail" in results else result
    rounds = tests[-1].round if tests else 0
    return NetworkReport(
        result, _summary(nodes, fabric), nodes, tuple(fabric), rounds, tuple(tests)
    )


class _Judge:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._block_sizes = Counter(evidence.layout.blocks.values())
        # What strikes most nodes is no fault of each: a library, a variable, a floor set too high.
        self._set_up = len(evidence.good) * 2 < len(evidence.nodes) and len(evidence.nodes) > 2
        self.fabric = [] if self._set_up else [*self._bad_blocks(), *self._bad_groups()]

    def verdict(self, node: str) -> NodeVerdict:
        evidence = self._evidence
        pairs = evidence.pairs_of(node)
        passes = [each for each in pairs if each.grade == "pass"] or pairs
        gbps = max((each.test.busbw_gbps or 0 for each in passes), default=0) or None
        against = self._failing_tests(node)
        if against and not self._set_up:
            grade = next(grade for grade in _CHECKS if any(e.grade == grade for e in against))
            partners = len({each.partner(node) for each in against})
            why = f"{_VERBS[grade]} with {partners} different good partners"
            gbps = median(each.test.busbw_gbps or 0 for each in against) or None
            return NodeVerdict(
                node, "fail", why + self._figures(against), gbps, _CHECKS[grade].name
            )
        if doubt := self._doubt(node):
            return NodeVerdict(node, "inconclusive", doubt, gbps)
        unjudged = evidence.pair_count == 1 and not evidence.layout.min_gbps
        note = "its speed is not judged: there is no other pair, and no floor" if unjudged else ""
        return NodeVerdict(node, "pass", note, gbps)

    def _failing_tests(self, node: str) -> list[Graded]:
        """Return the tests that fail the node, if any do."""
        evidence = self._evidence
        for scope in PAIR_SCOPES:
            if evidence.is_faulty(node, scope) and (scope == "within" or self._uplinks_work(node)):
                return evidence.against(node, scope)
        return []

    def _uplinks_work(self, node: str) -> bool:
        """Return whether the rest of its block reaches other blocks well.

        One bad uplink of several slows whichever pairs are routed over it.
        """
        evidence = self._evidence
        block = evidence.block[node]
        mates = [evidence.tests["across"][mate] for mate in evidence.members[block] if mate != node]
        troubled = sum(any(each.bad for each in tests) for tests in mates)
        passed = any(mate in evidence.passed["across"] for mate in evidence.members[block])
        return (passed and troubled <= max(1, len(mates) // 8)) or self._block_sizes[block] == 1

    def _doubt(self, node: str) -> str:
        """Return what keeps a node that does not fail from passing, or ""."""
        evidence = self._evidence
        pairs, alone = evidence.pairs_of(node), evidence.tests["alone"][node]
        trouble = [each for each in pairs if each.grade != "pass"]
        if node not in evidence.passed["alone"] and (node in evidence.good or not pairs):
            return f"{self._words(alone[-1:], ' alone')}; run gpuhealth diag on it"
        if not pairs:
            return "no like node could be its partner, so its network is not tested"
        if not trouble and alone[0].grade != "wrong":
            return ""
        if self._set_up and node not in evidence.good:
            return f"most nodes fail, so check the set-up: {self._words(trouble, ' in pairs')}"
        for scope in PAIR_SCOPES:
            tests = [] if node in evidence.passed[scope] else evidence.tests[scope][node]
            if node in evidence.good:
                tests = [each for each in tests if not self._failing_tests(each.partner(node))]
            if tests:
                words = self._words(tests, " across blocks" if scope == "across" else " in pairs")
                if not any(each.bad for each in tests):
                    return words
                if scope == "across" and evidence.is_faulty(node, scope):
                    return f"{words}, but the cause may be its block's uplinks"
                return f"{words}, but not with two partners that passed"
        wrong = (each for each in trouble if each.grade == "wrong")
        if alone[0].grade == "wrong" or any(
            not self._failing_tests(e.partner(node)) for e in wrong
        ):
            return "one of its tests gave wrong results, and others did not; test it again"
        return ""

    def _bad_blocks(self) -> Iterator[FabricFault]:
        """Yield each block none of whose nodes does well, where those of other blocks do."""
        evidence = self._evidence
        for block, nodes in evidence.members.items():
            if not block or len(nodes) < 2 or any(map(self._failing_tests, nodes)):
                continue
            for scope in PAIR_SCOPES:
                bad = [[each for each in evidence.tests[scope][n] if each.bad] for n in nodes]
                passed = evidence.passed[scope]
                if passed and sum(map(bool, bad)) > 1 and passed.keys().isdisjoint(nodes):
                    where = " across blocks" if scope == "across" else " within it"
                    words = self._words([each for tests in bad for each in tests], where)
                    why = f"block {block}: each node {words}; check its switch and uplinks"
                    yield FabricFault((block,), tuple(nodes), why)
                    break
        across = [each for tests in evidence.tests["across"].values() for each in tests if each.bad]
        if across and evidence.passed["within"] and not evidence.passed["across"]:
            what = f"pairs pass within blocks, but each across {self._words(across, '')}"
            yield self._between(evidence.nodes, what)

    def _bad_groups(self) -> Iterator[FabricFault]:
        """Yield each group that fails though its halves do not."""
        evidence = self._evidence
        for nodes, graded in evidence.groups.items():
            halves = (evidence.groups.get(half) for half in evidence.halves(nodes))
            if graded.bad and not any(half and half.bad for half in halves):
                words = self._words([graded], "")
                yield self._between(
                    nodes, f"{len(nodes)} nodes pass in parts, but the whole {words}"
                )

    def _between(self, nodes: Sequence[str], what: str) -> FabricFault:
        blocks = tuple(filter(None, dict.fromkeys(self._evidence.block[node] for node in nodes)))
        where = (
            f"of {shorten(', '.join(blocks), 80)}" if blocks else f"from {nodes[0]} to {nodes[-1]}"
        )
        return FabricFault(blocks, tuple(nodes), f"{what}; check the switches {where}")

    def _words(self, tests: Sequence[Graded], where: str) -> str:
        """Say what happened in tests that did not pass, as "is slow alone, 88 GB/s against 441"."""
        for grade, verb in _VERBS.items():
            if alike := [each for each in tests if each.grade == grade]:
                past = f" ({alike[0].test.why})" if grade == "hung" else ""
                return verb + where + self._figures(alike) + past
        return tests[-1].test.why

    def _figures(self, tests: Sequence[Graded]) -> str:
        if any(each.grade != "slow" for each in tests):
            return ""
        gbps = median(each.test.busbw_gbps or 0 for each in tests)
        floor: Optional[float] = self._evidence.layout.min_gbps
        usual = tests[0].usual or 0
        against = f"a floor of {floor:g}" if floor and gbps < floor > usual else speed(usual)
        return f", {speed(gbps)} GB/s against {against}"


def _summary(nodes: Sequence[NodeVerdict], fabric: Sequence[FabricFault]) -> str:
    failed = [node for node in nodes if node.result == "fail"]
    parts = [f"{node.name} {node.why}" for node in failed] + [fault.why for fault in fabric]
    if len(parts) > _MOST_NAMED:
        parts[_MOST_NAMED:] = [f"{len(parts) - _MOST_NAMED} more faults"]
    unsure = [node.why for node in nodes if node.result == "inconclusive"]
    if unsure:
        why = f" ({unsure[0]})" if len(set(unsure)) == 1 else ""
        parts.append(f"{pluralize(len(unsure), 'node')} inconclusive{why}")
    passed = len(nodes) - len(failed) - len(unsure)
    if passed:
        parts.append(f"{pluralize(passed, 'node')} passed")
    return "; ".join(parts)
