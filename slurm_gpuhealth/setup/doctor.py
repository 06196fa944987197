"""gpuhealth doctor: check that this node has what the hooks read, run and write."""

import importlib.util
import os
import re
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from typing import Optional

from slurm_gpuhealth.classify.run import load_signatures
from slurm_gpuhealth.collectors.live import take_snapshot
from slurm_gpuhealth.config.load import DEFAULT_FILE, FILE_VARIABLE
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.export.sinks import webhook_address
from slurm_gpuhealth.kernel.kmsg import read_since
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.gpu_models import model_of, vendor_of
from slurm_gpuhealth.model.slurm import SlurmError, SlurmUnreachable
from slurm_gpuhealth.model.snapshot import Snapshot
from slurm_gpuhealth.model.text import pluralize
from slurm_gpuhealth.node.collect import baseline_for
from slurm_gpuhealth.node.context import Context, load_settings
from slurm_gpuhealth.node.membership import has_gpus, is_outside_slurm
from slurm_gpuhealth.setup.slurm_settings import DoctorResult, check_settings
from slurm_gpuhealth.setup.slurm_wiring import Wiring
from slurm_gpuhealth.slurm.client import connect
from slurm_gpuhealth.slurm.conf import read_node
from slurm_gpuhealth.slurm.site_conf import read_site_conf, release_name, slurm_release
from slurm_gpuhealth.util import agent_client, child
from slurm_gpuhealth.util.command import find_program, run
from slurm_gpuhealth.util.permissions import find_weakness

AGENT_UNIT = "/etc/systemd/system/multi-user.target.wants/gpuhealth-agent.service"
_AGENT_SECONDS = 2
_SLOW_PROLOG_SECONDS = 2
_FABRIC_MANAGER = "nvidia-fabricmanager.service"
_LOW_BYTES = 100 << 20


def run_doctor(given_config: Optional[str]) -> Iterator[DoctorResult]:
    """Yield every result, in the order shown. Unless a config is named, use the hooks' own."""
    if os.geteuid() != 0:
        yield DoctorResult(
            "user", "warn", "some of this needs root, as the hooks have", "run it as root"
        )
    named = given_config or os.environ.get(FILE_VARIABLE)
    config, config_result = _load(named)
    try:
        conf = read_site_conf(config.slurm.bin_dir)
    except GpuHealthError as error:
        conf = None
        yield DoctorResult(
            "slurm-conf", "fail", str(error), "export SLURM_CONF=/path/to/slurm.conf"
        )
    wiring = Wiring(conf) if conf else None
    of_hooks = wiring.config_files() if wiring else set()
    if not named and any(of_hooks):
        named = min(filter(None, of_hooks))
        config, config_result = _load(named)
    yield config_result
    yield from _same_config(named, of_hooks)
    yield from secrets(config)
    enforced = pluralize(len(config.policy.enforce), "check")
    if config.observe_mode:
        message = "observe mode: faults are recorded, and nothing is drained"
        message += "" if config.observing else f" but for the {enforced} in policy.enforce"
        yield DoctorResult("mode", "warn", message, 'set policy.mode = "enforce" once you trust it')
    elif config.policy.enforce:
        message = f"every check is enforced, not only the {enforced} in policy.enforce"
        yield DoctorResult("mode", "warn", message, 'set policy.mode = "observe", or drop the list')

    snapshot = take_snapshot(config)
    if not has_gpus(snapshot) and is_outside_slurm(Context(config)):
        message = f"{config.node} is not a Slurm node, so only its config is checked"
        yield DoctorResult(
            "host", "warn", message, "check the nodes with gpuhealth doctor -w NODESET"
        )
        return
    by_agent = _agent_answers(config)
    if conf and wiring:
        yield DoctorResult("slurm-conf", "ok", conf.path)
        yield from wiring.results(config, by_agent)
        yield from check_settings(conf.settings, config, wiring.plugin is not None)
        # Without a controller's name, Slurm's programs would search the network for one.
        if "slurmctldhost" in conf.settings or "controlmachine" in conf.settings:
            yield controller(config)
            yield pyslurm(config)
        yield gres(config, snapshot)
    yield from agent(config, by_agent)
    yield from boot_order(config)
    yield from named_files(config, snapshot)
    yield dcgmi(config, snapshot)
    yield kernel_log(config)
    yield from directories(config, wiring.trusted_uids if wiring else {0})
    if config_result.status == "ok":
        pythons = wiring.safe_pythons() if wiring else []
        yield prolog_time(config, next(iter(pythons), sys.executable))


