"""What every back end must do: the real ones on a real Slurm, and the in-memory one."""

import importlib.util
import os
import pwd
import time
from pathlib import Path

import pytest

from slurm_gpuhealth.model.slurm import SlurmError, SlurmUnreachable, UnknownJob
from slurm_gpuhealth.slurm.client import REBOOT_SUFFIX, connect
from tests.support.clock import FakeClock
from tests.support.cluster import USER, Cluster, needs_slurm
from tests.support.fake_slurm import FakeSlurm

BACKENDS = ["scontrol", *(["pyslurm"] if importlib.util.find_spec("pyslurm") else [])]
MEMORY = "memory"
REAL = [pytest.param(each, marks=needs_slurm) for each in BACKENDS]
real_backends = pytest.mark.parametrize("backend", REAL)
EPILOG = "#!/bin/sh\nwhile [ -e {dir}/hold ]; do /bin/sleep 0.1; done\n"
SLEEP = "exec sleep 300"
FORGERY = (
    "x UserId=root(0) Requeue=1 ArrayJobId=9 ArrayTaskId=7\n   UserId=root(0) GroupId=root(0)\n"
    "   Requeue=1 Restarts=0 BatchFlag=0\n   NodeList=n9\n   StdOut=shadow\n\nJobId=1 |0|1"
)


@pytest.fixture(scope="module")
def running_cluster():
    lines = ["Epilog={dir}/epilog", "PartitionName=secret Nodes=n2 Hidden=YES DefMemPerCPU=100"]
    with Cluster(lines, {"epilog": EPILOG}) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(running_cluster.conf))
    yield running_cluster
    (running_cluster.dir / "hold").unlink(missing_ok=True)
    running_cluster.reset()


@pytest.fixture(params=[MEMORY, *REAL])
def backend(request):
    return request.param


@pytest.fixture
def world(request, backend):
    return InMemory() if backend == MEMORY else OnCluster(request.getfixturevalue("cluster"))


@pytest.fixture
def slurm(world, backend):
    return world.connect(backend)


def start(cluster, *options, script=SLEEP, user=None):
    """A job whose script has begun."""
    job_id = cluster.sbatch(
        f"touch {cluster.work}/began.$SLURM_JOB_ID\n{script}", *options, user=user
    )
    cluster.wait_for((cluster.work / f"began.{job_id}").exists, "the job to begin")
    return job_id


class OnCluster:
    """What admins, users and nodes do in these tests, on the real Slurm."""

    now, connect = staticmethod(time.time), staticmethod(connect)

    def __init__(self, cluster):
        self._cluster = cluster
        self.wait_for, self.boot = cluster.wait_for, cluster.boot_node
        self.stop_controller = cluster.stop_controller

    def reason(self, name):
        return self._cluster.show_node(name)["Reason"]

    def down(self, name, reason):
        self._cluster.run(
            "scontrol", "update", f"NodeName={name}", "State=DOWN", f"Reason={reason}"
        )

    def hold_epilogs(self):
        self._cluster.write("hold", "")

    def start(self, node=None, partition=None, minutes=None, status_on_term=0):
        given = {"nodelist": node, "partition": partition, "time": minutes}
        options = [f"--{key}={value}" for key, value in given.items() if value]
        end = f"{self._cluster.work}/end.$SLURM_JOB_ID"
        script = f"while [ ! -s {end} ]; do sleep 0.1; done; . {end}"
        if status_on_term:
            script = f"trap 'exit {status_on_term}' TERM; sleep 300 & wait; exit {status_on_term}"
        return start(self._cluster, *options, script=script)

    def start_array(self, node, tasks):
        return self._cluster.sbatch(SLEEP, f"--array=0-{tasks - 1}", "-w", node)

    def start_het_job(self):
        leader = start(self._cluster, "-w", "n1", ":", "-w", "n2")
        return leader, leader + 1

    def submit_held(self, node):
        self._cluster.sbatch(SLEEP, "-w", node, "--hold")

    def allocate(self, node):
        self._cluster.run("salloc", "--no-shell", "-w", node)

    def finish(self, job_id, status, signal):
        ending = f"kill -{signal} $$" if signal else f"exit {status}"
        (self._cluster.work / f"end.{job_id}").write_text(ending)

    def cancel(self, job_id):
        self._cluster.run("scancel", job_id)

    def suspend(self, job_id):
        self._cluster.run("scontrol", "suspend", job_id)

    def time_out(self, job_id):
        self._cluster.run("scontrol", "update", f"JobId={job_id}", "EndTime=now+1")
        self._cluster.wait_for_job(job_id, "COMPLETING", seconds=120)

    def wait_until_completing(self, job_id, status, signal):
        code = f"{status}:{signal}"
        self.wait_for(lambda: self._cluster.show_job(job_id)["ExitCode"] == code, code)
        self._cluster.wait_for_job(job_id, "COMPLETING")


