"""What every test cluster gains under `make test-site`: slurmdbd, and cgroups that hide GPUs."""

import os
import stat
import subprocess

ON_SITE = os.environ.get("container") == "gpuhealth-site"  # noqa: SIM112

_CGROUPS = "/run/cgroup"  # boot.sh mounts them
_MAJOR = 60  # kept for local use, so no driver answers

CGROUP_CONF = f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={_CGROUPS}\nConstrainDevices=yes\n"

# Clusters run side by side with the same node names and job ids, so each slurmd has its own tree.
_IN_OWN_CGROUPS = f"""
for controller in devices freezer; do
    mkdir -p {_CGROUPS}/$controller/$0
    echo $$ >{_CGROUPS}/$controller/$0/cgroup.procs
done
exec unshare --cgroup --mount --propagation slave sh -ec '
    for controller in devices freezer; do
        umount {_CGROUPS}/$controller
        mount -t cgroup -o $controller cgroup {_CGROUPS}/$controller
    done
    exec "$@"' sh "$@"
"""


def settings(port):
    """Return the settings for slurm.conf, given slurmdbd's port."""
    return {
        "proctracktype": "proctrack/cgroup",
        "taskplugin": "task/cgroup",
        "accountingstoragetype": "accounting_storage/slurmdbd",
        "accountingstoragehost": "127.0.0.1",
        "accountingstorageport": port,
        "accountingstoragepass": "{dir}/munge.socket",
        "accountingstoragetres": "gres/gpu",
    }


def make_gpu(path, index):
    os.mknod(path, stat.S_IFCHR, os.makedev(_MAJOR, index))
    path.chmod(0o666)


def in_own_cgroups(cluster, node):
    """Return the words that go before a node's slurmd."""
    return ["sh", "-ec", _IN_OWN_CGROUPS, f"{cluster.dir.name}-{node}"]


def prepare_slurmdbd(cluster, port):
    """Write slurmdbd.conf, and make the cluster's own database."""
    database = cluster.dir.name
    subprocess.run(["mariadb", "-e", f"create database {database}"], check=True)
    lines = [
        "AuthInfo=socket={dir}/munge.socket",
        "DbdHost=localhost",
        f"DbdPort={port}",
        "PidFile={dir}/slurmdbd.pid",
        "LogFile=/dev/null",
        "StorageType=accounting_storage/mysql",
        "StorageUser=root",  # through MariaDB's Unix socket
        f"StorageLoc={database}",
    ]
    cluster.write("slurmdbd.conf", "\n".join([*lines, ""])).chmod(0o600)