def secrets(config: Config) -> Iterator[DoctorResult]:
    """Check that users can read the config, and cannot read the webhook's address."""
    file, secret = config.file, config.notify.webhook_file
    move = "move the address from notify.webhook to a file of mode 0600, notify.webhook_file"
    if file and not _all_may_read(file):
        message = f"not all users can read {file}, which job, status and classify need"
        fix = f"{move}; then chmod a+r {file}" if config.notify.webhook else f"chmod a+r {file}"
        yield DoctorResult("config", "warn", message, fix)
    elif file and config.notify.webhook:
        yield DoctorResult("webhook", "warn", f"any user can read its address in {file}", move)
    if not secret or (os.geteuid() != 0 and not os.access(secret, os.R_OK)):
        return
    try:
        child.call(lambda: webhook_address(config.notify), config.limits.file_seconds)
    except child.ChildError as error:
        yield DoctorResult("webhook", "fail", f"{secret}: {error}", "keep it on a local disk")
    except GpuHealthError as error:
        yield DoctorResult("webhook", "fail", str(error), "correct it: notifications wait for it")
    else:
        if _all_may_read(secret):
            message = f"any user can read its address in {secret}"
            yield DoctorResult("webhook", "warn", message, f"chmod 600 {secret}")
        else:
            yield DoctorResult("webhook", "ok", f"its address is in {secret}")


def controller(config: Config) -> DoctorResult:
    try:
        connect("scontrol", config.limits.slurm_seconds, config.slurm.bin_dir).node(config.node)
    except SlurmUnreachable as error:
        return DoctorResult(
            "slurm", "warn", str(error), "see that slurmctld runs: a drain waits for it"
        )
    except SlurmError as error:
        fix = "run this on a compute node, and set slurm.bin_dir if scontrol is not found"
        return DoctorResult("slurm", "fail", str(error), fix)
    return DoctorResult("slurm", "ok", f"the controller knows this node as {config.node}")


def pyslurm(config: Config) -> DoctorResult:
    backend = config.slurm.backend
    if backend == "scontrol" or (backend == "auto" and not importlib.util.find_spec("pyslurm")):
        return DoctorResult("pyslurm", "ok", "not in use; scontrol does its work")
    release = slurm_release(config.slurm.bin_dir)
    try:
        version = child.call(_pyslurm_version, config.limits.slurm_seconds)
    except Exception as error:
        message = f"it does not import: {error}"
    else:
        if release in (None, tuple(map(int, re.findall(r"\d+", version)[:2]))):
            return DoctorResult("pyslurm", "ok", version)
        message = f"{version} is for another release than this Slurm"
    wanted = f"Slurm {release_name(release)}" if release else "this Slurm"
    fix = f'install the pyslurm for {wanted}, or set slurm.backend = "scontrol"'
    return DoctorResult("pyslurm", "fail", message, fix)


def gres(config: Config, snapshot: Snapshot) -> DoctorResult:
    reading = read_node(config.node, os.environ)
    listed = reading.conf.gpus if reading else None
    found = sum(gpu.mig_instances or 1 for gpu in snapshot.gpus)
    if listed is None:
        fix = "a dynamic node needs paths.baseline for a missing GPU to be seen"
        return DoctorResult("gres", "warn", f"slurm.conf has no line for {config.node}", fix)
    if found and not listed and reading and reading.conf.has_tpus:
        return DoctorResult("gres", "ok", f"{pluralize(found, 'chip')}, under a GRES of their own")
    if listed in (found, max(found, sum(model_of(gpu.name).cores for gpu in snapshot.gpus))):
        return DoctorResult("gres", "ok", f"{pluralize(found, 'GPU')}, as in slurm.conf")
    message = f"slurm.conf gives {config.node} {pluralize(listed, 'GPU')}, and it has {found}"
    if snapshot.driver.state != "ok":
        return DoctorResult(
            "gres", "fail", f"{message} (driver: {snapshot.driver.state})", "run gpuhealth check"
        )
    if listed > found:
        return DoctorResult(
            "gres", "fail", message, f"run gpuhealth check, or set Gres=gpu:{found}"
        )
    # A site may keep a GPU back, but not all of them.
    return DoctorResult("gres", "warn" if listed else "fail", message, f"set Gres=gpu:{found}")


