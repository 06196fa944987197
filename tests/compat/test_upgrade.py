"""A site that runs release 53bf90b replaces the package, and touches nothing else."""

import json
import re
import shlex
import signal
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from slurm_gpuhealth import __version__
from tests.compat.installation import CHECKOUT, needs_history
from tests.support.cluster import Cluster, needs_slurm
from tests.support.dcgmi import FakeDcgmi
from tests.support.guarded import CPU_KHZ, QUICK, Guarded, is_paused, is_running
from tests.support.machine import wait_for
from tests.support.site import HOOK_FILES, HOOK_LINES, Site

pytestmark = needs_history

# Run by the release, as it has options that --help does not show.
LIST_OPTIONS = """
import click, json
from slurm_gpuhealth.cli.main import gpuhealth

def show(command, words):
    options = [each for each in command.params if isinstance(each, click.Option)]
    flags = [name + "=x" * (not each.is_flag) for each in options for name in each.opts]
    print(json.dumps([words, flags]))
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        show(command.get_command(None, name), [*words, name])

show(gpuhealth, [])
"""

# Every command that has --json, in an order that leaves the site as it was.
COMMANDS = """
check; snapshot; checks; config; doctor; demo; demo --fleet; install --prefix {dir}/opt
history; timeline; history --job {job}; job {job}; recover; silence; blackbox; thermal
blackbox --last-boot; clock-cap --verify; classify --exit-code 1; stress --from {stress}
bundle -o {dir}/bundle.tar.gz --no-bug-report; report -o {dir}/report.html
status; inventory; inventory --list; compare n1 n2; lemons; blocks
slice create s --blocks 1 --user nobody; slice list; slice show s; slice repair s; slice delete s
drain n2 -r work; resume n2 --force; diag --level 1
"""


def options_of(release):
    return [json.loads(line) for line in release.evaluate(LIST_OPTIONS).splitlines()]


def unit_command(prefix, unit, key="ExecStart"):
    text = (prefix / f"etc/systemd/gpuhealth-{unit}.service").read_text()
    return shlex.split(re.search(rf"^{key}=-?(.*)", text, re.M)[1])


def run(machine, *argv, **env):
    done = subprocess.run(argv, env={**machine.env, **env}, capture_output=True, text=True)
    assert done.returncode == 0, done
    return done.stdout


def keys_of(value, path=""):
    if isinstance(value, list):
        return {key for each in value for key in keys_of(each, f"{path}[]")}
    items = value.items() if isinstance(value, dict) else ()
    return {path}.union(*(keys_of(each, f"{path}.{key}") for key, each in items))


def names_in_use(installation, site, job):
    """Return each command's exit status and JSON keys, and each metric's type and labels."""
    names = set()
    values = {"dir": site.n2.root, "job": job, "stress": CHECKOUT / "tests/formats/v1/stress.json"}
    for command in re.split("; |\n", COMMANDS.strip()):
        # n2 runs what would add to n1's history.
        node = site.n2 if command.startswith(("drain", "resume", "diag")) else site.n1
        done = installation.cli(node, *command.format(**values).split(), "--json")
        assert done.stdout, done
        names |= keys_of(json.loads(done.stdout), f"{command}: ")
        names.add(f"{command}: exit {done.returncode}")
    # A resumed node counts as not responding until Slurm has reached it again.
    site.cluster.wait_for(lambda: site.cluster.show_node("n2")["State"] == "IDLE", "n2")
    for family in text_string_to_metric_families(installation.cli(site.n1, "metrics").stdout):
        for sample in family.samples:
            names.add(f"{sample.name}: {family.type}")
            for label, value in sample.labels.items():
                fixed = label in ("status", "state", "reason", "kind", "audience", "severity")
                names.add(f"{sample.name}: {label}={value if fixed else ''}")
    return names


def stored(installation, site):
    def ask(*words):
        return installation.json(site.n1, *words)

    return {
        "history": ask("history")["events"],
        "silences": ask("silence")["silences"],
        "samples": ask("blackbox")["samples"],
        "plan": [step["step"] for step in ask("recover")["plan"]],
        "nodes": [
            (each["name"], each["status"], each["reason"]) for each in ask("status")["nodes"]
        ],
    }


