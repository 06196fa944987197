"""Slices on a real Slurm, in which each of the two nodes is a block."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.fleet import slices
from slurm_gpuhealth.slurm import reservations
from slurm_gpuhealth.slurm.scontrol import scontrol
from tests.support.cluster import needs_slurm
from tests.support.site import Site
from tests.support.topology import cluster_with_blocks

pytestmark = needs_slurm

USER = "daemon"  # Slurm 25.11 reserves nothing for nobody


@pytest.fixture(scope="module")
def cluster():
    with cluster_with_blocks() as running:
        yield running


@pytest.fixture
def site(cluster, tmp_path):
    running = Site(cluster, tmp_path)
    yield running
    running.close()


@pytest.fixture
def fleet(site, tmp_path):
    """The shared directory, with a fresh report of each node."""
    folder = tmp_path / "fleet"
    for machine in site.machines:
        machine.configure(paths={"fleet": folder})
        machine.hook("periodic", PATH=site.cluster.env["PATH"])
    site.cluster.wait_for(lambda: len(list(folder.glob("n?.json"))) == 2, "the reports")
    site.settle()
    return folder


@pytest.fixture
def config(site, monkeypatch):
    """Return a Context for code that runs in the test's own process."""
    for name, value in site.cluster.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(slices.log, "info", lambda message: None)
    return Config()


def run(site, *arguments, status=0):
    done = site.n1.cli("slice", *arguments)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def create(site, name="train", blocks=1, *more, status=0):
    return run(site, "create", name, "--blocks", blocks, "--user", USER, *more, status=status)


def reserved(site):
    """Each reservation's nodes, as Slurm itself tells them."""
    lines = site.cluster.run("sinfo", "--reservation", "--noheader").splitlines()
    return {line.split()[0]: line.split()[-1] for line in lines if "No reservations" not in line}


def reserve(site, name, nodes, *settings):
    settings = settings or ("StartTime=now",)
    common = (f"ReservationName={name}", f"Nodes={nodes}", "Users=root", "Duration=60")
    site.cluster.run("scontrol", "create", "reservation", *common, *settings)


def occupy(site, *options):
    job = site.cluster.sbatch("sleep 600", "-o/dev/null", "--gres=gpu:4", *options, user=USER)
    site.cluster.wait_for_job(job, "RUNNING")
    return job


def age(folder, *nodes):
    for node in nodes:
        path = folder / f"{node}.json"
        path.write_text(json.dumps({**json.loads(path.read_text()), "time": time.time() - 7200}))


def test_a_slice_outlives_the_controller_and_a_move(site):
    create(site, "train", 1, "--user", "root", "--for", "2d")
    site.admin("State=DRAIN", "Reason=new cable")
    assert site.n1.json("slice", "repair")["slices"][0]["swaps"] == [{"from": "b1", "to": "b2"}]
    site.cluster.stop_controller()
    site.cluster.start_controller()
    (found,) = site.n1.json("slice", "list")["slices"]
    assert (found["name"], found["nodes"], found["users"]) == ("train", ["n2"], [USER, "root"])
    assert found["end_time"] - found["start_time"] == pytest.approx(2 * 86400, abs=60)


def test_without_a_spare_nothing_changes(site):
    create(site)
    reserve(site, "class", "n2")
    site.admin("State=DOWN", "Reason=\x1b[2Jgone")
    said = run(site, "repair")
    assert "no healthy spare for b1" in said and "\x1b" not in said
    assert reserved(site) == {"train": "n1", "class": "n2"}


def test_too_few_blocks_reserve_nothing(site):
    site.admin("State=DRAIN", "Reason=fan")
    assert "1 of 2 healthy and free (1 with a faulty" in create(site, blocks=2, status=2)
    assert reserved(site) == {}
    create(site)
    assert reserved(site) == {"train": "n2"}
    assert "exists already" in create(site, status=2)