def agent(config: Config, answers: bool) -> Iterator[DoctorResult]:
    socket = os.path.join(config.paths.state, agent_client.SOCKET)
    if answers:
        yield DoctorResult("agent", "ok", f"it answers on {socket}")
    elif os.path.lexists(AGENT_UNIT) or os.path.lexists(socket):
        message = f"it does not answer on {socket}, so hooks are slower and faults are seen later"
        fix = "run systemctl restart gpuhealth-agent, and read journalctl -t gpuhealth"
        yield DoctorResult("agent", "warn", message, fix)


def boot_order(config: Config) -> Iterator[DoctorResult]:
    """Check that slurmd starts after Fabric Manager, where systemd starts both."""

    def show(unit: str, name: str) -> list[str]:
        argv = [config.paths.systemctl, "show", "--value", f"--property={name}", unit]
        return run(argv, config.limits.file_seconds).stdout.split()

    if not find_program(config.paths.systemctl):
        return
    if show(_FABRIC_MANAGER, "UnitFileState") != ["enabled"]:
        return
    after = show("slurmd.service", "After")  # empty if there is no such unit
    if _FABRIC_MANAGER in after:
        yield DoctorResult("boot-order", "ok", "slurmd starts after Fabric Manager")
    elif after:
        message = "slurmd can start before Fabric Manager, so jobs come before the fabric is up"
        fix = f"run systemctl edit slurmd, and add After={_FABRIC_MANAGER} under [Unit]"
        yield DoctorResult("boot-order", "warn", message, fix)


def named_files(config: Config, snapshot: Snapshot) -> Iterator[DoctorResult]:
    paths = config.paths
    if paths.baseline:
        try:
            baseline_for(snapshot, paths.baseline)
            yield DoctorResult("baseline", "ok", paths.baseline)
        except GpuHealthError as error:
            fix = f"on a good node of this kind, run gpuhealth snapshot > {paths.baseline}"
            yield DoctorResult("baseline", "fail", str(error), fix)
    if paths.signatures:
        try:
            load_signatures(paths.signatures)
            yield DoctorResult("signatures", "ok", paths.signatures)
        except GpuHealthError as error:
            yield DoctorResult(
                "signatures", "fail", str(error), "correct it, or unset paths.signatures"
            )
    for name, script in config.scripts.items():
        if not find_program(script.command[0]):
            message = f"{script.command[0]} is missing, or not executable"
            yield DoctorResult("scripts", "fail", message, f"correct scripts.{name}.command")


def dcgmi(config: Config, snapshot: Snapshot) -> DoctorResult:
    if not any(vendor_of(gpu.vendor).dcgm for gpu in snapshot.gpus):
        return DoctorResult("dcgmi", "ok", "not needed without NVIDIA GPUs")
    if found := find_program(config.paths.dcgmi):
        return DoctorResult("dcgmi", "ok", found)
    message = f"{config.paths.dcgmi} is not found, so no DCGM diagnostic can run"
    return DoctorResult(
        "dcgmi", "warn", message, "install datacenter-gpu-manager, or set paths.dcgmi"
    )


def kernel_log(config: Config) -> DoctorResult:
    path = config.paths.kmsg
    if read_since(path, None, "").readable:
        return DoctorResult("kernel-log", "ok", path)
    fix = "correct paths.kmsg; a container needs the device and CAP_SYSLOG"
    return DoctorResult("kernel-log", "fail", f"{path} cannot be read, so no Xid is seen", fix)