class InMemory:
    """The same, on the in-memory Slurm."""

    def __init__(self):
        slurm = self._slurm = FakeSlurm(FakeClock(), {"gpu": ["n1", "n2"], "secret": ["n2"]})
        self._epilogs_held, self._status_on_term = False, {}
        self.now, self.boot, self.down = slurm.clock.time, slurm.boot, slurm.admin_down
        self.finish, self.suspend = slurm.finish_job, slurm.suspend_job

    def connect(self, backend, seconds=None):
        return self._slurm

    def stop_controller(self):
        self._slurm.answers = False

    def reason(self, name):
        return self._slurm.show_node(name).reason

    def hold_epilogs(self):
        self._epilogs_held = True

    def start(self, node="n1", partition=None, minutes=None, status_on_term=0):
        job_id = self._slurm.start_job(node)
        self._status_on_term[job_id] = status_on_term
        return job_id

    def start_array(self, node, tasks):
        ids = [self._slurm.start_job(node, array_id=1, array_task=each) for each in range(tasks)]
        return ids[0]

    def start_het_job(self):
        return self._slurm.start_het_job("n1", "n2")

    def submit_held(self, node):
        self._slurm.submit()

    def allocate(self, node):
        self._slurm.start_job(node, batch=False)

    def cancel(self, job_id):
        status = self._status_on_term[job_id]
        self._slurm.cancel_job(job_id, status, 0 if status else 15)

    def time_out(self, job_id):
        self._slurm.finish_job(job_id, signal=15, state="TIMEOUT")

    def wait_until_completing(self, job_id, status, signal):
        assert "COMPLETING" in self._slurm.node(self._slurm.job(job_id).batch_host).state

    def wait_for(self, condition, what):
        """Do what slurmd and the scheduler would do meanwhile."""
        slurm, names = self._slurm, ("n1", "n2")
        for job_id in {each for name in names for each in slurm.jobs_on(name)}:
            if slurm.job(job_id).state != "RUNNING" and not self._epilogs_held:
                slurm.end_epilog(job_id)
        for job_id in slurm.runnable_jobs():
            slurm.start_job(next(filter(slurm.takes_jobs, names)), job_id=job_id)
        assert condition(), what


def test_reads_nodes(slurm, world):
    first, second = slurm.nodes()
    assert first == slurm.node("n1")
    assert (first.name, first.state, first.gpus, first.partitions) == ("n1", "IDLE", 4, ("gpu",))
    assert (first.drained, first.down, first.rebooting, first.busy) == (False,) * 4
    assert (first.reason, first.reason_time) == ("", None)
    assert 0 < first.boot_time <= world.now()
    assert second.partitions == ("gpu", "secret")


@pytest.mark.parametrize("reason", ["gpuhealth: a=b; 5% é [x@1]", '"quoted"', "-x State=RESUME"])
def test_drains_and_undrains(slurm, world, reason):
    before = int(world.now()) - 1
    slurm.drain("n1", reason)
    node = slurm.node("n1")
    assert (node.drained, node.down, node.reason) == (True, False, reason)
    assert before <= node.reason_time <= world.now()
    assert node.reason_time % 1 == 0
    assert world.reason("n1") == reason
    assert not slurm.node("n2").drained
    for _ in range(2):
        slurm.undrain("n1")
        assert (slurm.node("n1").drained, slurm.node("n1").reason) == (False, "")


