"""How many rounds the network test needs, and whom it fails, on simulated clusters with noise.

`python -m benchmarks.network RUNS` gives every case so many runs.
"""

import os
import random
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import mean

from slurm_gpuhealth.network.evidence import Layout
from slurm_gpuhealth.network.model import Measurement
from slurm_gpuhealth.network.plan import run_rounds
from slurm_gpuhealth.network.verdict import conclude

# Nodes, bad nodes, block size, the bound on rounds, and runs. The largest takes a second a run.
CASES = ((232, 5, 8, 4, 1000), (10_000, 50, 16, 5, 100))
NODE_SPREAD, TEST_SPREAD = 0.015, 0.03  # standard deviations
CONGESTED = 0.002  # the share of tests that other traffic slows to 20 to 80%


def run(layout: Layout, test: Callable[[tuple[str, ...]], Measurement]) -> list[Measurement]:
    """Run the planner to its end, with `test` in Slurm's place."""
    return run_rounds(layout, lambda planned, _: map(test, planned))


def simulate(count: int, bad_count: int, block_size: int, seed: int) -> tuple[int, int, int, int]:
    """Return the round that failed the last bad node, all rounds, good nodes failed, bad missed."""
    rng = random.Random(seed)
    names = [f"gpu{number:05}" for number in range(count)]
    # Every other cluster has no topology.
    blocks = {name: f"b{at // block_size}" for at, name in enumerate(names) if seed % 2}
    share = {name: rng.gauss(1, NODE_SPREAD) for name in names}
    faults = {
        name: rng.choice(("ran",) * 3 + ("wrong", "hung")) for name in rng.sample(names, bad_count)
    }
    share.update((name, rng.uniform(0.1, 0.65)) for name in faults)

    def test(nodes: tuple[str, ...]) -> Measurement:
        noise = rng.gauss(1, TEST_SPREAD) * (
            rng.uniform(0.2, 0.8) if rng.random() < CONGESTED else 1
        )
        if len(nodes) == 1:  # a bad adapter does not show inside the node
            return Measurement(nodes, "ran", 480 * noise)
        outcome = max(
            (faults[node] for node in nodes if node in faults), key="ran".__ne__, default="ran"
        )
        usual = 441 if len({blocks.get(node) for node in nodes}) == 1 else 370
        gbps = usual * min(share[node] for node in nodes) * noise
        return Measurement(nodes, outcome, gbps if outcome == "ran" else None)

    layout = Layout(dict.fromkeys(names, "h100"), blocks)
    tests = run(layout, test)

    def failed_after(last: int) -> set[str]:
        report = conclude(layout, [test for test in tests if test.round <= last])
        return {node.name for node in report.nodes if node.result == "fail"}

    found = rounds = tests[-1].round
    failed = failed_after(rounds)
    while failed_after(found - 1) >= faults.keys():
        found -= 1
    return found, rounds, len(failed - faults.keys()), len(faults.keys() - failed)


def measure(every: int = 0) -> list[tuple[str, str, str]]:
    """Return rows of (what, figure, bound)."""
    rows = []
    for count, bad, block_size, bound, usual_runs in CASES:
        runs = every or usual_runs
        with ProcessPoolExecutor(os.cpu_count()) as pool:
            outcomes = pool.map(
                partial(simulate, count, bad, block_size), range(runs), chunksize=10
            )
            found, rounds, false, missed = zip(*outcomes)
        what = f"network-test: {bad} bad of {count:,} nodes, {runs:,} runs"
        rows += [
            (f"{what}: rounds to find them, at most", str(max(found)), f"at most {bound}"),
            (f"{what}: rounds in all", f"{mean(rounds):.2f}, at most {max(rounds)}", ""),
            (f"{what}: good nodes failed", str(sum(false)), "0"),
            (f"{what}: bad nodes not failed", str(sum(missed)), "0"),
        ]
    return rows


if __name__ == "__main__":
    print("\n".join(" | ".join(row) for row in measure(int(sys.argv[1]))))
