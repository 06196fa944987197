"""`make test-packages`: the deb, the rpm and the Ansible role, for real, in a Debian root.

SUITE names the Debian release. The root is kept under build/.
"""

import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import tomli

from slurm_gpuhealth import __version__
from slurm_gpuhealth.cli.main import COMMANDS
from tests.packages.node import ROOT, SLURM_CONF, booted
from tests.support.machine import wait_for

SUITE = os.environ.get("SUITE") or "bookworm"
NEEDS = (
    "systemd python3 slurmctld slurmd slurm-client munge libslurm-dev gcc libc6-dev man-db zsh fish"
    f" rpm dnf python3-apt {'ansible' if SUITE == 'bullseye' else 'ansible-core'}"
)
AGENT = "gpuhealth-agent.service"
CONFIG = "/etc/slurm/gpuhealth.toml"
PACKAGES = "/usr/lib/gpuhealth/packages"
# Debian's rpm knows nothing of what dpkg has installed.
STAND_IN_SPEC = """\
Name: debian
Version: 1
Release: 1
Summary: What the root has
License: Unspecified
BuildArch: noarch
Provides: python3 = 3.9.18, findutils, /bin/sh
%description
%files
"""


class Kind(NamedTuple):
    name: str
    install: str
    remove: str
    verify: str


KINDS = (
    Kind("deb", "apt-get install -y", "apt-get purge -y", "dpkg --verify"),
    Kind("rpm", "rpm --upgrade", "rpm --erase", "rpm --verify"),
)
each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)


