"""A real Slurm on loopback: munged, slurmctld, and nodes n1 and n2 with four fake GPUs each.

    pytestmark = needs_slurm

    @pytest.fixture(scope="module")
    def cluster():
        with Cluster(["Prolog={dir}/prolog"], {"prolog": "#!/bin/sh\\nexit 0\\n"}) as running:
            yield running

Slurm's programs come from PATH, so that another release can be tried. Under `make test-site`
each cluster also has slurmdbd and device cgroups.
"""

import os
import pwd
import random
import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.site import production
from tests.site.production import ON_SITE

USER = "nobody"

_PATH = os.environ.get("PATH", "") + ":/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
_PROGRAMS = ("munged", "slurmctld", "slurmd", "scontrol", "squeue", "sbatch", "scancel")
_LIST_SETTINGS = ("authinfo", "communicationparameters", "schedulerparameters", "slurmdparameters")
_REPEATABLE = ("nodename", "partitionname", "nodeset", "include")


def _host_address():
    """Return the host name's address, where the daemons listen. It must be loopback."""
    found = subprocess.run(
        ["getent", "-s", "files", "ahostsv4", socket.gethostname()], capture_output=True, text=True
    )
    return found.stdout.split()[0] if found.stdout.startswith("127.") else None


def _skip_reason():
    missing = [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]
    if missing:
        return f"Slurm is not installed (no {', '.join(missing)})"
    if os.geteuid() != 0:
        return "a test cluster needs root"
    return "" if _host_address() else "/etc/hosts must give this host's name a loopback address"


def installed_release():
    """Return the release of the Slurm on PATH, as (22, 5), or (0, 0) if there is none."""
    slurmd = shutil.which("slurmd", path=_PATH)
    env = {"SLURM_CONF": os.devnull}
    text = subprocess.check_output([slurmd, "-V"], env=env, text=True) if slurmd else "0.0"
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


class _Marks(list):
    """Serves as a module's pytestmark and as a decorator."""

    def __call__(self, test):
        for mark in self:
            test = mark(test)
        return test


SKIP_REASON = _skip_reason()

# With REQUIRE_SLURM=1 nothing is skipped, and Cluster.start fails instead.
_skip = pytest.mark.skipif(
    bool(SKIP_REASON) and os.environ.get("REQUIRE_SLURM") != "1", reason=SKIP_REASON
)
needs_slurm = _Marks([pytest.mark.slurm, _skip])