def test_idle_blocks_come_first_and_running_jobs_go_on(site):
    job = occupy(site, "--nodelist=n1")
    assert "must end" not in create(site)
    assert reserved(site) == {"train": "n2"}
    assert "Running jobs must end first on b1" in create(site, "more")
    run(site, "delete", "more")

    inside = occupy(site, "--reservation=train")
    site.admin("State=DRAIN", "Reason=fan", name="n2")
    said = run(site, "repair")
    assert "running jobs must end first on b1" in said and "run on b2 stay there" in said
    assert reserved(site) == {"train": "n1"}
    assert {site.cluster.show_job(each)["JobState"] for each in (job, inside)} == {"RUNNING"}
    assert "jobs run or wait in train" in run(site, "delete", "train", status=2)


def test_other_reservations_are_respected(site):
    reserve(site, "later", "n[1-2]", "StartTime=now+7days", "Flags=MAINT")
    reserve(site, "class", "n1", "StartTime=now+7days")
    before = reserved(site)
    for command in ("delete", "repair", "show"):
        assert "not a slice" in run(site, command, "class", status=2)
    assert run(site, "list") == "There are no slices.\n"
    assert "1 reserved" in create(site, blocks=2, status=2)
    assert reserved(site) == before
    create(site, "train", 2, "--for", "1d")
    assert reserved(site)["train"] == "n[1-2]"


def test_silence_keeps_a_block_out_of_a_new_slice_and_moves_no_slice(site, fleet):
    create(site)
    age(fleet, "n1")
    assert "b1 stays, as no fault is known" in run(site, "repair")
    age(fleet, "n2")
    assert "1 reserved" not in create(site, "more", status=2)
    fleet.rename(fleet.with_name("unmounted"))
    assert "No such file or directory" in run(site, "repair")
    assert reserved(site) == {"train": "n1"}


def test_a_dry_run_and_observe_mode_change_nothing(site):
    assert "Would reserve b1" in create(site, "train", 1, "--dry-run")
    assert reserved(site) == {}
    create(site)
    site.admin("State=DRAIN", "Reason=fan")
    site.n1.configure(policy={"mode": "observe"})
    assert "would swap b1 for b2" in run(site, "repair")
    assert reserved(site) == {"train": "n1"}


def test_names_and_users_are_plain_text(site):
    for name in ("a b", "a\nb", "x Flags=OVERLAP", "", "a" * 101):
        assert "cannot name a slice" in create(site, name, status=2)
    for user in ("-root", "root,daemon", ""):
        said = run(site, "create", "train", "--blocks=1", f"--user={user}", status=2)
        assert "is not one user's name" in said
    assert "knows nosuch" in run(site, "create", "train", "--blocks=1", "--user=nosuch", status=2)
    assert reserved(site) == {}


def test_admins_at_once_never_share_a_block(site):
    def ask(name):
        return site.n1.cli("slice", "create", name, "--blocks=1", f"--user={USER}").returncode

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(ask, "abcd")) == [0, 0, 2, 2]
    assert sorted(reserved(site).values()) == ["n1", "n2"]


def beaten_to_it(monkeypatch, step, rival):
    """The rival acts after we have chosen, and before we tell Slurm."""
    real = getattr(reservations, step)

    def late(*arguments):
        monkeypatch.setattr(reservations, step, real)
        rival()
        real(*arguments)

    monkeypatch.setattr(reservations, step, late)


def test_the_loser_of_a_race_takes_the_next_block(site, config, monkeypatch):
    beaten_to_it(monkeypatch, "create", lambda: create(site, "theirs"))
    slices.create_slice(config, slices.survey(config), "ours", 1, [USER])
    assert reserved(site) == {"theirs": "n1", "ours": "n2"}


def test_a_repair_that_loses_its_spare_keeps_its_block(site, config, monkeypatch):
    create(site)
    site.admin("State=DRAIN", "Reason=fan")
    beaten_to_it(monkeypatch, "move", lambda: create(site, "theirs"))
    (repair,) = slices.repair_slices(config, slices.survey(config))
    assert [swap.spare for swap in repair.swaps] == [None]
    assert reserved(site) == {"train": "n1", "theirs": "n2"}


def test_slurm_lets_a_slice_keep_a_node_that_is_down(site, config):
    """As when two blocks have a fault, and there is one spare."""
    create(site)
    site.admin("State=DOWN", "Reason=fan")
    reservations.move(scontrol(config), "train", ["n1", "n2"])
    assert reserved(site) == {"train": "n[1-2]"}