@pytest.fixture(scope="session")
def root():
    folder = ROOT / "build/debian" / SUITE
    subprocess.run([ROOT / "tests/site/debian_root.sh", SUITE, folder, *NEEDS.split()], check=True)
    return folder


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """Holds new.deb and new.rpm from make, and old ones that have another hook and more files."""
    folder = tmp_path_factory.mktemp("dist")
    options = f"PACKAGE_OPTIONS=--release 2 --output {folder}"
    subprocess.run(["make", "-C", ROOT, "deb", "rpm", options], check=True, umask=0o077)
    for package in list(folder.iterdir()):
        package.rename(package.with_name(f"new{package.suffix}"))
    tree = tmp_path_factory.mktemp("old") / "tree"
    subprocess.run(["dpkg-deb", "--extract", folder / "new.deb", tree], check=True)
    source = Path(f"{tree}{PACKAGES}/slurm_gpuhealth")
    (source / "obsolete").mkdir()
    (source / "obsolete/__init__.py").touch()
    with open(source / "site_files/prolog/gpuhealth", "a") as file:
        file.write("# of the old release\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "packaging")
        import make_package
    values = make_package.template_values(tree, platform.machine(), "1")
    make_package.build_rpm(tree, values, folder).rename(folder / "old.rpm")
    make_package.build_deb(tree, values, folder).rename(folder / "old.deb")
    return folder


@pytest.fixture
def node(root, dist):
    with booted(root) as node:
        shutil.copytree(dist, node.path("/dist"))
        node.path("/dist/debian.spec").write_text(STAND_IN_SPEC)
        node.run("rpmbuild -bb -D '_rpmdir /dist' /dist/debian.spec; rpm -i /dist/noarch/*.rpm")
        node.use_stand_in_gpus()
        yield node


def files_in(node, *folders):
    return node.run(f"find {' '.join(folders)} -type f -exec md5sum {{}} + | sort")


def left_over(node):
    return node.run("find /etc /opt /usr -name '*gpuhealth*' -prune | sort").split()


def agent_answers(node):
    checks = json.loads(node.run("gpuhealth doctor --json 2>/dev/null", None))["checks"]
    return {"check": "agent", "status": "ok"}.items() <= next(
        (each for each in checks if each["check"] == "agent"), {}
    ).items()


@each_kind
def test_a_first_install(node, kind):
    node.start_slurm()

    def slurm():
        daemons = [node.unit(name, "MainPID") for name in ("slurmd", "slurmctld")]
        return daemons, files_in(node, "/etc/slurm", "/etc/systemd"), node.slurm_state()

    before = slurm()
    # Neither the umask nor the variables of the admin's shell may reach the hooks.
    printed = node.run(f"umask 077; {kind.install} /dist/new.{kind.name}", GPUHEALTH_CONFIG="/mine")
    assert re.findall("^gpuhealth: .*", printed, re.M) == [
        "gpuhealth: Slurm is unchanged; the lines for slurm.conf are in"
        " /opt/gpuhealth/etc/slurm.conf"
    ]
    assert slurm() == before and node.unit(AGENT, "ActiveState") == "inactive"
    assert node.run("grep -r /mine /opt/gpuhealth", 1) == ""
    assert node.run("find /opt/gpuhealth /usr/lib/gpuhealth ! -perm -004") == ""
    assert node.run(f"{kind.verify} slurm-gpuhealth") == ""
    assert (
        node.run("diff -r /opt/gpuhealth/etc/systemd /usr/lib/systemd/system | grep gpuh", 1) == ""
    )

    # No hook has a module left to compile, so a read-only root costs nothing.
    compiled = files_in(node, "/usr/lib/gpuhealth")
    shutil.copy(node.gpus.config_file, node.path(CONFIG))
    assert node.prolog(0, job=1) == ""
    node.gpus.nvml("2.width=8")
    node.prolog(1, job=2)
    assert "gpuhealth: pcie-width GPU2" in node.slurm_state()
    assert files_in(node, "/usr/lib/gpuhealth") == compiled

    as_user = "setpriv --reuid=nobody --regid=nogroup --clear-groups env HOME=/ PYTHONHOME=/none"
    assert "not your code" in node.run(f"{as_user} gpuhealth demo")
    assert "Usage:" in node.run("gpuhealth-hook --help")
    node.run("gpuhealth demo --fleet --nodes 96 --dir /root/fleet")
    node.run("gpuhealth report --config /root/fleet/gpuhealth.toml --output /root/fleet.html")
    node.run("/usr/lib/gpuhealth/bin/python -I -c 'import ahocorasick_rs, charset_normalizer'")
    node.run(
        "mkdir -p /usr/lib/python3/dist-packages; touch /usr/lib/python3/dist-packages/pyslurm.py"
    )
    node.run("/usr/lib/gpuhealth/bin/python -I -c 'import pyslurm'")

    for name in (name for group in COMMANDS.values() for name in group):
        assert node.path(f"/usr/share/man/man1/gpuhealth-{name}.1.gz").exists()
    assert "gpuhealth install --spank" in node.run("man gpuhealth install")
    complete = "COMP_WORDS=(gpuhealth doc) COMP_CWORD=1; _gpuhealth_completion gpuhealth"
    source = ". /usr/share/bash-completion/completions/gpuhealth"
    assert node.run(f"bash -c '{source}; {complete}; echo $COMPREPLY'") == "doctor\n"
    assert node.run("fish -c 'complete -C \"gpuhealth doc\"'").startswith("doctor")
    node.run("zsh -n /usr/share/zsh/*/_gpuhealth")

    node.run(f"rm {CONFIG}; {kind.remove} slurm-gpuhealth")
    assert left_over(node) == []


@each_kind
def test_an_upgrade_and_a_removal_under_a_slurm_that_runs_the_hooks(node, kind):
    gpus, metrics = node.gpus, node.shared / "gpuhealth.prom"
    gpus.configure(paths={"textfile": node.shared}, policy={"mode": "observe"})
    node.run(f"{kind.install} /dist/old.{kind.name}")
    node.start_slurm(
        node.path("/opt/gpuhealth/etc/slurm.conf").read_text().replace(",DeferBatch", "")
    )
    node.run(f"gpuhealth install --config {gpus.config_file}")
    node.run("echo '# ours' >>/opt/gpuhealth/epilog/gpuhealth")
    node.run(f"systemctl enable --now {AGENT} gpuhealth-periodic.timer")
    node.run("systemctl enable /opt/gpuhealth/etc/systemd/gpuhealth-guard.service")
    wait_for(lambda: metrics.exists() and agent_answers(node))
    gpus.nvml("2.width=8")
    node.prolog(0, job=1)
    gpus.heal()
    history = f"gpuhealth history --config {gpus.config_file}"
    assert "pcie-width" in node.run(history)
    agent, config = node.unit(AGENT, "InvocationID"), gpus.config_file.read_text()

    printed = node.run(f"{kind.install} /dist/new.{kind.name}")
    assert "kept /opt/gpuhealth/epilog/gpuhealth" in printed and "warning" not in printed, printed
    assert "old release" not in node.path("/opt/gpuhealth/prolog/gpuhealth").read_text()
    assert not node.path(f"{PACKAGES}/slurm_gpuhealth/obsolete").exists()
    assert node.unit(AGENT, "InvocationID") not in ("", agent)
    assert node.unit("gpuhealth-guard.service", "ActiveState") == "inactive"
    wait_for(lambda: agent_answers(node))
    assert gpus.config_file.read_text() == config and "pcie-width" in node.run(history)
    gpus.nvml("2.width=8")
    assert "pcie-width" in node.prolog(0, job=2)  # still in observe mode
    gpus.heal()
    gpus.configure(policy={"mode": "enforce"})
    gpus.xid(79, 1)
    wait_for(lambda: "xid-79" in node.slurm_state())

    printed = node.run(f"{kind.remove} slurm-gpuhealth")
    assert f"warning: {SLURM_CONF} still names the hooks" in printed
    assert "warning: gpuhealth has drained n1" in printed
    assert node.run("systemctl list-units --state=active --no-legend 'gpuhealth*'") == ""
    assert left_over(node) == ["/opt/gpuhealth"] and (gpus.state / "history.db").exists()
    node.run("scontrol update nodename=n1 state=resume")
    assert node.run("srun echo ran").endswith("ran\n")
    node.run("/opt/gpuhealth/etc/periodic")
    wait_for(lambda: node.slurm_state() == "idle none")
    assert not metrics.exists()

    node.run(f"{kind.install} /dist/new.{kind.name}")
    assert str(gpus.config_file) in node.path("/opt/gpuhealth/prolog/gpuhealth").read_text()


@each_kind
def test_an_image_with_no_running_systemd_and_an_old_python3(node, kind):
    python = node.run("readlink -f /usr/bin/python3").strip()
    node.run("rm /usr/bin/python3; ln -s false /usr/bin/python3; rmdir /run/systemd/system")
    assert "systemd" not in node.run(f"{kind.install} /dist/new.{kind.name}")
    assert node.run("readlink /usr/lib/gpuhealth/bin/python").strip() == python
    assert __version__ in node.run("gpuhealth --version")
    node.run(f"rm {python}")
    assert "by hand" in node.run(f"{kind.remove} slurm-gpuhealth")
    assert left_over(node) == ["/opt/gpuhealth"]


def play(node, group, status=0, options="", **variables):
    """Run the playbook on the node itself, and return what it prints."""
    shutil.copytree(ROOT / "etc/ansible", node.path("/root/ansible"), dirs_exist_ok=True)
    host = {"ansible_connection": "local", "ansible_python_interpreter": "/usr/bin/python3"}
    inventory = {group: {"hosts": {"n1": host}, "vars": variables}}
    node.path("/root/hosts.json").write_text(json.dumps(inventory))
    command = f"ansible-playbook --diff {options} -i /root/hosts.json /root/ansible/gpuhealth.yml"
    return node.run(f"umask 077; {command}", status)


def changes(printed):
    return int(re.search(r"changed=(\d+)", printed)[1])


def settings(node, *options):
    return json.loads(node.run(f"gpuhealth config --json {' '.join(options)}"))


def test_the_role_on_a_compute_node(node):
    node.start_slurm()
    slurm_conf = node.path(SLURM_CONF).read_text()
    secret, words = "http://127.0.0.1:1/s3cret", ["/bin/true", 'a "b" \\ é \U0001f600']
    config = {
        "paths": {key: str(getattr(node.gpus, key)) for key in ("sysfs", "proc", "kmsg", "state")},
        "policy": {"requeue": False},
        "limits": {"probe_seconds": 20.5},
        "scripts": {"ours": {"command": words}},
        "nodes": {"gpu[1-2],test*": {"policy": {"mode": "enforce"}}},
    }
    given = {"gpuhealth_package": "/dist/new.deb", "gpuhealth_config": config}
    more = {"gpuhealth_webhook": secret, "gpuhealth_spank": True}
    printed = play(node, "compute", **given, **more)
    assert changes(printed) > 0 and "s3cret" not in printed
    agent = node.unit(AGENT, "InvocationID")
    assert changes(play(node, "compute", **given, **more)) == 0
    assert changes(play(node, "compute", options="--check", **given, **more)) == 0
    assert (
        node.unit(AGENT, "InvocationID") == agent and node.unit(AGENT, "UnitFileState") == "enabled"
    )

    shown = settings(node)
    assert (shown["policy"]["mode"], shown["policy"]["requeue"]) == ("observe", False)
    written = tomli.loads(node.path(CONFIG).read_text("utf-8"))
    assert all(written[name] == config[name] for name in config if name != "policy")
    assert settings(node, "--node", "gpu2")["policy"]["mode"] == "enforce"
    file = shown["notify"]["webhook_file"]
    assert (
        node.run(f"stat -c '%a %U' {file} {CONFIG}; cat {file}")
        == f"600 root\n644 root\n{secret}\n"
    )
    assert node.path("/opt/gpuhealth/lib/gpuhealth.so").exists()
    assert node.path(SLURM_CONF).read_text() == slurm_conf
    wait_for(lambda: agent_answers(node))
    node.gpus.nvml("2.width=8")
    assert "pcie-width" in node.prolog(0, job=1)
    assert node.slurm_state() == "idle none"

    assert "did you mean" in play(node, "compute", 2, gpuhealth_config={"policy": {"requeu": True}})
    assert settings(node) == shown
    by_hand = {"gpuhealth_config": {**config, "notify": {"webhook_file": file}}}
    node.run(f"echo '# by hand' >>{CONFIG}")
    play(node, "compute", **{**given, **by_hand})
    assert node.path(file).exists() and "# by hand" in node.run(f"cat {CONFIG}.*~")
    play(node, "compute", **given, gpuhealth_mode="enforce", gpuhealth_units=[])
    assert node.unit(AGENT, "ActiveState") == "inactive" and not node.path(file).exists()
    node.prolog(1, job=2)


@each_kind
def test_the_role_on_a_configless_login_node(node, kind):
    node.run("rm -r /etc/slurm")
    given = {
        "gpuhealth_package": f"/dist/new.{kind.name}",
        "gpuhealth_webhook": "http://127.0.0.1:1/",
    }
    given["ansible_pkg_mgr"] = {"deb": "apt", "rpm": "dnf"}[kind.name]
    assert changes(play(node, "login", **given)) > 0
    assert changes(play(node, "login", **given)) == 0
    assert node.run("systemctl list-units --state=active --no-legend 'gpuhealth*'") == ""
    assert node.run("ls /etc/slurm; find /etc/systemd -name 'gpuh*'") == "gpuhealth.toml\n"
    as_user = "setpriv --reuid=nobody --regid=nogroup --clear-groups"
    assert 'mode = "observe"' in node.run(f"{as_user} gpuhealth config")


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"gpuhealth_node_type": "gpu"}, "must be compute or login"),
        ({"gpuhealth_package": "/dist"}, "must be a .deb or .rpm"),
        ({"gpuhealth_units": ["agent"]}, "may hold only"),
        ({"gpuhealth_config": {"policy": {"mode": "enforce"}}}, "set gpuhealth_mode"),
        ({"gpuhealth_config": {"notify": {"webhook": "http://127.0.0.1:1/"}}}, "every user can"),
    ],
)
def test_the_role_refuses_a_bad_variable_before_any_change(node, variables, words):
    printed = play(node, "compute", 2, **variables)
    assert re.search(f'"msg": ".*{words}', printed) and changes(printed) == 0
