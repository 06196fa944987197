"""Drive the model's steps from a seed, without Hypothesis's overhead."""

import random

from tests.support.model.cluster import NAMES, SITES, STEPS, Site
from tests.support.model.faults import LASTING

STEPS_IN_AN_EPISODE = 200
_ODDS = (0, 0, 0.5, 1, 3)
_FAVOURED = (NAMES, NAMES, NAMES[:1] * 8 + NAMES, NAMES[:2])
_AS_PORTS = {"fabric": "rdma-down", "pcie-width": "rdma-down, for good"}
_AS_VALIDATION = {"admin_resumes": "admin_validates"}


def episode(seed, variant_share=0.3):
    """Return a site and its steps. Each leaves out some kinds of step, so that others run deep."""
    draw = random.Random(seed)
    site = Site(**{key: draw.choice(values) for key, values in SITES.items()})
    weights = [
        weight and weight * draw.choice((1,) if weight > 7 else _ODDS)
        for weight, _ in STEPS.values()
    ]
    nodes = draw.choice(_FAVOURED)
    faults = draw.sample(list(LASTING), draw.choice((1, 2, 3, len(LASTING))))

    def arguments(name):
        choices = STEPS[name][1] | ({"name": faults} if name == "fault" else {})
        return {key: draw.choice(nodes if key == "node" else each) for key, each in choices.items()}

    names = draw.choices(list(STEPS), weights, k=STEPS_IN_AN_EPISODE)
    steps = [(name, arguments(name)) for name in names]
    # The variants are drawn last, so that a seed keeps its other steps.
    if draw.random() < variant_share:
        for _, given in steps:
            if given.get("name") in _AS_PORTS:
                given["name"] = _AS_PORTS[given["name"]]
    if draw.random() < variant_share:
        steps = [(_AS_VALIDATION.get(name, name), given) for name, given in steps]
    return site, steps


def run(make_cluster, site, steps):
    """Take the steps, let the cluster settle, and return counts of what happened."""
    cluster = make_cluster(site)
    for name, arguments in steps:
        cluster.take(name, **arguments)
    cluster.settle()
    return cluster.counts


def failure_of(make_cluster, site, steps):
    try:
        run(make_cluster, site, steps)
    except Exception as error:
        return error
    return None


def summary(error):
    return getattr(error, "invariant", None) or repr(error)


def shrink(make_cluster, site, steps):
    """Leave out every step that the failure does not need."""
    wanted, size = summary(failure_of(make_cluster, site, steps)), len(steps) // 2
    while size:
        before, start = len(steps), 0
        while start < len(steps):
            fewer = steps[:start] + steps[start + size :]
            if summary(failure_of(make_cluster, site, fewer)) == wanted:
                steps = fewer
            else:
                start += size
        size = size // 2 or int(len(steps) < before)
    return steps