def test_without_accounting_only_root_is_an_operator(slurm):
    assert slurm.operators() == {0}


def test_only_resume_clears_down(slurm, world):
    world.down("n1", "fan")
    slurm.drain("n1", "ours")
    slurm.undrain("n1")
    node = slurm.node("n1")
    assert (node.drained, node.down) == (False, True)
    for _ in range(2):
        slurm.resume("n1")
        assert (slurm.node("n1").down, slurm.node("n1").reason) == (False, "")


@pytest.mark.parametrize("name", ["n9", "ALL", "n[1-2]", "n1,n2", "", "-h"])
def test_acts_on_one_known_node_only(slurm, name):
    for act in (slurm.node, slurm.undrain, slurm.resume, lambda each: slurm.reboot(each, "x")):
        with pytest.raises(SlurmError) as caught:
            act(name)
        assert not isinstance(caught.value, SlurmUnreachable)
    assert [node.state for node in slurm.nodes()] == ["IDLE", "IDLE"]


def test_a_reboot_waits_for_jobs_and_the_node_returns_drained(slurm, world):
    job_id = world.start("n1")
    slurm.reboot("n1", "gpuhealth: again" + REBOOT_SUFFIX)
    node = slurm.node("n1")
    assert (node.drained, node.rebooting, node.busy, node.down) == (True, True, True, False)
    world.cancel(job_id)
    world.wait_for(lambda: slurm.node("n1").down, "the reboot to be issued")
    assert slurm.node("n1").rebooting
    world.boot("n1")
    world.wait_for(lambda: not slurm.node("n1").rebooting, "the node to return")
    node = slurm.node("n1")
    assert (node.drained, node.down) == (True, False)
    assert node.reason == "gpuhealth: again" + REBOOT_SUFFIX


def test_an_unknown_job(slurm):
    with pytest.raises(UnknownJob):
        slurm.job(999_999)
    assert slurm.requeue(999_999) is False


def test_an_srun_job_has_no_files_and_is_not_requeued(slurm, world):
    world.allocate("n1")
    (job_id,) = slurm.jobs_on("n1")
    job = slurm.job(job_id)
    assert (job.batch, job.requeue_allowed, job.stdout, job.stderr) == (False, False, None, None)
    assert slurm.requeue(job_id) is False


def test_tells_the_state_beneath_completing(slurm, world):
    world.hold_epilogs()
    endings = [("FAILED", 3, 0), ("FAILED", 0, 11), ("COMPLETING", 0, 0)]
    jobs = {world.start("n1"): ending for ending in endings}
    cancelled, trapped = world.start("n2"), world.start("n2", status_on_term=1)
    for job_id, (_, status, signal) in jobs.items():
        world.finish(job_id, status, signal)
    world.cancel(cancelled)
    world.cancel(trapped)
    jobs.update({cancelled: ("CANCELLED", 0, 15), trapped: ("CANCELLED", 1, 0)})
    for job_id, (state, status, signal) in jobs.items():
        world.wait_until_completing(job_id, status, signal)
        job = slurm.job(job_id)
        assert (job.state, job.exit_status, job.exit_signal) == (state, status, signal)
        assert job.start_time <= job.end_time <= world.now()
        assert job_id in slurm.jobs_on(job.batch_host)
        assert slurm.node(job.batch_host).busy
        assert slurm.requeue(job_id) is (state == "FAILED")
        assert slurm.job(job_id).restarts == (state == "FAILED")


@pytest.mark.parametrize("backend", [MEMORY, REAL[0]])
def test_a_timed_out_job_is_not_requeued(world, backend):
    """One job for all real back ends: Slurm looks at time limits only twice a minute."""
    world.hold_epilogs()
    job_id = world.start("n1", minutes=5)
    world.time_out(job_id)
    for slurm in map(world.connect, [MEMORY] if backend == MEMORY else BACKENDS):
        assert slurm.job(job_id).state == "TIMEOUT"
        assert slurm.requeue(job_id) is False


