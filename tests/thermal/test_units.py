import os
import shlex
import shutil
import subprocess

import pytest

from tests.support.machine import BIN


@pytest.fixture(scope="module")
def units(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("opt")
    env = {"PATH": os.environ["PATH"], "SLURM_CONF": os.devnull}
    install = [BIN / "gpuhealth", "install", "--prefix", prefix]
    subprocess.run(install, env=env, check=True, capture_output=True)
    return prefix / "etc/systemd"


@pytest.mark.skipif(
    not shutil.which("systemd-analyze") and os.environ.get("REQUIRE_SLURM") != "1",
    reason="systemd-analyze is not installed",
)
def test_systemd_accepts_every_unit(units):
    files = sorted(units.iterdir())
    assert {"gpuhealth-guard.service", "gpuhealth-clock-cap.service"} <= {f.name for f in files}
    verify = subprocess.run(["systemd-analyze", "verify", *files], capture_output=True, text=True)
    assert verify.returncode == 0, verify.stderr
    assert "gpuhealth" not in verify.stderr  # an unknown key is only a warning


@pytest.mark.parametrize(
    "unit, key, said",
    [
        ("clock-cap", "ExecStart=", "capped at 2000"),
        ("guard", "ExecStopPost=-", "Nothing is throttled"),
    ],
)
def test_their_commands_run(units, guarded, unit, key, said):
    lines = (units / f"gpuhealth-{unit}.service").read_text().splitlines()
    command = next(line.removeprefix(key) for line in lines if line.startswith(key))
    done = subprocess.run(shlex.split(command), env=guarded().env, capture_output=True, text=True)
    assert said in done.stdout, done.stderr


def test_the_guard_is_told_where_slurm_conf_is_and_no_empty_value(units):
    lines = (units / "gpuhealth-guard.service").read_text().splitlines()
    file = units.with_name("environment")
    assert [line for line in lines if line.startswith("Environment")] == [
        f"EnvironmentFile=-{file}"
    ]
    assert file.read_text().splitlines()[1:] == [f"SLURM_CONF={os.devnull}"]
