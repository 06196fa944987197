"""Commands on a login node that reach the nodes through ClusterShell, the real ssh and sshd."""

import os
import signal
import socket
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.support.dcgmi import FakeDcgmi
from tests.support.machine import Machine, wait_for

KEYS = Path("/root/.ssh")
ADDRESSES = {"n1": "127.0.0.11", "n2": "127.0.0.12"}


@pytest.fixture(scope="module", autouse=True)
def keys():
    KEYS.mkdir(mode=0o700, exist_ok=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    subprocess.run(
        ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", KEYS / "id_ed25519"], check=True
    )
    (KEYS / "authorized_keys").write_text((KEYS / "id_ed25519.pub").read_text())
    with open("/etc/hosts", "a") as hosts:
        hosts.writelines(f"{address} {name}\n" for name, address in ADDRESSES.items())


def trust(*names):
    key = Path("/etc/ssh/ssh_host_ed25519_key.pub").read_text()
    (KEYS / "known_hosts").write_text("".join(f"{name} {key}" for name in names))


def listens(name):
    with socket.socket() as trial:
        return trial.connect_ex((ADDRESSES[name], 22)) == 0


@pytest.fixture
def sshd(site):
    """Each node's sshd. Its sessions have the node's host name, and its stand-ins."""
    daemons = {}
    trust(*ADDRESSES)
    for machine in site.machines:
        env = " ".join(f"{k}={v}" for k, v in machine.env.items() if k != "SLURMD_NODENAME")
        options = [f"-oListenAddress={ADDRESSES[machine.name]}", f"-oSetEnv={env}"]
        named = ["unshare", "--uts", "sh", "-c", 'hostname $0 && exec "$@"', machine.name]
        daemons[machine.name] = subprocess.Popen([*named, "/usr/sbin/sshd", "-D", *options])
    wait_for(lambda: all(map(listens, daemons)), what="sshd")
    yield daemons
    for daemon in daemons.values():
        daemon.kill()
        daemon.wait()


@pytest.fixture
def login(site, sshd, tmp_path):
    machine = Machine(tmp_path / "login", "login", gpus=0)
    machine.more_env = {"SLURM_CONF": site.cluster.conf, "SLURMD_NODENAME": ""}
    return machine


def live(login, *words):
    document = login.json("status", "--live", *words)
    return {node["name"]: node["status"] for node in document["nodes"]}, document["skipped"]


def test_live_status_finds_a_fault_that_no_hook_has_seen_and_drains_nothing(site, login):
    assert live(login) == ({"n1": "ok", "n2": "ok"}, [])
    site.n2.nvml("2.width=8")
    assert live(login) == ({"n1": "ok", "n2": "fail"}, [])
    assert "pcie-width GPU2" in login.cli("status", "--live").stdout
    assert not site.reason("n2")


def test_live_inventory_brings_each_nodes_own_gpus(site, login):
    gpus = login.json("inventory", "--live")["gpus"]
    expected = [each.uuid(index) for each in site.machines for index in range(4)]
    assert [gpu["uuid"] for gpu in gpus] == expected


def test_a_login_script_that_talks_does_no_harm(login):
    script = Path("/root/.bashrc")
    script.write_text("printf 'Welcome'; echo 'module: not found' >&2\n")
    try:
        assert live(login) == ({"n1": "ok", "n2": "ok"}, [])
    finally:
        script.unlink()


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        (lambda daemon: (daemon.kill(), daemon.wait()), "Connection refused"),
        (lambda daemon: os.kill(daemon.pid, signal.SIGSTOP), "timed out"),
        (lambda daemon: trust("n1"), "Host key verification failed"),
    ],
    ids=["down", "hung", "unknown key"],
)
def test_a_node_that_ssh_cannot_reach_is_named_with_the_cause(login, sshd, trouble, said):
    trouble(sshd["n2"])
    states, (skipped,) = live(login)
    assert states == {"n1": "ok", "n2": "stale"}
    assert "n2" in skipped.values() and said in str(skipped)


def test_check_gives_each_nodes_answer_and_the_gravest_status(site, login):
    site.n2.nvml("2.width=8")
    nodes = login.json("check", "-w", "n[1-2]")["nodes"]
    assert [(node["name"], node["exit"], node["status"]) for node in nodes] == [
        ("n1", 0, "ok"),
        ("n2", 1, "fail"),
    ]
    assert not site.reason("n2")
    assert login.cli("check", "-w", "n[1-2]", "--drain").returncode == 1
    assert not site.reason("n1") and "pcie-width GPU2" in site.reason("n2")


def test_a_node_that_is_down_is_named_and_the_others_go_on(login, sshd):
    sshd["n1"].kill()
    sshd["n1"].wait()
    done = login.cli("check", "-w", "n[1-2]")
    assert done.returncode == 2
    assert done.stdout.startswith("n2: ") and "no answer from n1" in done.stderr


def test_diag_runs_the_nodes_dcgm(site, login):
    dcgmi = FakeDcgmi(site.n2.root)
    assert login.json("diag", "-w", "n2", "--level", "2")["result"] == "pass"
    assert [call[2] for call in dcgmi.calls] == ["2"]


def test_bundles_arrive_whole_and_private(site, login, tmp_path):
    done = login.cli("bundle", "-w", "n[1-2]", "--output", tmp_path / "ticket 5")
    assert done.returncode == 0, done.stderr
    for machine in site.machines:
        path = tmp_path / f"ticket 5/{machine.name}.tar.gz"
        with tarfile.open(path) as archive:
            texts = [archive.extractfile(each).read() for each in archive if each.isfile()]
        assert machine.uuid(3).encode() in b"".join(texts)
        assert path.stat().st_mode & 0o777 == 0o600


def test_a_file_name_reaches_the_node_as_one_word(site, login, tmp_path):
    baseline = tmp_path / "it's a $(good) node; *.json"
    baseline.write_text(login.cli("snapshot", "-w", "n1").stdout)
    site.n2.unplug_last_gpu()
    nodes = login.json("check", "-w", "n[1-2]", "--baseline", baseline)["nodes"]
    assert [node["exit"] for node in nodes] == [0, 1]
