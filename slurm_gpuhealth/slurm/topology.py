"""Find the cluster's blocks: racks, NVLink domains or TPU sub-blocks."""

from collections.abc import Mapping

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.slurm import SlurmError
from slurm_gpuhealth.slurm import hostlist
from slurm_gpuhealth.slurm.scontrol import leaves, scontrol

Blocks = Mapping[str, tuple[str, ...]]


def read_blocks(config: Config) -> Blocks:
    """Return each block's nodes, or no blocks if Slurm cannot be queried."""
    try:
        return ask_blocks(config)
    except SlurmError:
        return {}


def ask_blocks(config: Config) -> Blocks:
    """Return the blocks of the config, else of Slurm's topology. No node is in two."""
    if config.fleet.blocks:
        return _configured(config)
    # A node with several rails is on several leaf switches, and counts with the first.
    blocks = {}
    seen: set[str] = set()
    for name, nodes in leaves(scontrol(config)).items():
        if own := tuple(node for node in nodes if node not in seen):
            blocks[name] = own
            seen.update(own)
    return blocks


def _configured(config: Config) -> Blocks:
    blocks = {}
    block_of: dict[str, str] = {}
    for name, text in config.fleet.blocks.items():
        try:
            blocks[name] = hostlist.expand(text)
            if not blocks[name]:
                raise GpuHealthError("holds no node")
            for node in blocks[name]:
                if block_of.setdefault(node, name) != name:
                    raise GpuHealthError(f"{node} is in the block {block_of[node]} too")
            if len(block_of) > hostlist.MAX_NAMES:
                raise GpuHealthError(f"more than the limit of {hostlist.MAX_NAMES:,} node names")
        except GpuHealthError as error:
            raise GpuHealthError(f"{config.file}: fleet.blocks.{name}: {error}") from None
    return blocks