def directories(config: Config, trusted_uids: Collection[int]) -> Iterator[DoctorResult]:
    paths = config.paths
    weakness = find_weakness(paths.state, trusted_uids)
    if weakness:
        yield DoctorResult("state", "fail", f"{weakness.path} {weakness.how}", weakness.command)
    else:
        yield _directory("state", paths.state, config, made_by_us=True)
    if paths.fleet:
        yield _directory("fleet", paths.fleet, config)
    else:
        yield DoctorResult("fleet", "ok", "not in use")


def prolog_time(config: Config, python: str) -> DoctorResult:
    """Time the second of two dry runs: the first reads the whole kernel log, as on a new node."""
    env = {
        FILE_VARIABLE: config.file or os.devnull,
        "SLURMD_NODENAME": config.node,
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_GPUS": "0",
    }
    with tempfile.TemporaryDirectory(prefix="gpuhealth-") as scratch:
        argv = [python, "-I", "-m", "slurm_gpuhealth.hook", "prolog", "--rehearse", scratch]
        for _ in range(2):
            started = time.monotonic()
            outcome = run(argv, config.hook_seconds + 5, env)
            seconds = time.monotonic() - started
            if outcome.status != 0:
                fix = "fix that: until then, jobs start unchecked"
                return DoctorResult("prolog-time", "fail", outcome.error(), fix)
    message = f"{seconds * 1000:.0f} ms"
    if seconds < _SLOW_PROLOG_SECONDS:
        return DoctorResult("prolog-time", "ok", message)
    fix = "run nvidia-persistenced, and keep the venv on a local disk"
    return DoctorResult("prolog-time", "warn", f"{message} at every job start", fix)


def _all_may_read(file: str) -> bool:
    return bool(os.stat(file).st_mode & stat.S_IROTH)


def _agent_answers(config: Config) -> bool:
    connection = agent_client.connect(os.fsencode(config.paths.state))
    if connection is None:
        return False
    try:
        connection.settimeout(_AGENT_SECONDS)
        return bool(connection.recv(1))
    except OSError:
        return False
    finally:
        connection.close()


def _pyslurm_version() -> str:
    import pyslurm

    return str(pyslurm.__version__)


def _directory(key: str, path: str, config: Config, made_by_us: bool = False) -> DoctorResult:
    try:
        problem = child.call(lambda: _unwritable(path, made_by_us), config.limits.file_seconds)
    except (child.ChildError, OSError) as error:
        problem = f"does not answer ({error})", "check its mount"
    if problem:
        return DoctorResult(
            key, "fail", f"{path} {problem[0]}", f"{problem[1]}, or change paths.{key}"
        )
    return DoctorResult(key, "ok", path)


def _unwritable(path: str, made_by_us: bool) -> Optional[tuple[str, str]]:
    while made_by_us and not os.path.lexists(path):
        path = os.path.dirname(path)
    if not os.path.isdir(path):
        return "is not a directory", "make or mount it"
    if not os.access(path, os.W_OK | os.X_OK):
        return "cannot be written", "mount it read-write, without root_squash"
    if shutil.disk_usage(path).free < _LOW_BYTES:
        return f"has less than {_LOW_BYTES >> 20} MB free", "make room"
    return None


def _load(file: Optional[str]) -> tuple[Config, DoctorResult]:
    """Load the config, or the defaults if it is invalid, so that the other checks still run."""
    try:
        config = load_settings(file)
    except GpuHealthError as error:
        fix = "correct it: until then, the hooks use the last good config, or what can be read"
        return load_settings(os.devnull)._replace(file=None), DoctorResult(
            "config", "fail", str(error), fix
        )
    return config, DoctorResult("config", "ok", config.file or "no file; the defaults hold")


def _same_config(checked: Optional[str], of_hooks: set[Optional[str]]) -> Iterator[DoctorResult]:
    ours = checked or DEFAULT_FILE
    for file in sorted(name or DEFAULT_FILE for name in of_hooks):
        if os.path.realpath(file) != os.path.realpath(ours):
            fix = f"run gpuhealth install --config {os.path.abspath(ours)}"
            yield DoctorResult("config", "warn", f"a hook reads {file}, not {ours}", fix)
