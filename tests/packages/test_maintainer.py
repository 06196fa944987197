"""What the packages' scripts do, in a prefix of the test's own. in_debian.py runs them for real."""

import os
import subprocess
import sys
import threading
import time

import pytest

from slurm_gpuhealth.setup import maintainer
from slurm_gpuhealth.setup.install import installed_environment
from slurm_gpuhealth.state.files import State


@pytest.fixture
def prefix(machine, tmp_path):
    machine.configure(paths={"textfile": tmp_path})
    assert machine.cli("install", "--prefix", tmp_path / "opt").returncode == 0
    return tmp_path / "opt"


def run(task, prefix, **env):
    argv = [sys.executable, "-m", maintainer.__name__, task, prefix]
    done = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def files_in(prefix):
    return {str(path.relative_to(prefix)) for path in prefix.rglob("*") if path.is_file()}


def test_an_upgrade_keeps_the_hooks_config_though_it_is_bad_and_the_shell_has_another(
    machine, prefix
):
    before = (prefix / "prolog/gpuhealth").read_text()
    machine.config_file.write_text("[policy]\nmod = 1\n")
    assert run("configure", prefix, GPUHEALTH_CONFIG="/other", LD_LIBRARY_PATH="") == ""
    assert (prefix / "prolog/gpuhealth").read_text() == before
    assert not (prefix / "etc/ansible").exists()


def test_a_removal_leaves_only_what_was_edited_or_added(machine, prefix, tmp_path):
    (prefix / "etc/gpuhealth.toml").write_text("# edited")
    (prefix / "prolog/theirs").touch()
    assert "kept" in run("configure", prefix)
    machine.hook("periodic")
    assert (tmp_path / "gpuhealth.prom").exists()
    assert run("remove", prefix) == ""
    assert files_in(prefix) == {"etc/gpuhealth.toml", "prolog/theirs"}
    assert sorted(os.listdir(prefix)) == ["etc", "prolog"]
    assert not (tmp_path / "gpuhealth.prom").exists() and os.listdir(machine.state)


@pytest.mark.parametrize(
    ("conf", "said"),
    [
        ("Prolog={prefix}/prolog/gpuhealth", "still names the hooks"),
        ("Epilog={links}/*", "still names the hooks"),
        ("HealthCheckProgram={wrapper}", "still names the hooks"),
        (None, "may still run the hooks"),
    ],
)
def test_scripts_that_slurm_may_run_are_kept_and_pass(machine, prefix, tmp_path, conf, said):
    links, wrapper = tmp_path / "epilog.d", tmp_path / "wrapper"
    links.mkdir()
    (links / "gpus").symlink_to(prefix / "epilog/gpuhealth")
    wrapper.write_text(f"#!/bin/sh\n{prefix}/etc/periodic\n")
    path = machine.root / "empty-slurm.conf"
    if conf:
        path.write_text(conf.format(prefix=prefix, links=links, wrapper=wrapper))
    else:
        path.unlink()
    assert said in run("remove", prefix)
    scripts = {"prolog/gpuhealth", "epilog/gpuhealth", "etc/periodic"}
    assert files_in(prefix) == {*scripts, ".installed.json"}
    machine.nvml("2.width=8")
    env = {**machine.env, "SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "2"}
    for name in scripts:
        text = (prefix / name).read_text().replace("/usr/bin/logger", "echo")
        assert subprocess.run(["sh", "-c", text], env=env, capture_output=True).returncode == 0
    assert not (tmp_path / "gpuhealth.prom").exists()


@pytest.mark.parametrize("checked_before", [False, True])
def test_with_no_slurm_conf_in_sight(machine, prefix, monkeypatch, checked_before):
    monkeypatch.setenv("GPUHEALTH_CONFIG", str(machine.config_file))
    for module in (maintainer.__name__, "slurm_gpuhealth.slurm.site_conf"):
        monkeypatch.setattr(f"{module}.slurm_conf_path", lambda bin_dir: None)
    machine.configure(paths={"textfile": machine.root / "gone.prom"})
    if checked_before:
        machine.state.mkdir()
    assert len(list(maintainer.remove(str(prefix)))) == prefix.exists() == checked_before


def test_the_metrics_of_a_check_under_way_go_too(machine, prefix, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUHEALTH_CONFIG", str(machine.config_file))
    monkeypatch.setenv("SLURM_CONF", machine.env["SLURM_CONF"])
    removal = threading.Thread(target=lambda: list(maintainer.remove(str(prefix))))
    with State(str(machine.state)).lock("periodic"):
        removal.start()
        while prefix.exists() and removal.is_alive():
            time.sleep(0.01)
        removal.join(0.2)
        (tmp_path / "gpuhealth.prom").touch()
    removal.join()
    assert not (tmp_path / "gpuhealth.prom").exists()


def test_a_first_install_takes_nothing_from_the_shell(machine, tmp_path):
    assert "Slurm is unchanged" in run("configure", tmp_path / "opt", **machine.env)
    assert installed_environment(str(tmp_path / "opt")) == {}
    assert (tmp_path / "opt/prolog/gpuhealth").exists()
