"""Lay out the files of a package.

/usr/lib/gpuhealth is a venv for whichever Python the node has, now or after an upgrade of its
distribution. Every version shares one folder of pure Python, and adds its own compiled module.
"""

import gzip
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path
from typing import Optional

from man_pages import man_pages
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from slurm_gpuhealth.setup.install import DEFAULT_PREFIX, fill_in, site_files

NAME = "slurm-gpuhealth"
ROOT = Path(__file__).resolve().parents[1]
VENV = "usr/lib/gpuhealth"
PYTHON = f"/{VENV}/bin/python"  # a link, made on the node
VERSIONS = [f"3.{minor}" for minor in range(9, 25)]
_SHARED = f"{VENV}/packages"
_COMPILED = "ahocorasick-rs"
# Searched last, for pyslurm and PyTorch. Unlike system site packages, no .pth file there is run.
_SYSTEM_FOLDERS = (
    "/usr/local/lib/python{}/dist-packages",
    "/usr/lib/python3/dist-packages",
    "/usr/local/lib64/python{}/site-packages",
    "/usr/local/lib/python{}/site-packages",
    "/usr/lib64/python{}/site-packages",
    "/usr/lib/python{}/site-packages",
)
_COMPLETIONS = {
    "bash": "bash-completion/completions/gpuhealth",
    "fish": "fish/vendor_completions.d/gpuhealth.fish",
    "zsh": "zsh/vendor-completions/_gpuhealth",
}


def build_tree(tree: Path, architecture: str) -> None:
    _add_libraries(tree, architecture)
    _write(tree / VENV / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")
    for version in VERSIONS:
        folders = [f"/{_SHARED}", *(folder.format(version) for folder in _SYSTEM_FOLDERS)]
        _write(_site_packages(tree, version) / "gpuhealth.pth", "\n".join([*folders, ""]))
    (ours,) = distributions(name=NAME, path=[str(tree / _SHARED)])
    for command in ours.entry_points:
        code = f"from {command.module} import {command.attr}\n\n{command.attr}()\n"
        _write(tree / "usr/bin" / command.name, f"#!{PYTHON} -I\n{code}")
    for name, text in site_files():
        if name.startswith("etc/systemd/"):
            unit = fill_in(text, {"PREFIX": DEFAULT_PREFIX, "PYTHON": PYTHON})
            _write(tree / "usr/lib/systemd/system" / Path(name).name, unit)
    # The packaged click writes these, since it is the one that answers them.
    gpuhealth = (
        "env",
        f"PYTHONPATH={tree / _SHARED}",
        sys.executable,
        "-BS",
        tree / "usr/bin/gpuhealth",
    )
    for shell, name in _COMPLETIONS.items():
        _write(tree / "usr/share" / name, run(*gpuhealth, "completion", shell))
    manuals = tree / "usr/share/man/man1"
    manuals.mkdir(parents=True)
    for name, text in man_pages():
        (manuals / f"{name}.1.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    shutil.copytree(ROOT / "docs", tree / "usr/share/doc" / NAME / "docs")
    shutil.copy(ROOT / "README.md", tree / "usr/share/doc" / NAME)
    for path in tree.rglob("*"):  # whatever the checkout and the wheels had
        path.chmod(0o755 if path.is_dir() or path.parent == tree / "usr/bin" else 0o644)


def run(*argv: object, cwd: Optional[Path] = None) -> str:
    words = list(map(str, argv))
    return subprocess.run(words, cwd=cwd, check=True, capture_output=True, text=True).stdout


def _add_libraries(tree: Path, architecture: str) -> None:
    """Install our wheel, and the newest libraries that the oldest Python can run."""
    shared, wheels = tree / _SHARED, tree.with_name("wheels")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", wheels, ROOT)
    _pip_install(shared, VERSIONS[0], "x86_64", "--no-deps", *wheels.iterdir())
    # pip judges markers by the Python that runs it, so it misses what only another one needs.
    wanted: list[Requirement] = []
    while missing := _missing(shared, architecture):
        if set(missing) <= set(wanted):
            sys.exit(f"pip has not installed {missing[0]}")
        wanted += missing
        names = (f"{each.name}{each.specifier}" for each in wanted)
        _pip_install(shared, VERSIONS[0], "x86_64", "--upgrade", *names)
    for path in shared.rglob("*.so"):  # speed-ups, which no hook uses, for one Python alone
        path.unlink()
    for compiled in (each for each in _needs(shared, architecture) if each.name == _COMPILED):
        for version in VERSIONS:
            target, name = _site_packages(tree, version), f"{compiled.name}{compiled.specifier}"
            try:
                _pip_install(target, version, architecture, "--no-deps", name)
            except subprocess.CalledProcessError:
                if version == VERSIONS[0]:
                    raise
                print(f"{name} has no wheel for Python {version}; classify is slower from there on")
                break
    for path in list((tree / VENV).rglob("*")):
        if path.name in ("RECORD", "direct_url.json"):  # they name this machine's paths
            path.unlink()
    for folder in ("bin", "etc", "share"):  # the libraries' own commands and manuals
        shutil.rmtree(shared / folder, ignore_errors=True)


def _needs(folder: Path, architecture: str) -> list[Requirement]:
    """Return what the libraries in the folder require, on any version of Python."""
    machines = [
        {
            "python_version": each,
            "python_full_version": f"{each}.0",
            "platform_machine": architecture,
        }
        for each in VERSIONS
    ]
    named = (text for found in distributions(path=[str(folder)]) for text in found.requires or ())
    return [
        each
        for each in map(Requirement, named)
        if not each.marker or any(map(each.marker.evaluate, machines))
    ]


def _missing(folder: Path, architecture: str) -> list[Requirement]:
    found = distributions(path=[str(folder)])
    present = {_COMPILED, *(canonicalize_name(each.metadata["Name"]) for each in found)}
    needs = _needs(folder, architecture)
    return [each for each in needs if canonicalize_name(each.name) not in present]


def _pip_install(target: Path, version: str, architecture: str, *arguments: object) -> None:
    platforms = (f"--platform=manylinux{glibc}_{architecture}" for glibc in ("2014", "_2_28"))
    node = (f"--python-version={version}", *platforms, "--only-binary=:all:")
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-compile",
        f"--target={target}",
        *node,
        *arguments,
    )


def _site_packages(tree: Path, version: str) -> Path:
    return tree / VENV / f"lib/python{version}/site-packages"


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
