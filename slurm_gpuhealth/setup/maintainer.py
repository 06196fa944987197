"""The work of the deb's and the rpm's scripts: `configure PREFIX` and `remove PREFIX`."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Optional

from slurm_gpuhealth.config.load import FILE_VARIABLE
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.export.metrics import textfile_path
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.node.settings import working_settings
from slurm_gpuhealth.setup.install import PLUGIN, install, installed_environment, uninstall
from slurm_gpuhealth.setup.slurm_wiring import Wiring
from slurm_gpuhealth.slurm.site_conf import read_site_conf, slurm_conf_path
from slurm_gpuhealth.state.files import State

_CHECK_SECONDS = 60


def configure(prefix: str) -> Iterator[str]:
    """Write the hooks, and yield what the admin should know. A bad config does not stop this."""
    is_new = not os.path.exists(os.path.join(prefix, "prolog"))
    done = install(prefix, None)
    yield from done.warnings
    for file in done.files:
        if file.state == "kept":
            yield f"kept {file.path}, which was edited; ours is {file.new_version}"
    if os.path.exists(os.path.join(prefix, PLUGIN)):
        yield "run gpuhealth install --spank to build this release's plugin"
    if is_new:
        yield f"Slurm is unchanged; the lines for slurm.conf are in {prefix}/etc/slurm.conf"


def remove(prefix: str) -> Iterator[str]:
    """Remove the hooks and the metrics file, and yield what the admin should know."""
    config = working_settings()
    need = _why_slurm_needs_hooks(prefix, config)
    uninstall(prefix, keep_scripts=need is not None)
    if need:
        yield (
            f"warning: {need}. They now check nothing, and are kept, since Slurm drains a node"
            f" whose Prolog is missing. Take them out of slurm.conf and plugstack.conf, restart"
            f" Slurm's daemons, and then remove {prefix}"
        )
    state = State(config.paths.state)
    if state.has_drain_record():
        yield f"warning: gpuhealth has drained {config.node}, and nothing will resume it now"
    if path := textfile_path(config):
        # A check that is under way would write it again.
        with state.lock("periodic", _CHECK_SECONDS), suppress(FileNotFoundError):
            os.unlink(path)


def _why_slurm_needs_hooks(prefix: str, config: Config) -> Optional[str]:
    # On a node that has been checked, slurm.conf may only be where we do not find it.
    if slurm_conf_path(config.slurm.bin_dir) is None and not os.path.isdir(config.paths.state):
        return None
    try:
        conf = read_site_conf(config.slurm.bin_dir)
    except GpuHealthError as error:
        return f"Slurm may still run the hooks ({error})"
    inside = os.path.realpath(prefix) + os.sep
    if any(os.path.realpath(script).startswith(inside) for script in Wiring(conf).scripts()):
        return f"{conf.path} still names the hooks"
    return None


def main(task: str, prefix: str) -> int:
    # The hooks' own settings count, not those of the shell that runs apt or dnf.
    for name in (FILE_VARIABLE, "SLURM_CONF", "LD_LIBRARY_PATH"):
        os.environ.pop(name, None)
    os.environ.update(installed_environment(prefix))
    try:
        for message in {"configure": configure, "remove": remove}[task](prefix):
            print(f"gpuhealth: {message}", file=sys.stderr)
    except (GpuHealthError, OSError) as error:
        print(f"gpuhealth: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
