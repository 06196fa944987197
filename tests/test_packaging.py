"""The package as a site gets it: built, and installed outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def run(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, cwd="/", **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """The wheel, in a venv that borrows the libraries of this one and so needs no network."""
    folder = tmp_path_factory.mktemp("packaged")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    python = folder / "venv/bin/python"
    (wheel,) = folder.glob("*.whl")
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel
    )
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "venv"


def test_the_wheel_has_every_data_file(venv):
    (installed,) = venv.glob("lib/*/site-packages/slurm_gpuhealth")
    sources = (ROOT / "slurm_gpuhealth").rglob("*")
    names = [path.relative_to(ROOT / "slurm_gpuhealth") for path in sources if path.is_file()]
    assert [n for n in names if n.suffix != ".pyc" and not (installed / n).exists()] == []


def test_demo_install_and_the_installed_prolog(venv, machine):
    gpuhealth, prefix = venv / "bin/gpuhealth", machine.root / "opt"
    demo = run(gpuhealth, "demo")
    assert "simulated" in demo and "not your code" in demo
    for check in ("pcie-width", "nvlink-down", "remap-pending", "gpu-missing"):
        assert f'Reason="gpuhealth: {check} ' in demo
    lines = run(gpuhealth, "install", "--prefix", prefix).splitlines()
    assert {f"Prolog={prefix}/prolog/gpuhealth", "PrologFlags=Alloc,DeferBatch"} < set(lines)
    assert str(venv) in (prefix / "prolog/gpuhealth").read_text()
    env = {**machine.env, "SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "2"}
    assert subprocess.run([prefix / "prolog/gpuhealth"], env=env).returncode == 0
    machine.nvml("2.width=8")
    assert subprocess.run([prefix / "prolog/gpuhealth"], env=env).returncode == 1


def test_install_keeps_an_edited_file_and_updates_the_others(venv, machine):
    prefix = machine.root / "opt"
    machine.cli("install", "--prefix", prefix)
    edited = (prefix / "prolog/gpuhealth").read_text() + "# ours\n"
    (prefix / "prolog/gpuhealth").write_text(edited)
    assert "kept" in run(venv / "bin/gpuhealth", "install", "--prefix", prefix)
    assert (prefix / "prolog/gpuhealth").read_text() == edited
    assert [path.name for path in (prefix / "prolog").iterdir()] == ["gpuhealth"]
    assert str(venv) in (prefix / "epilog/gpuhealth").read_text()


def test_help_version_and_completion(venv):
    gpuhealth = venv / "bin/gpuhealth"
    assert run(gpuhealth, "--version").startswith("gpuhealth, version ")
    assert "Check a node:" in run(gpuhealth, "--help")
    run(shutil.which("bash"), "-n", input=run(gpuhealth, "completion", "bash"))
    words = {
        "_GPUHEALTH_COMPLETE": "bash_complete",
        "COMP_WORDS": "gpuhealth che",
        "COMP_CWORD": "1",
    }
    assert set(run(gpuhealth, env=words).split()) == {"plain,check", "plain,checks"}
