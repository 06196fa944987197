"""Choose the next round of tests from those so far. It is pure; a node is in one test a round."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import zip_longest

from slurm_gpuhealth.network.evidence import PAIR_SCOPES, Evidence, Layout, Scope, weigh
from slurm_gpuhealth.network.model import Measurement

Round = list[tuple[str, ...]]

MAX_ROUNDS = 12
_SMALL = 16  # in so small a set, two pairings may well have a bad node in every pair
_MAX_GROUP = 256
_MAX_ERRORS = 2
_MAX_TESTS = 6  # of a node in one scope
_FARTHEST = 300  # that a partner is looked for, which keeps a round's planning linear


def run_rounds(
    layout: Layout, measure: Callable[[Round, int], Iterable[Measurement]]
) -> list[Measurement]:
    """Have `measure` run each round, given with its number, and return all the tests."""
    tests: list[Measurement] = []
    while planned := next_round(layout, tests):
        number = tests[-1].round + 1 if tests else 1
        tests += [test._replace(round=number) for test in measure(planned, number)]
    return tests


def next_round(layout: Layout, tests: Sequence[Measurement]) -> Round:
    """Return the nodes of each test to run now, or nothing if the run is over."""
    if not tests:
        return [(node,) for node in layout.kinds]
    number = tests[-1].round + 1
    if number > MAX_ROUNDS:
        return []
    return [nodes for like in weigh(layout, tests) for nodes in _Planner(like, number).plan()]


class _Planner:
    def __init__(self, evidence: Evidence, number: int) -> None:
        self._evidence = evidence
        self._number = number
        self._free = set(evidence.nodes)
        self._round: Round = []
        # In these rounds every node gets a new partner, whatever it has shown.
        self._screening = number <= (4 if len(evidence.nodes) <= _SMALL else 3)
        blocks = list(evidence.members.values())
        mixed = [node for row in zip_longest(*blocks) for node in row if node]
        self._rows: dict[Scope, list[list[str]]] = {
            "within": blocks,
            "across": [mixed] if len(blocks) > 1 else [],
        }

    def plan(self) -> Round:
        evidence = self._evidence
        if not evidence.passed["alone"]:  # the set-up is at fault
            return []
        self._free -= {
            node
            for scope in PAIR_SCOPES
            for node in evidence.tests[scope].keys() - evidence.passed[scope].keys()
            if evidence.is_settled(node, scope)
        }
        for scope in PAIR_SCOPES:
            self._clear(scope)
        if self._screening:
            self._screen()
        else:
            self._groups()
        for node in evidence.nodes:
            if node not in evidence.passed["alone"] and len(evidence.tests["alone"][node]) == 1:
                self._add((node,))
        return self._round

    def _clear(self, scope: Scope) -> None:
        """Give a test to each node that has no pass in the scope: a suspect gets a good partner."""
        evidence = self._evidence
        tests, passed = evidence.tests[scope], evidence.passed[scope]
        waiting = self._free - passed.keys()
        suspects = {node for node in waiting if tests[node] and self._may_try_again(node, scope)}
        # These may have met every good node already, before it was known to be good.
        unconfirmed = {node for node in suspects if not evidence.is_faulty(node, scope)}
        unconfirmed = {node for node in unconfirmed if evidence.good_partners(node, scope) > 1}
        untested = {node for node in waiting if not tests[node]}
        if scope == "across" and self._number > 4:  # a small block must not hold up a large one
            untested -= evidence.good
        for row in self._rows[scope]:
            if passed:
                self._pair(row, scope, suspects, passed.__contains__)
                self._pair(row, scope, unconfirmed, passed.__contains__, again=True)
            self._pair(row, scope, untested, untested.__contains__)
            self._pair(row, scope, untested, evidence.good.__contains__)

    def _screen(self) -> None:
        """Pair the rest anew. If every first pair held a bad node, they all looked alike."""
        for scope in PAIR_SCOPES:
            for row in self._rows[scope]:
                order = row[::2] + row[1::2] if self._number == 3 else row[1:] + row[:1]
                self._pair(order, scope, self._free, self._free.__contains__)

    def _groups(self) -> None:
        """Run the nodes that passed together, and then the halves of each group that fails."""
        evidence = self._evidence
        for nodes, graded in evidence.groups.items():
            for half in evidence.halves(nodes) if graded.bad else ():
                if len(half) > 2 and half not in evidence.groups:
                    self._add(half)
        if evidence.groups:
            return
        doubted = {
            node
            for scope in PAIR_SCOPES
            for node, tests in evidence.tests[scope].items()
            if tests and node not in evidence.passed[scope]
        }
        good = evidence.good - doubted
        free = [n for row in self._rows["within"] for n in row if n in good and n in self._free]
        if len(free) >= max(4, len(good) * 3 / 4):
            count = -(-len(free) // _MAX_GROUP)
            for part in range(count):
                self._add(tuple(free[len(free) * part // count : len(free) * (part + 1) // count]))

    def _may_try_again(self, node: str, scope: Scope) -> bool:
        evidence = self._evidence
        tests, passed = evidence.tests[scope][node], evidence.passed[scope]
        errors = sum(each.grade == "error" and each.partner(node) in passed for each in tests)
        return errors < _MAX_ERRORS and len(tests) < _MAX_TESTS

    def _pair(
        self,
        row: Sequence[str],
        scope: Scope,
        seekers: Collection[str],
        fits: Callable[[str], bool],
        again: bool = False,
    ) -> None:
        """Give each seeker its nearest new partner. Neighbours are likeliest to share a switch."""
        evidence, free = self._evidence, self._free
        for place, node in enumerate(row if seekers else ()):
            if node not in seekers or node not in free:
                continue
            for step in range(2, min(len(row), _FARTHEST) + 1):
                other = row[(place + (-(step // 2) if step % 2 else step // 2)) % len(row)]
                if (
                    other in free
                    and fits(other)
                    and evidence.scope_of((node, other)) == scope
                    and (again or not evidence.have_met(node, other, scope))
                ):
                    self._add((node, other))
                    break

    def _add(self, nodes: tuple[str, ...]) -> None:
        if self._free.issuperset(nodes):
            self._free.difference_update(nodes)
            self._round.append(nodes)