def as_in(old, new):
    """Return `new` without the keys that it adds to `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_in(old[key], new[key]) for key in new if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_in, old, new))
    return new


@pytest.fixture
def old_site(release, tmp_path):
    with Cluster(HOOK_LINES, HOOK_FILES) as cluster:
        main = "from slurm_gpuhealth.cli.main import main; main()"
        cluster.run(release.python, "-I", "-c", main, "install", "--prefix", cluster.dir / "opt")
        site = Site(cluster, tmp_path)
        for machine in site.machines:
            FakeDcgmi(machine.root, gpus=4)
            machine.rdma_port("mlx5_0")
            machine.configure(
                paths={"fleet": cluster.dir / "fleet"},
                fleet={"blocks": {"b1": "n1", "b2": "n2"}},
                notify={"command": ["/bin/true"]},
            )
        yield site
        site.close()


@needs_slurm
def test_state_hooks_and_names_outlive_an_upgrade(release, old_site):
    site, cluster = old_site, old_site.cluster

    def periodic():
        for machine in site.machines:
            run(machine, *unit_command(cluster.dir / "opt", "periodic"))
        site.settle()

    def submit(node, script="true"):
        return cluster.sbatch(f"touch ran.$SLURM_JOB_ID; {script}", "--gres=gpu:4", "-w", node)

    periodic()
    job = submit("n1", "echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1")
    cluster.wait_for_job(job, "FAILED")
    site.settle()
    release.json(site.n1, "silence", "pcie-width", "--gpu=1", "--for=7d", "--why=riser on order")
    site.n1.nvml("2.remap_pending=1", "1.width=8")
    periodic()
    periodic()
    reason = site.wait_for_reason("gpuhealth: remap-pending GPU2")
    with_json = {" ".join(words) for words, flags in options_of(release) if "--json" in flags}
    assert [each for each in with_json if not re.search(rf"(; |\n){each}\b", COMMANDS)] == []
    old_names = names_in_use(release, site, job)
    site.settle()
    # Slurm counts a resumed node as silent until its next ping.
    cluster.wait_for(lambda: "NOT_RESPONDING" not in cluster.show_node("n2")["State"], "a ping")
    old = stored(release, site)
    assert all(old.values()), old
    assert {"drain", "out_of_memory"} <= {event["name"] for event in old["history"]}
    assert [node[:2] for node in old["nodes"]] == [("n1", "fail"), ("n2", "ok")]

    release.upgrade()
    assert as_in(old, stored(release, site)) == old
    assert sorted(old_names - names_in_use(release, site, job)) == []

    periodic()  # the fault is still there
    assert site.reason().split()[:3] == reason.split()[:3]
    site.n1.nvml("2.remap_pending=0")  # GPU1's narrow link stays, under the old silence
    periodic()
    site.wait_until_in_service()
    history = release.json(site.n1, "history")["events"]
    assert as_in(old["history"], history[: len(old["history"])]) == old["history"]
    actions = [event["name"] for event in history if event["kind"] == "action"]
    assert (actions.count("drain"), actions[-1]) == (1, "resume")

    site.n2.nvml("3.remap_failed=1")
    stopped, healthy = submit("n2"), submit("n1", "echo 'CUDA out of memory.'; exit 1")
    site.wait_for_reason("gpuhealth: remap-failed GPU3", "n2")
    cluster.wait_for_job(healthy, "FAILED")
    cluster.wait_for_job(stopped, "PENDING")
    site.settle()
    assert [(cluster.work / f"ran.{each}").exists() for each in (stopped, healthy)] == [False, True]
    verdicts = release.json(site.n1, "history", "--job", healthy)["events"]
    assert "out_of_memory" in [event["name"] for event in verdicts]  # from the old epilog
    assert not site.reason()


@needs_slurm
def test_both_releases_share_a_fleet_directory(release, checkout, old_site):
    site, cluster = old_site, old_site.cluster

    def periodic(installation, machine):
        assert installation.cli(machine, "periodic", program="gpuhealth-hook").returncode == 0
        site.settle()

    def ask(installation, *words):
        answer = installation.json(site.n2, *words)
        assert answer.get("skipped", []) == [], answer
        return answer

    def status(installation):
        return [(n["name"], n["status"], n["reason"]) for n in ask(installation, "status")["nodes"]]

    job = cluster.sbatch("echo 'CUDA out of memory.'; exit 1", "--gres=gpu:4", "-w", "n1")
    cluster.wait_for_job(job, "FAILED")
    site.settle()
    site.n1.nvml("3.remap_failed=1")
    periodic(release, site.n1)
    site.n2.configure(policy={"mode": "observe"})
    site.n2.nvml("2.remap_pending=1")
    periodic(release, site.n2)

    def read_with_this_release(n2_release):
        nodes = status(checkout)
        assert nodes == status(release)
        assert [(name, reason.split()[1]) for name, _, reason in nodes] == [
            ("n1", "remap-failed"),
            ("n2", "remap-pending"),
        ]
        views = [ask(checkout, "node", name) for name in ("n1", "n2")]
        assert [(view["release"], view["out"], len(view["gpus"])) for view in views] == [
            ("0.1.0", True, 4),
            (n2_release, False, 4),
        ]
        assert ask(checkout, "job", job)["category"] == "out_of_memory"
        assert ask(checkout, "stats")["faults"] == 2
        (check,) = ask(checkout, "observed")["checks"]
        assert (check["check"], check["now"], check["drains"]) == ("remap-pending", ["n2"], 1)
        (rma,) = ask(checkout, "rma")["rmas"]
        assert (rma["node"], rma["gpu"], rma["serial"]) == ("n1", 3, "16500n13")

    read_with_this_release("0.1.0")

    periodic(checkout, site.n2)  # n2 alone is upgraded
    ask(checkout, "note", "-w", "n1", "RMA 48211")
    ask(checkout, "silence", "acs", "-w", "n2", "--for=1h", "--why=new BIOS")
    periodic(checkout, site.n2)
    names = {path.name for path in (cluster.dir / "fleet").iterdir()}
    assert names == {"n1.json", "n2.json", ".history", ".state", ".notes", ".requests"}
    read_with_this_release(__version__)
    gpus = ask(release, "inventory", "--list")
    assert "16500n23" in str(gpus) and as_in(gpus, ask(checkout, "inventory", "--list")) == gpus


def test_no_command_or_flag_is_gone(release, machine):
    commands = options_of(release)
    programs = (release.source / "pyproject.toml").read_text()
    release.upgrade()
    assert len(commands) > 30
    for words, flags in commands:
        # click refuses an unknown option before it prints the help, and converts no value.
        for help_flag in ("-h", "--help")[bool(words) :]:
            done = release.cli(machine, *words, help_flag, *flags)
            assert done.returncode == 0 and done.stdout.startswith("Usage: "), done
    # pip writes these into the two programs, and an editable install does not write them again.
    for entry in re.findall(r'^gpuhealth\S* = "(\S+):main"', programs, re.M):
        release.evaluate(f"from {entry} import main")
    machine.nvml("2.width=8")
    options = ("--config", machine.config_file, "--stop-status", 75)
    assert machine.hook("prolog", *options, job=7, GPUHEALTH_CONFIG="/absent").returncode == 75


@needs_slurm
def test_the_old_spank_script_still_answers_the_old_plugin(release, machine):
    prefix = machine.root / "opt"
    done = release.cli(machine, "install", "--spank", "--prefix", prefix)
    if done.returncode and "spank.h" in done.stderr:
        pytest.skip("Slurm's headers are not installed")
    assert done.returncode == 0, done

    def call(task, wishes, job=None):
        env = {"SLURM_JOB_ID": job, "SLURM_JOB_UID": "0", "SLURM_JOB_GPUS": "2"} if job else {}
        return run(machine, prefix / "lib/gpuhealth-spank", task, "--spank", wishes, **env)

    call("prolog", "report", "7")
    release.upgrade()
    assert call("submit", "deep").split() == ["stop", "done"]
    assert call("submit", "quick").split() == ["done"]
    assert "\nsay n1 GPU2: ok" in call("step-end", "report", "7")
    assert re.fullmatch(r"wait \d+\ndone\n", call("epilog", "quick", "7"))
    assert re.fullmatch(r"wait \d+\ndone\n", call("prolog", "quick", "8"))
    machine.nvml("2.remap_pending=1")
    assert re.fullmatch(r"wait \d+\n(stop\n)+done\n", call("prolog", "quick", "9"))


@pytest.fixture
def node(release, tmp_path):
    guarded = Guarded(tmp_path / "n1", **QUICK)
    release.json(guarded, "install", "--prefix", guarded.root / "opt")
    yield guarded
    guarded.close()


def start_guard_and_overheat(node):
    work = node.gpu_work(100)
    argv = unit_command(node.root / "opt", "guard")
    node.guard = subprocess.Popen(argv, env=node.env, start_new_session=True)
    node.zone(96)
    wait_for(lambda: is_paused(*work) and node.locked_mhz and 0 < node.cpu_khz < CPU_KHZ)
    return lambda: is_running(*work) and not node.locked_mhz and node.cpu_khz == CPU_KHZ


@pytest.mark.parametrize("disk", ["writable", "full"])
def test_an_old_guard_that_dies_after_the_upgrade_is_still_undone(release, node, disk):
    """Its shell starts `python -m slurm_gpuhealth.workflows.guard.watchdog`, with the new code."""
    if disk == "full":  # so that the record is handed over in memory
        (node.state / "guard-undo.json/in-the-way").mkdir(parents=True)
    is_undone = start_guard_and_overheat(node)
    release.upgrade()
    node.stop_guard(signal.SIGKILL)
    wait_for(is_undone, 20, "the watchdog to undo the guard's work")


def test_the_old_units_run_the_new_guard_and_clock_cap(release, node):
    release.upgrade()
    is_undone = start_guard_and_overheat(node)
    assert node.stop_guard() == 0
    wait_for(is_undone)
    run(node, *unit_command(node.root / "opt", "guard", "ExecStopPost"))
    node.configure(guard={"clock_cap_mhz": 2100})
    run(node, *unit_command(node.root / "opt", "clock-cap"))
    assert node.locked_mhz == 2100
