"""A Debian machine for one test: a running systemd and Slurm in namespaces, and stand-in GPUs."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.machine import Machine, wait_for

ROOT = Path(__file__).resolve().parents[2]
SLURM_CONF = "/etc/slurm/slurm.conf"
_BASE_CONF = """\
ClusterName=test
SlurmctldHost=n1
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
NodeName=n1 CPUs=1
PartitionName=all Nodes=n1 Default=YES
"""
_ENV = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root", "LC_ALL": "C.UTF-8"}


class Node:
    def __init__(self, pid, shared):
        self._pid, self.shared = pid, shared
        self.gpus = Machine(shared / "n1")

    def path(self, name):
        """Return where a file of the node is seen from here. Absolute links lead astray."""
        return Path(f"/proc/{self._pid}/root{name}")

    def run(self, command, status=0, **env):
        """Run a shell command as root, and return all that it prints."""
        enter = [shutil.which("nsenter"), f"--target={self._pid}", "--all"]
        done = subprocess.run(
            [*enter, "sh", "-ec", command],
            env={**_ENV, "SLURM_CONF": SLURM_CONF, **{key: str(env[key]) for key in env}},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        assert status in (None, done.returncode), f"{command}: {done.returncode}\n{done.stdout}"
        return done.stdout

    def unit(self, name, key):
        return self.run(f"systemctl show --value --property={key} {name}").strip()

    def use_stand_in_gpus(self):
        """Make the stand-in the node's driver, for processes that get no environment too."""
        source = shutil.copy(ROOT / "tests/support/nvml_standin.c", self.shared)
        name = "libnvidia-ml.so.1"  # built here, since this libc may be older than the host's
        self.run(f"cc -shared -fPIC -Wl,-soname,{name} -o /usr/lib/{name} {source}; ldconfig")
        self.run(f"systemctl set-environment STANDIN_NVML={self.gpus.nvml_file}")

    def prolog(self, status, job):
        env = {"SLURM_JOB_ID": job, "SLURM_JOB_GPUS": 2, "STANDIN_NVML": self.gpus.nvml_file}
        words = " ".join(f"{key}={value}" for key, value in env.items())
        return self.run(f"env -i {words} /opt/gpuhealth/prolog/gpuhealth", status)

    def start_slurm(self, lines=""):
        self.path(SLURM_CONF).write_text(_BASE_CONF + lines)
        release = int(re.search(r"(\d+)\.", self.run("sinfo --version"))[1])
        if release >= 22:  # left to itself, slurmd would want the controllers
            plugin = "disabled" if release >= 24 else "cgroup/v1"
            self.path("/etc/slurm/cgroup.conf").write_text(f"CgroupPlugin={plugin}\n")
        self.run("systemctl restart munge slurmctld slurmd")
        wait_for(lambda: self.slurm_state() == "idle none", what="an idle node")

    def slurm_state(self):
        return self.run("sinfo -h -o '%T %E'", None).strip()


@contextmanager
def booted(root):
    with ExitStack() as stack:
        # Not in /tmp, which systemd empties when it starts.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=root.parent)))
        folder.chmod(0o755)
        scratch, shared = folder / "scratch", folder / "shared"
        scratch.mkdir()
        shared.mkdir()
        cgroup = stack.enter_context(_own_cgroup())
        namespaces = ("--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup")
        unshare = subprocess.Popen(
            [
                *("sh", "-ec", 'echo $$ >"$0/cgroup.procs"; exec "$@"', cgroup),
                *("setpriv", "--pdeathsig=KILL", "unshare", *namespaces, "--fork", "--kill-child"),
                *(Path(__file__).with_name("boot.sh"), root, scratch, shared),
            ],
            stdin=subprocess.DEVNULL,
        )
        stack.callback(unshare.wait)
        stack.callback(unshare.send_signal, signal.SIGKILL)

        def systemd():
            assert unshare.poll() is None, "the boot has failed"
            pids = Path(f"/proc/{unshare.pid}/task/{unshare.pid}/children").read_text().split()
            return next((p for p in pids if Path(f"/proc/{p}/comm").read_text() == "systemd\n"), 0)

        node = Node(wait_for(systemd), shared)
        wait_for(lambda: node.run("systemctl is-active basic.target", None) == "active\n")
        yield node


@contextmanager
def _own_cgroup():
    """Yield a new cgroup below this process's, so that systemd sees no other."""
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    top = next(fields[1] for fields in mounts if fields[2] == "cgroup2")
    ours = re.search(r"^0::(.*)", Path("/proc/self/cgroup").read_text(), re.M)[1]
    cgroup = Path(tempfile.mkdtemp(prefix="gpuhealth-test-", dir=top + ours))
    cgroup.chmod(0o755)
    try:
        yield cgroup
    finally:
        wait_for(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)
