"""What `make mutants` runs: the tables of rules, without pytest's cost for each row."""

import pytest

from tests.network import test_plan as network
from tests.node import test_decide as decide
from tests.recovery import test_plan as recovery


@pytest.mark.parametrize("module", [decide, recovery, network], ids=lambda each: each.__name__)
def test_every_rule(module):
    for test in vars(module).values():
        for mark in getattr(test, "pytestmark", ()):
            if mark.args[0] == "rule":
                for rule in mark.args[1]:
                    test(rule)
