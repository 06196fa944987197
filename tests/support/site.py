"""A small site: the real Slurm, the hooks as `gpuhealth install` writes them, and stand-in nodes.

pytestmark = needs_slurm

def test_something(site):       # the fixture is in tests/conftest.py
    site.n1.nvml("2.remap_pending=1")
    job = site.cluster.sbatch("true", "--gres=gpu:4")
"""

import os
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

from tests.site.production import ON_SITE
from tests.support.machine import BIN, Machine
from tests.support.pytorch import hide_torch

# Both slurmd share one Prolog=, so each hook first takes on its own node's environment.
_HOOK = "#!/bin/sh\n. {{dir}}/$SLURMD_NODENAME.env 2>/dev/null || exit 0\nexec {{dir}}/opt/{0}\n"
HOOK_LINES = ["Prolog={dir}/prolog", "Epilog={dir}/epilog", "PrologFlags=Alloc,DeferBatch"]
HOOK_FILES = {name: _HOOK.format(f"{name}/gpuhealth") for name in ("prolog", "epilog")}
# Each task takes on its own node's environment, as the hooks do.
TASK_PROLOG = """#!/bin/sh
. {dir}/$SLURMD_NODENAME.env
env | grep -E '^(STANDIN_|GPUHEALTH_|LD_LIBRARY_PATH|PYTHONPATH)' | sed 's/^/export /'
"""


class Site:
    """Fresh stand-in nodes on a running cluster. close() leaves the cluster idle again."""

    def __init__(self, cluster, root):
        self.cluster = cluster
        if not (cluster.dir / "opt").exists():
            install = [BIN / "gpuhealth", "install", "--prefix", cluster.dir / "opt"]
            subprocess.run(install, check=True, capture_output=True)
        self.machines = [Machine(Path(root, name), name) for name in cluster.nodes]
        self.n1, self.n2 = self.machines[:2]
        for machine in self.machines:
            machine.more_env["SLURM_CONF"] = str(cluster.conf)
            hide_torch(machine)
            if ON_SITE:
                (machine.root / "dev").symlink_to(cluster.dir / "dev")
                machine.more_env["STANDIN_DEV"] = str(cluster.dir / "dev")
            # A hook that a test runs has no slurmd above it to show which release this is.
            scontrol = shutil.which("scontrol", path=cluster.env["PATH"])
            machine.configure(slurm={"bin_dir": os.path.dirname(scontrol)})
        self.export()

    def export(self):
        """Give the hooks each machine's environment as it is now."""
        for machine in self.machines:
            lines = (
                f"export {key}={shlex.quote(str(value))}\n" for key, value in machine.env.items()
            )
            self.cluster.write(f"{machine.name}.env", "".join(lines))

    def close(self):
        for machine in self.machines:
            self.cluster.write(f"{machine.name}.env", "false\n")
        self.cluster.start_controller()
        self.cluster.cancel_jobs()
        for machine in self.machines:
            end_workers(machine)
        self.cluster.reset()

    def reason(self, name="n1"):
        """Return the node's drain reason, which is empty in service."""
        node = self.cluster.show_node(name)
        return node["Reason"] if "DRAIN" in node["State"] or "DOWN" in node["State"] else ""

    def wait_for_reason(self, text, name="n1"):
        return self.cluster.wait_for(
            lambda: text in (reason := self.reason(name)) and reason, f"{text!r} in {name}'s reason"
        )

    def wait_until_in_service(self, name="n1"):
        self.cluster.wait_for(lambda: not self.reason(name), f"{name} to be in service")

    def settle(self):
        """Wait until no job runs or completes and no worker is left."""
        states = "--states=RUNNING,COMPLETING,CONFIGURING"
        self.cluster.wait_for(lambda: not self.cluster.run("squeue", "-h", states), "epilogs")
        self.cluster.wait_for(self._has_no_workers, "workers to end")

    def _has_no_workers(self):
        """Return whether no worker runs. One pass over /proc can miss one that hands over."""
        for _ in range(3):
            if any(map(workers_of, self.machines)):
                return False
            time.sleep(0.05)
        return True

    def admin(self, *settings, name="n1"):
        self.cluster.run("scontrol", "update", f"NodeName={name}", *settings)


def workers_of(machine, task=""):
    """Return this machine's hooks and what they detached, or one task's, by its config file."""
    mark = f"GPUHEALTH_CONFIG={machine.config_file}\0".encode()
    pids = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            ours = f"slurm_gpuhealth.hook\0{task}".encode() in (process / "cmdline").read_bytes()
            if ours and mark in (process / "environ").read_bytes():
                pids.append(int(process.name))
        except OSError:
            pass
    return pids


def end_workers(machine, task=""):
    for pid in workers_of(machine, task):
        try:
            os.kill(pid, signal.SIGKILL)
        except ProcessLookupError:
            pass