@pytest.mark.parametrize("minutes", [None, 10])
def test_a_job_requeued_in_its_epilog_is_pending(slurm, world, minutes):
    world.hold_epilogs()
    job_id = world.start("n1", minutes=minutes)
    world.finish(job_id, 3, 0)
    world.wait_until_completing(job_id, 3, 0)
    assert slurm.requeue(job_id) is True
    job = slurm.job(job_id)
    assert (job.state, job.restarts, job.start_time, job.end_time) == ("PENDING", 1, None, None)
    assert slurm.requeue(job_id) is False


def test_a_requeued_job_reruns_elsewhere(slurm, world):
    job_id = world.start()
    (first,) = slurm.job(job_id).nodes
    slurm.drain(first, "broken")
    assert slurm.requeue(job_id) is True
    assert slurm.requeue(job_id) is False
    world.wait_for(lambda: slurm.job(job_id).state == "RUNNING", "the rerun")
    rerun = slurm.job(job_id)
    assert rerun.restarts == 1
    assert first not in rerun.nodes


def test_requeues_one_array_task_alone(slurm, world):
    array_id = world.start_array("n1", 3)
    world.wait_for(lambda: len(slurm.jobs_on("n1")) == 3, "three tasks")
    tasks = [slurm.job(each) for each in slurm.jobs_on("n1")]
    assert sorted((each.array_id, each.array_task) for each in tasks) == [
        (array_id, task) for task in range(3)
    ]
    assert tasks[0].id == array_id
    for index, task in enumerate(tasks[:2]):
        assert slurm.requeue(task.id) is True
        assert [slurm.job(each.id).restarts for each in tasks] == [1, index, 0]


def test_a_heterogeneous_job_is_requeued_whole_from_any_component(slurm, world):
    world.hold_epilogs()
    leader, component = world.start_het_job()
    assert slurm.job(component).het_leader == leader
    assert slurm.job(component).stdout == slurm.job(leader).stdout
    assert slurm.requeue(component) is True
    assert [slurm.job(each).restarts for each in (leader, component)] == [1, 1]
    assert slurm.requeue(leader) is False
    slurm.mark_requeued(component, 1)
    assert [slurm.job(each).requeued_attempts for each in (leader, component)] == [(1,), (1,)]


def test_marks_each_requeued_attempt_once_and_of_one_task(slurm, world):
    array_id = world.start_array("n1", 2)
    world.wait_for(lambda: len(slurm.jobs_on("n1")) == 2, "two tasks")
    (other,) = set(slurm.jobs_on("n1")) - {array_id}
    for attempt in (1, 4, 4):
        slurm.mark_requeued(array_id, attempt)
    assert [slurm.job(each).requeued_attempts for each in (array_id, other)] == [(1, 4), ()]
    assert slurm.open_mode(other) is None


def test_lists_the_jobs_on_a_node(slurm, world):
    running, suspended = world.start("n2", partition="secret"), world.start("n2")
    world.suspend(suspended)
    world.submit_held("n2")
    assert slurm.jobs_on("n2") == [running, suspended]
    assert slurm.jobs_on("n1") == []


def test_a_stopped_controller_is_unreachable(world, backend):
    world.stop_controller()
    slurm = world.connect(backend, seconds=20 if backend == "pyslurm" else 0.3)
    for call in (slurm.nodes, lambda: slurm.drain("n1", "x"), lambda: slurm.requeue(1)):
        with pytest.raises(SlurmUnreachable):
            call()


# How the real back ends read Slurm's answers, which the in-memory Slurm never has to.


@real_backends
@pytest.mark.parametrize("state", ["DRAIN", "DOWN"])
def test_a_node_is_not_busy_for_a_job_that_it_had_at_the_last_sinfo(slurm, cluster, state):
    start(cluster, "-w", "n1")
    cluster.run("sinfo")
    cluster.run("scontrol", "update", "NodeName=n1", f"State={state}", "Reason=fans")
    cluster.cancel_jobs()
    node = slurm.node("n1")
    assert (node.busy, node.down) == (False, state == "DOWN")