class Cluster:
    """`lines` go into slurm.conf, where each replaces the default of its key or adds to its list.

    `files` (name: text) go beside it, executable if they start with #!. In both, {dir} stands
    for the cluster's directory.
    """

    def __init__(self, lines=(), files=None, nodes=2):
        self.nodes = tuple(f"n{number}" for number in range(1, nodes + 1))
        self._lines = list(lines)
        self._files = dict(files or {})
        self._daemons = {}
        self._claims = []

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        if SKIP_REASON:
            pytest.fail(SKIP_REASON, pytrace=False)
        # Not under TMPDIR: the path of a Unix socket must be short.
        self.dir = Path(tempfile.mkdtemp(prefix="slurm", dir="/tmp"))
        self.conf = self.dir / "slurm.conf"
        self.work = self.dir / "work"  # where jobs run; anyone may write there
        self.env = {"PATH": _PATH, "SLURM_CONF": str(self.conf)}
        self._address = _host_address()
        try:
            self._lay_out()
            munge = [f"--{name}={self.dir}/munge.{name}" for name in ("socket", "key-file")]
            munge += [f"--{name}-file={self.dir}/munge.{name}" for name in ("pid", "seed")]
            self._spawn("munged", "munged", "--foreground", "--force", *munge)
            self.wait_for((self.dir / "munge.socket").exists, "munged")
            if ON_SITE:
                self.start_accounting()
            self.start_controller()
            for name in self.nodes:
                self.start_node(name)
            self._wait_until_idle()
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        try:
            if self._daemons.keys() & set(self.nodes):
                self.start_controller()
                self.cancel_jobs()  # a job's slurmstepd would outlive its slurmd
        finally:
            for name in (*self.nodes, "slurmctld", "slurmdbd", "munged"):
                self._end(name)
            for claim in self._claims:
                claim.close()
            shutil.rmtree(self.dir, ignore_errors=True)

    def reset(self):
        """Remove all jobs and reservations, and make all nodes idle."""
        self.start_controller()
        for name in self.nodes:
            self.start_node(name)
        self.cancel_jobs()
        for name in re.findall(
            r"^ReservationName=(\S+)", self.run("scontrol", "show", "res"), re.M
        ):
            self.run("scontrol", "delete", f"ReservationName={name}")
        self.wait_for(self._resume_nodes, "idle nodes")

    def _resume_nodes(self):
        """Resume the nodes, and return whether none needed it.

        Slurm can down a booted node again.
        """
        out = [name for name in self.nodes if self.show_node(name)["State"] != "IDLE"]
        for name in out:
            self.run("scontrol", "update", f"NodeName={name}", "State=RESUME", check=False)
        return not out

    def start_accounting(self):
        if "slurmdbd" not in self._daemons:
            self._spawn("slurmdbd", "slurmdbd", "-D")
            self.wait_for(lambda: "UP" in self.run("sacctmgr", "ping", check=False), "slurmdbd")

    def stop_accounting(self):
        self._end("slurmdbd")

    def start_controller(self):
        if "slurmctld" not in self._daemons:
            self._spawn("slurmctld", "slurmctld", "-D", "-i", "-f", self.conf)
            self.wait_for(lambda: "UP" in self.run("scontrol", "ping", check=False), "slurmctld")

    def stop_controller(self):
        self._end("slurmctld")

    def start_node(self, name, *options, configless=False):
        if name not in self._daemons:
            wrapper = production.in_own_cgroups(self, name) if ON_SITE else []
            source = ("--conf-server", self._controller) if configless else ("-f", self.conf)
            self._spawn(name, *wrapper, "slurmd", "-D", "-N", name, *source, *options)

    def stop_node(self, name):
        self._end(name)

    def boot_node(self, name):
        """Restart the node's slurmd, which tells the controller that the machine has booted."""
        self.stop_node(name)
        time.sleep(1.1)  # Slurm compares whole seconds
        self.start_node(name, "-b")

    def run(self, *argv, user=None, stdin="", check=True, env=None, seconds=60):
        """Run a command against this cluster, and return its standard output."""
        account = pwd.getpwnam(user) if user else None
        done = subprocess.run(
            [str(word) for word in argv],
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
            cwd=self.work,
            env={**self.env, **(env or {})},
            user=account and account.pw_uid,
            group=account and account.pw_gid,
            extra_groups=account and [],
        )
        assert done.returncode == 0 or not check, f"{argv}: {done.stdout}{done.stderr}"
        return done.stdout

    def sbatch(self, script, *options, user=None):
        """Submit the text of a shell script, and return the job's id."""
        text = script if script.startswith("#!") else f"#!/bin/bash\n{script}\n"
        return int(self.run("sbatch", "--parsable", *options, stdin=text, user=user))

    def show_node(self, name):
        """Return scontrol's fields. Reason is its first line, without who and when."""
        text = self.run("scontrol", "show", "node", name)
        reason = re.search(r"^   Reason=(.*?)(?: \[\S+@\S+\])?$", text, re.M)
        return {**_fields(text), "Reason": reason[1] if reason else ""}

    def show_job(self, job_id):
        """Return scontrol's fields, each up to its first space."""
        return _fields(self.run("scontrol", "show", "job", job_id))

    def wait_for(self, condition, what="the condition", seconds=60):
        """Return the first true value of condition()."""
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, f"waited in vain for {what}\n{self.logs()}"
            time.sleep(0.2)  # most conditions run a command
        return value

    def wait_for_job(self, job_id, *states, seconds=60):
        """Return the job's fields, once it is in one of the states."""

        def reached():
            job = self.show_job(job_id)
            return job if job["JobState"] in states else None

        return self.wait_for(reached, f"job {job_id} to be {' or '.join(states)}", seconds)

    def write(self, name, text):
        """Write or replace a file beside slurm.conf."""
        path = self.dir / name
        scratch = self.dir / ".scratch"
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_text(text.replace("{dir}", str(self.dir)))
        scratch.chmod(0o755 if text.startswith("#!") else 0o644)
        return scratch.replace(path)

    def logs(self, lines=15):
        tails = (
            [f"--- {log.name}", *log.read_text(errors="replace").splitlines()[-lines:]]
            for log in sorted((self.dir / "log").iterdir())
        )
        return "\n".join(line for tail in tails for line in tail)

    def _lay_out(self):
        for name in (
            "",
            "dev",
            "log",
            "state",
            "spool",
            "work",
            *(f"spool/{n}" for n in self.nodes),
        ):
            (self.dir / name).mkdir(exist_ok=True)
            (self.dir / name).chmod(0o1777 if name == "work" else 0o755)
        for index in range(4):  # Slurm counts a GPU only if its file is a device
            if ON_SITE:
                production.make_gpu(self.dir / f"dev/nvidia{index}", index)
            else:
                (self.dir / f"dev/nvidia{index}").symlink_to(os.devnull)
        key = self.dir / "munge.key-file"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        more = {}
        if ON_SITE:
            port = self._claim_port()
            production.prepare_slurmdbd(self, port)
            more = production.settings(port)
        self.write("slurm.conf", self._slurm_conf(more))
        self.write("gres.conf", "Name=gpu File={dir}/dev/nvidia[0-3] Flags=nvidia_gpu_env\n")
        self.release = installed_release()
        if self.release >= (24, 5):
            self.write(
                "cgroup.conf", production.CGROUP_CONF if ON_SITE else "CgroupPlugin=disabled\n"
            )
        for name, text in self._files.items():
            self.write(name, text)

    def _slurm_conf(self, more):
        port = self._claim_port()
        self._controller = f"{self._address}:{port}"
        settings = {
            "clustername": "test",
            "slurmctldhost": f"{socket.gethostname().partition('.')[0]}({self._address})",
            "slurmctldport": port,
            "communicationparameters": "NoInAddrAny,NoCtldInAddrAny",
            "slurmuser": "root",
            # A requeued job waits for its credential to expire.
            "authinfo": "socket={dir}/munge.socket,cred_expire=5",
            "statesavelocation": "{dir}/state",
            "slurmdspooldir": "{dir}/spool/%n",
            "slurmctldpidfile": "{dir}/slurmctld.pid",
            "slurmdpidfile": "{dir}/%n.pid",
            "slurmctldlogfile": "/dev/null",  # in the foreground, they log to their output
            "slurmdlogfile": "/dev/null",
            "slurmdparameters": "config_overrides",
            "proctracktype": "proctrack/linuxproc",
            "selecttype": "select/cons_tres",
            "schedulerparameters": "batch_sched_delay=0,sched_interval=1,bf_interval=1",
            "mpidefault": "none",
            "mailprog": "/bin/true",
            "rebootprogram": "/bin/true",
            "killwait": "2",
            "grestypes": "gpu",
            **more,
        }
        tables = [
            f"NodeName={name} NodeHostname=localhost NodeAddr={self._address}"
            f" Port={self._claim_port()} CPUs=4 RealMemory=1000 Gres=gpu:4"
            for name in self.nodes
        ]
        tables.append(
            f"PartitionName=gpu Nodes={','.join(self.nodes)} Default=YES DefMemPerCPU=100"
        )
        for line in self._lines:
            key, value = re.split("[= ]", line, maxsplit=1)
            key = key.lower()
            if key in _REPEATABLE:
                tables.append(line)
            else:
                settings[key] = f"{settings[key]},{value}" if key in _LIST_SETTINGS else value
        return "\n".join([*(f"{key}={value}" for key, value in settings.items()), *tables, ""])

    def _claim_port(self):
        """Return a free TCP port. We hold the same UDP port, which keeps other clusters off it."""
        while True:
            address = (self._address, random.SystemRandom().randrange(20000, 32000))
            claim = socket.socket(type=socket.SOCK_DGRAM)
            try:
                claim.bind(address)
                with socket.socket() as trial:
                    trial.bind(address)
            except OSError:
                claim.close()
            else:
                self._claims.append(claim)
                return address[1]

    def _spawn(self, name, *argv):
        with open(self.dir / f"log/{name}.log", "ab") as log:
            self._daemons[name] = subprocess.Popen(
                [shutil.which(argv[0], path=_PATH), *map(str, argv[1:])],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.dir,
                env=self.env,
                start_new_session=True,
            )

    def _end(self, name):
        daemon = self._daemons.pop(name, None)
        if daemon:
            daemon.terminate()
            try:
                daemon.wait(10)
            except subprocess.TimeoutExpired:
                daemon.kill()
                daemon.wait()

    def cancel_jobs(self):
        def none_left():
            jobs = self.run("squeue", "--all", "--noheader", "--format=%F").split()
            if jobs:
                self.run("scancel", *set(jobs), check=False)
            return not jobs

        self.wait_for(none_left, "the jobs to end")

    def _wait_until_idle(self):
        self.wait_for(
            lambda: all(self.show_node(name)["State"] == "IDLE" for name in self.nodes),
            "idle nodes",
        )


def _fields(text):
    """Return the first value of each key."""
    return dict(reversed(re.findall(r"(?<!\S)([\w:/]+)=(\S*)", text)))
