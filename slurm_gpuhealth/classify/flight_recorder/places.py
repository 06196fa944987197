"""Find the node and GPU of a rank. A dump names neither."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Optional

from slurm_gpuhealth.classify.origin import HOST

_TORCHRUN = re.compile(
    rb"host {2,8}: " + HOST + rb" *\r?\n[^\n]{0,80}?rank {2,8}: (\d{1,7}) \(local_rank: (\d{1,2})"
)
_NCCL = re.compile(
    rb"(?<![\w.-])" + HOST + rb":\d{1,9}:\d{1,9} \[\d{1,2}\] NCCL INFO "
    rb"(?:\[Rank \d{1,7}\] )?(?:\w{1,40} )?"
    rb"comm \w{1,20} rank (\d{1,7}) nranks (\d{1,7}) cudaDev (\d{1,2}) "
)


class Place(NamedTuple):
    host: Optional[str] = None
    gpu: Optional[int] = None  # the job's own number


class Places:
    """Where ranks ran, by NCCL's start-up lines and torchrun's reports of deaths."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._known: dict[int, Place] = {}

    def read(self, text: bytes) -> None:
        found = _TORCHRUN.findall(text) if b"(local_rank" in text else []
        if b" nranks " in text:
            # A smaller communicator numbers its ranks anew.
            every = _NCCL.findall(text)
            found += [(*one[:2], one[3]) for one in every if int(one[2]) == self._world_size]
        for host, rank, gpu in found:
            if int(rank) < self._world_size:
                self._known[int(rank)] = Place(host.decode(), int(gpu))

    def of(self, ranks: Sequence[int], nodes: Sequence[str] = ()) -> list[Place]:
        """Return the ranks' places, with hosts named as in `nodes`, the job's in Slurm's order.

        Where the output does not tell, each node is taken to hold an equal block of ranks, in
        that order, unless the output shows otherwise of any rank.
        """
        names = {_short(node): node for node in nodes}
        known = {
            rank: place._replace(host=names.get(_short(place.host or ""), place.host))
            for rank, place in self._known.items()
        }
        if len(nodes) == 1:
            return [Place(nodes[0], known.get(rank, Place(gpu=rank)).gpu) for rank in ranks]
        if not nodes or self._world_size % len(nodes):
            return [known.get(rank, Place()) for rank in ranks]
        size = self._world_size // len(nodes)
        # A container's host name, or a NodeHostname, says nothing of the order.
        seen = {(rank // size, place.host) for rank, place in known.items() if place.host in nodes}
        hosts = dict(seen)
        if all(nodes[block] == host for block, host in seen):
            hosts = dict(enumerate(nodes))
        elif not len(seen) == len(hosts) == len(set(hosts.values())):
            return [known.get(rank, Place()) for rank in ranks]
        elif len(hosts) == len(nodes) - 1:  # the node that hung may have printed nothing
            (block,), (host,) = (
                set(range(len(nodes))) - set(hosts),
                set(nodes) - set(hosts.values()),
            )
            hosts[block] = host
        return [
            Place(hosts.get(rank // size), known.get(rank, Place(gpu=rank % size)).gpu)
            for rank in ranks
        ]


def _short(host: str) -> str:
    return host.partition(".")[0].lower()