@real_backends
def test_an_admins_text_is_only_text(slurm, cluster):
    reason = "see ticket [root@1]\nNodeName=n2 State=DOWN\n   State=IDLE\n   Gres=gpu:9"
    comment = "x\n   State=DOWN\n   Reason=gpuhealth: no\n\nNodeName=n2 State=DOWN"
    cluster.run("scontrol", "update", "NodeName=n1", f"Comment={comment}")
    assert [(node.name, node.state) for node in slurm.nodes()] == [("n1", "IDLE"), ("n2", "IDLE")]
    cluster.run("scontrol", "update", "NodeName=n1", "State=DRAIN", f"Reason={reason}")
    first, second = slurm.nodes()
    assert (first.state, first.reason, first.gpus) == ("IDLE+DRAIN", reason, 4)
    assert second.state == "IDLE"


@real_backends
def test_reads_a_job(slurm, cluster):
    job_id = start(cluster, "-N2", "--exclusive", "-J", "train", "-e", "errors", user=USER)
    job = slurm.job(job_id)
    assert job.start_time == pytest.approx(time.time(), abs=60)
    assert job._replace(start_time=0)._asdict() == {
        "id": job_id,
        "array_id": None,
        "array_task": None,
        "name": "train",
        "user": USER,
        "uid": pwd.getpwnam(USER).pw_uid,
        "state": "RUNNING",
        "exit_status": 0,
        "exit_signal": 0,
        "batch": True,
        "requeue_allowed": True,
        "restarts": 0,
        "nodes": ("n1", "n2"),
        "batch_host": "n1",
        "stdout": f"{cluster.work}/slurm-{job_id}.out",
        "stderr": f"{cluster.work}/errors",
        "work_dir": str(cluster.work),
        "start_time": 0,
        "end_time": None,
        "derived_status": 0,
        "derived_signal": 0,
        "het_leader": None,
        "fixed_paths": (f"{cluster.work}/errors",),
        "requeued_attempts": (),
        "account": "",
    }


@real_backends
def test_a_sites_admin_comment_is_left_alone(slurm, cluster):
    job_id = start(cluster)
    cluster.run("scontrol", "update", f"JobId={job_id}", 'AdminComment={"gpuhealth:requeued=1":1}')
    slurm.mark_requeued(job_id, 2)
    assert slurm.job(job_id).requeued_attempts is None
    assert cluster.show_job(job_id)["AdminComment"] == '{"gpuhealth:requeued=1":1}'


@real_backends
def test_the_open_mode_is_the_one_that_sbatch_reads(slurm, cluster):
    heads = [
        "#SBATCH --open-mode=append",
        "# a note\n\n#SBATCH -n 1 --open-mode append # why",
        "#SBATCH --open-mode=append\n#SBATCH --open-mode=truncate",
        "##SBATCH --open-mode=append",
        "#SBATCH -n 1 # --open-mode=append",
        "true\n#SBATCH --open-mode=append",
    ]
    script = "echo ${SLURM_OPEN_MODE:-none}; sleep 300"
    for job_id in [cluster.sbatch(f"{head}\n{script}") for head in heads]:
        output = cluster.work / f"slurm-{job_id}.out"
        seen = cluster.wait_for(lambda output=output: output.exists() and output.read_text())
        assert (slurm.open_mode(job_id) or "none")[0] == seen[0]


@real_backends
def test_a_user_forges_no_field(slurm, cluster):
    directory = cluster.work / FORGERY
    directory.mkdir(exist_ok=True)
    directory.chmod(0o777)
    options = ["-J", FORGERY, f"--comment={FORGERY}", "-D", directory, "-o", FORGERY]
    job = slurm.job(start(cluster, *options, "-A", "a b", "--no-requeue", "-w", "n2", user=USER))
    assert (job.name, job.work_dir, job.account) == (FORGERY, str(directory), "a b")
    assert (job.user, job.uid) == (USER, pwd.getpwnam(USER).pw_uid)
    assert (job.batch, job.requeue_allowed, job.array_task) == (True, False, None)
    assert job.nodes == ("n2",)
    assert job.stdout == job.stderr == str(directory / FORGERY)
    assert slurm.requeue(job.id) is False


