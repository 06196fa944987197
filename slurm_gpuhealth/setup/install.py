"""gpuhealth install: write the files that Slurm runs, never over an edited one."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, Optional

from slurm_gpuhealth.config.load import DEFAULT_FILE, FILE_VARIABLE
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.setup.plugin import SOURCES, build_plugin, read_plugin
from slurm_gpuhealth.slurm.site_conf import release_name, slurm_prefix, slurm_release
from slurm_gpuhealth.util.command import run
from slurm_gpuhealth.util.files import read_small, write_atomically
from slurm_gpuhealth.util.permissions import find_weakness

FOLDERS = ("prolog", "epilog", "etc")
_MANIFEST = ".installed.json"  # the hash of each file as we wrote it
_MANIFEST_VERSION = 1
# Not beside the edited file: Prolog=DIR/* would run both.
_NEW_VERSIONS = "new"


class Installed(NamedTuple):
    path: str
    state: Literal["written", "unchanged", "kept"]
    new_version: str = ""  # where ours is, if an edited file was kept


DEFAULT_PREFIX = "/opt/gpuhealth"
_LINES_FILE = "etc/slurm.conf"
_ROLE = "etc/ansible"  # for the control host, not for a node
_PACKAGE = Path(__file__).resolve().parents[1]
_CLIENTS = ("gpuhealth-hook", "ask-agent")
PLUGIN = "lib/gpuhealth.so"
_PLUGIN_HOOK = "lib/gpuhealth-spank"
_LIBRARIES = ("libnvidia-ml.so.1", "libcuda.so.1")
_SCRIPTS = (_PLUGIN_HOOK, "etc/periodic", "epilog/gpuhealth", "prolog/gpuhealth")  # the last wins
_EXPORT = re.compile(r'^export (\w+)="?(?:\$\{\1:-|\$\{\1:\+\$\1:\})?(/[^\s"}]*)', re.MULTILINE)
_PLAIN_PATH = re.compile(r"[\w/.+,:=~-]+")  # needs no quoting in sh, C, slurm.conf or a unit file


class Installation(NamedTuple):
    files: list[Installed]
    slurm_conf: list[str]
    plugstack_conf: list[str]
    warnings: list[str]


def install(
    prefix: str, config_file: Optional[str], spank: bool = False, include: Optional[str] = None
) -> Installation:
    """Install hooks that run with this Python, and read config_file if one is given.

    Slurm starts them with a bare environment, so the variables that they need are written into
    them. One that is not set now keeps the value that the installed hooks have.
    """
    prefix = os.path.abspath(prefix)
    before = installed_environment(prefix)
    had_hooks = os.path.exists(os.path.join(prefix, _MANIFEST))
    env = {**before, **os.environ}
    libraries, refusals = _driver_libraries(env.get("LD_LIBRARY_PATH", ""))
    values = {
        "PREFIX": prefix,
        "PYTHON": sys.executable,
        "CONFIG": _absolute(config_file or env.get(FILE_VARIABLE)),
        "SLURM_CONF": _absolute(env.get("SLURM_CONF")),
        "LIBRARIES": ":".join(libraries),
    }
    for path in values.values():
        if path and not _PLAIN_PATH.fullmatch(path):
            raise GpuHealthError(
                f"{path}: Slurm cannot run hooks from a path with spaces or quotes"
            )
    # The clients are first, so that no script names one before it is there.
    texts = {f"lib/{name}": (_PACKAGE / "agent" / name).read_text("utf-8") for name in _CLIENTS}
    texts.update(site_files())
    built = {}
    plugin = os.path.join(prefix, PLUGIN)
    if spank:  # first, so that a failure leaves the prefix as it was
        built[PLUGIN] = build_plugin(os.path.join(prefix, _PLUGIN_HOOK), _include_places(include))
    if spank or os.path.exists(plugin):  # its hook must keep in step with the others
        texts[_PLUGIN_HOOK] = (SOURCES / os.path.basename(_PLUGIN_HOOK)).read_text("utf-8")
    values["PACKAGE"] = ascii(str(_PACKAGE / "util"))
    texts = {name: fill_in(text, values) for name, text in texts.items()}
    files = install_files(prefix, texts, built)
    lines = [line for line in texts[_LINES_FILE].splitlines() if line and not line.startswith("#")]
    warnings = [import_error(sys.executable), plugin_error(plugin), *refusals]
    old, new = before.get(FILE_VARIABLE, DEFAULT_FILE), values["CONFIG"] or DEFAULT_FILE
    if had_hooks and old != new:
        warnings.append(f"the hooks now read {new}, not {old}; see that its policy.mode is right")
    plugstack = [f"optional {plugin}"] if spank else []
    return Installation(files, lines, plugstack, list(filter(None, warnings)))


def uninstall(prefix: str, keep_scripts: bool) -> None:
    """Remove what install wrote, but no file that was edited.

    Scripts that are kept do nothing once the package is gone, and exit 0. The manifest stays with
    them, so that a later install takes up their variables.
    """
    manifest = Path(prefix, _MANIFEST)
    hashes = _stored_hashes(str(manifest))
    for name, known in hashes.items():
        path = Path(prefix, name)
        wanted = keep_scripts and name in _SCRIPTS
        if not wanted and path.is_file() and _hash(path.read_bytes()) == known:
            path.unlink()
        Path(prefix, _NEW_VERSIONS, name).unlink(missing_ok=True)
    if not keep_scripts:
        Path(prefix, PLUGIN).unlink(missing_ok=True)
        manifest.unlink(missing_ok=True)
    ours = [Path(top, name) for name in hashes for top in (".", _NEW_VERSIONS)]
    for folder in sorted({folder for path in ours for folder in path.parents}, reverse=True):
        with suppress(OSError):  # it holds other files
            Path(prefix, folder).rmdir()


def installed_environment(prefix: str) -> dict[str, str]:
    """Return the variables that the hooks under this prefix were given, by any release."""
    scripts = (read_small(os.path.join(prefix, name)) or "" for name in _SCRIPTS)
    return {name: value for text in scripts for name, value in _EXPORT.findall(text)}


def site_files() -> Iterator[tuple[str, str]]:
    """Yield each file's relative path and text. A wheel has them inside; a checkout, beside."""
    root = _PACKAGE / "site_files" if (_PACKAGE / "site_files").is_dir() else _PACKAGE.parent
    for folder in FOLDERS:
        for path in sorted((root / folder).rglob("*")):
            if path.is_file() and root / _ROLE not in path.parents:
                yield str(path.relative_to(root)), path.read_text(encoding="utf-8")


