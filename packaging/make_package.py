"""Build the deb or the rpm. Both hold the same tree, and run the same three scripts."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from email import message_from_string
from pathlib import Path

from tree import NAME, ROOT, build_tree, run

from slurm_gpuhealth import __version__

HERE = Path(__file__).resolve().parent
DEBIAN_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64el"}
TOOLS = {"deb": ("dpkg-deb", "dpkg"), "rpm": ("rpmbuild", "rpm-build (RHEL, SUSE) or rpm (Debian)")}


def build_deb(tree: Path, values: dict[str, str], output: Path) -> Path:
    files = sorted(path for path in tree.rglob("*") if path.is_file() and not path.is_symlink())
    size = sum(path.stat().st_size for path in files) >> 10
    architecture = DEBIAN_ARCHITECTURES[values["ARCH"]]
    control = tree / "DEBIAN"
    control.mkdir()
    (control / "md5sums").write_text(run("md5sum", *(f.relative_to(tree) for f in files), cwd=tree))
    for template in (HERE / "debian").iterdir():
        text = filled_in(template, {**values, "ARCH": architecture, "SIZE": str(size)})
        (control / template.name).write_text(text)
        (control / template.name).chmod(0o755 if text.startswith("#!") else 0o644)
    package = output / f"{NAME}_{values['VERSION']}-{values['RELEASE']}_{architecture}.deb"
    run("dpkg-deb", "--root-owner-group", "-Zxz", "--build", tree, package)
    return package


def build_rpm(tree: Path, values: dict[str, str], output: Path) -> Path:
    spec = tree.with_name(f"{NAME}.spec")
    spec.write_text(filled_in(HERE / spec.name, values, percent="%%"))
    name = f"{NAME}-{values['VERSION']}-{values['RELEASE']}.{values['ARCH']}.rpm"
    macros = {"_topdir": tree.with_name("rpm"), "_rpmdir": output, "_rpmfilename": name}
    defines = (f"--define={key} {value}" for key, value in {**macros, "tree": tree}.items())
    run("rpmbuild", "-bb", f"--target={values['ARCH']}-linux", *defines, spec)
    return output / name


def filled_in(template: Path, values: dict[str, str], percent: str = "%") -> str:
    text = template.read_text()
    for name, value in values.items():
        text = text.replace(f"@{name}@", value.replace("%", percent))
    return text


def default_release() -> str:
    """Return the last commit's time, so that a later build of one version is an upgrade."""
    try:
        seconds = float(run("git", "log", "-1", "--format=%ct", cwd=ROOT))
    except (OSError, subprocess.CalledProcessError):
        seconds = time.time()
    return time.strftime("%Y%m%d%H%M%S", time.gmtime(seconds))


def template_values(tree: Path, architecture: str, release: str) -> dict[str, str]:
    (metadata,) = tree.glob("**/slurm_gpuhealth-*.dist-info/METADATA")
    return {
        "VERSION": __version__,
        "RELEASE": release,
        "ARCH": architecture,
        "SUMMARY": message_from_string(metadata.read_text("utf-8"))["Summary"],
        "FUNCTIONS": (HERE / "functions.sh").read_text(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=TOOLS)
    parser.add_argument("--arch", choices=DEBIAN_ARCHITECTURES, default=platform.machine())
    parser.add_argument(
        "--release", default=default_release(), help="by default, the commit's time"
    )
    parser.add_argument("--output", type=Path, default=ROOT / "dist", metavar="DIR")
    given = parser.parse_args()
    tool, source = TOOLS[given.kind]
    if not shutil.which(tool):
        parser.error(f"{tool} is missing; install the package {source}")
    if given.arch not in DEBIAN_ARCHITECTURES:
        parser.error(f"no package is made for {given.arch}; give --arch")
    os.umask(0o022)
    given.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpuhealth-") as scratch:
        tree = Path(scratch, "tree")
        try:
            build_tree(tree, given.arch)
            values = template_values(tree, given.arch, given.release)
            build = build_deb if given.kind == "deb" else build_rpm
            print(build(tree, values, given.output.resolve()))
        except subprocess.CalledProcessError as error:
            sys.exit(f"{error.stderr}{' '.join(error.cmd[:4])} failed")


if __name__ == "__main__":
    main()