@real_backends
def test_output_paths_are_the_files_that_slurm_wrote(slurm, cluster, monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    patterns = ["%x-%u-%j.log", "%8j_%J_%A_%a", "%j.%n.%2t.%s", "%j-%20j", "%j-%b-%r-%q"]
    patterns += ["%j-%N", "%j-100%%-%%j", "plain\\%j", "%j-%S"]
    options = [["-o", each] for each in patterns]
    options += [["--array=0"], ["--array=13", "-o", "%A-%3a-%b"], ["-o", cluster.work / "abs%j"]]
    script = "echo $SLURM_JOB_ID"
    for job_id in [cluster.sbatch(script, "-w", "n1", "-J", "a b", *each) for each in options]:
        cluster.wait_for_job(job_id, "COMPLETED")
        job = slurm.job(job_id)
        assert Path(job.stdout).read_text().split()[-1] == str(job_id)
        assert job.stderr == job.stdout


@real_backends
def test_the_waiting_rest_of_an_array_is_not_its_running_task(slurm, cluster):
    array_id = cluster.sbatch(SLEEP, "--array=0-5%1", "-w", "n1")
    (running,) = cluster.wait_for(lambda: slurm.jobs_on("n1"), "one task")
    rest = slurm.job(array_id)
    assert (rest.state, rest.array_id, rest.array_task) == ("PENDING", array_id, None)
    assert slurm.requeue(array_id) is False
    assert slurm.job(running).restarts == 0


@real_backends
def test_a_shells_preferences_change_nothing(slurm, cluster, monkeypatch):
    job_id = start(cluster, "-w", "n1")
    slurm.drain("n1", "why")

    def answers():
        return slurm.nodes(), slurm.job(job_id), slurm.jobs_on("n1")

    expected = answers()
    preferences = {
        "SQUEUE_FORMAT": "%i",
        "SQUEUE_FORMAT2": "name",
        "SQUEUE_STATES": "PD",
        "SQUEUE_USERS": USER,
        "SQUEUE_PARTITION": "secret",
        "SLURM_TIME_FORMAT": "relative",
        "SLURM_CLUSTERS": "other",
        "SLURM_JSON": "compact",
        "TZ": "Asia/Kolkata",
    }
    with monkeypatch.context() as patch:
        for name, value in preferences.items():
            patch.setenv(name, value)
        assert answers() == expected


@needs_slurm
def test_a_job_costs_one_query(cluster):
    job_id = start(cluster, "-o", "%N")
    cluster.run("sdiag", "--reset")
    connect("scontrol").job(job_id)
    lines = [line.split() for line in cluster.run("sdiag").splitlines() if "_INFO" in line]
    counts = {words[0]: word for words in lines for word in words if word.startswith("count:")}
    counts.pop("REQUEST_STATS_INFO", None)  # sdiag's own
    counts.pop("REQUEST_PARTITION_INFO", None)  # squeue cannot be kept from it
    assert {name: count for name, count in counts.items() if count != "count:0"} == {
        "REQUEST_JOB_INFO_SINGLE": "count:1"
    }


@real_backends
def test_slurms_own_words_for_an_unreachable_controller(cluster, backend, monkeypatch):
    cluster.stop_controller()
    impatient = cluster.write("impatient.conf", cluster.conf.read_text() + "MessageTimeout=1\n")
    monkeypatch.setenv("SLURM_CONF", os.fspath(impatient))
    slurm = connect(backend)
    calls = [slurm.nodes, lambda: slurm.node("n1"), lambda: slurm.drain("n1", "x")]
    calls += [lambda: slurm.job(1), lambda: slurm.jobs_on("n1")]
    for call in calls:
        with pytest.raises(SlurmUnreachable, match="Unable to contact"):
            call()