def fill_in(text: str, values: Mapping[str, str]) -> str:
    """Replace the @NAME@ placeholders.

    A line that would set an empty value is left out: an empty SLURM_CONF breaks scontrol.
    """
    lines = text.splitlines(keepends=True)
    for name, value in values.items():
        placeholder = f"@{name}@"
        lines = [
            line.replace(placeholder, value) for line in lines if value or placeholder not in line
        ]
    return "".join(lines)


def install_files(
    prefix: str, texts: Mapping[str, str], built: Mapping[str, bytes]
) -> list[Installed]:
    """Write the texts and the built files, both by relative path.

    Built files are always replaced.
    """
    manifest = os.path.join(prefix, _MANIFEST)
    hashes = _stored_hashes(manifest)
    try:
        done = [_install(prefix, name, text, hashes) for name, text in texts.items()]
        for name, data in built.items():
            target = Path(prefix, name)
            same = target.is_file() and target.read_bytes() == data
            _write(target, data)  # by a rename: slurmd has the old one mapped
            done.append(Installed(str(target), "unchanged" if same else "written"))
        write_atomically(
            manifest, json.dumps({"version": _MANIFEST_VERSION, "files": hashes}).encode()
        )
    except OSError as error:
        hint = "; run it as root, or give --prefix" if isinstance(error, PermissionError) else ""
        raise GpuHealthError(f"cannot install into {prefix}: {error.strerror}{hint}") from None
    return done


def import_error(python: str) -> Optional[str]:
    if run([python, "-I", "-c", "import slurm_gpuhealth.hook, pynvml"], 60).status == 0:
        return None
    return (
        "the hooks will check nothing: they ignore PYTHONPATH and a user's own packages, and"
        f" {python} finds no slurm_gpuhealth without those; install it into a venv"
    )


def plugin_error(path: str, bin_dir: Optional[str] = None) -> Optional[str]:
    build = read_plugin(path)
    release = build and slurm_release(bin_dir)
    if not build or not release or build.slurm_release == release:
        return None
    ours, theirs = release_name(build.slurm_release), release_name(release)
    return f"{path} is built for Slurm {ours}, so Slurm {theirs} will not load it"


def _install(prefix: str, name: str, text: str, hashes: dict[str, str]) -> Installed:
    target, data = Path(prefix, name), text.encode()
    present = _hash(target.read_bytes()) if target.exists() else None
    if present is not None and present not in (hashes.get(name), _hash(data)):
        aside = Path(prefix, _NEW_VERSIONS, name)
        _write(aside, data)
        return Installed(str(target), "kept", str(aside))
    _write(target, data)  # an unchanged one too, which restores its mode
    hashes[name] = _hash(data)
    return Installed(str(target), "unchanged" if present == hashes[name] else "written")


def _write(path: Path, data: bytes) -> None:
    umask = os.umask(0o022)  # users' srun must reach the plugin, whatever root's umask is
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    finally:
        os.umask(umask)
    write_atomically(str(path), data, 0o755 if data.startswith(b"#!") else 0o644)


def _stored_hashes(path: str) -> dict[str, str]:
    try:
        return dict(json.loads(read_small(path) or "")["files"])
    except (ValueError, TypeError, KeyError):
        return {}


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _absolute(path: Optional[str]) -> str:
    return os.path.abspath(path) if path else ""


def _driver_libraries(search_path: str) -> tuple[list[str], list[str]]:
    """Return the LD_LIBRARY_PATH folders that the hooks need and can trust, and why others fail."""
    folders, refusals = [], []
    for folder in dict.fromkeys(search_path.split(":")):
        files = [*filter(os.path.exists, (os.path.join(folder, name) for name in _LIBRARIES))]
        # The toolkit's stubs would make a working driver look unloaded.
        if not files or not os.path.isabs(folder) or "stubs" in folder.split("/"):
            continue
        weaknesses = (find_weakness(name, (0, os.geteuid())) for name in (folder, *files))
        if weakness := next(filter(None, weaknesses), None):
            refusals.append(
                f"the hooks will not load from {folder}: {weakness.path} {weakness.how}"
            )
        else:
            folders.append(folder)
    return folders, refusals


def _include_places(given: Optional[str]) -> list[str]:
    """Return where to search for Slurm's headers: beside the Slurm in use, then the system's."""
    if given:
        return [given]
    prefixes = dict.fromkeys(filter(None, (slurm_prefix(None), "/usr", "/usr/local")))
    return [os.path.join(prefix, "include") for prefix in prefixes]
