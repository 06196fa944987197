"""Slurm through its own commands, scontrol and squeue."""

import os
import re
import time
from typing import Optional

from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.slurm import Job, NodeState, SlurmError, UnknownJob
from slurm_gpuhealth.slurm import answers, hostlist
from slurm_gpuhealth.slurm.env import exit_of, number
from slurm_gpuhealth.slurm.gres import count_gpus
from slurm_gpuhealth.slurm.output_paths import with_paths
from slurm_gpuhealth.slurm.programs import find_slurm_program
from slurm_gpuhealth.util import command

# Variables with which a shell changes what the commands select or how they print it.
_PREFERENCES = ("SQUEUE_", "SCONTROL_", "SLURM_CLUSTERS", "SLURM_BITSTR_LEN", "SLURM_DEBUG")
_JOB_FIELDS = (
    "JobID ArrayJobID ArrayTaskID Name UserName UserID State Reason exit_code BatchFlag Requeue "
    "RestartCnt NodeList BatchHost StdOut StdErr WorkDir StartTime EndTime "
    "TimeUsed PreemptTime DerivedEC HetJobID admin_comment Account"
)
_LEADERS_FIELDS = ("stdout", "stderr", "fixed_paths", "requeue_allowed", "requeued_attempts")
_PROLOG_HOLDS = ("launch failed requeued held", "job requeued in held state")
# The job's own record is the one place that all of its nodes, now and later, can read.
_REQUEUED_PREFIX = "gpuhealth:requeued="
OUR_COMMENT = re.compile(  # that mark, a verdict, both or nothing
    rf"(?P<mark>{_REQUEUED_PREFIX}(?P<attempts>\d{{1,9}}(?:,\d{{1,9}})*))?"
    r"(?:(?(mark); )gpuhealth: .*; see gpuhealth job [\d_]+)?",
    re.ASCII,
)
_OPEN_MODE = re.compile(r"\s--open-mode[=\s]+[\"']?(\w)")
_OPERATOR = re.compile(r"^UserName=\S*\((\d+)\) .* AdminLevel=(?:Operator|Administrator)$", re.M)
_SLURM_USER = re.compile(r"^SlurmUser += \S*\((\d+)\)$", re.M)
_ABSENT = ("", "(null)", "n/a", "N/A")
_NODE_FIELD = re.compile(r"\n   (Gres|State|Partitions|BootTime)=(\S*)")
_FIELD = re.compile(r"(?<!\S)(\w+)=(\S*)")
_FREE_TEXT = re.compile(r"\n   (Reason|Comment|Extra)=")
_REASON_INDENT = " " * 10
_STAMP = re.compile(r" \[[^\s\[\]]*@(\d+)\]$")


class Scontrol:
    """Good for one request: all that it runs shares one deadline."""

    def __init__(self, deadline: float, bin_dir: Optional[str]) -> None:
        self._deadline = deadline
        self._bin_dir = bin_dir

    def node(self, name: str) -> NodeState:
        for node in parse_nodes(self.run("scontrol", "--all", "show", "node", name)):
            if node.name == name:
                return node
        raise SlurmError(f"Slurm: Node {name} not found")

    def nodes(self) -> list[NodeState]:
        return parse_nodes(self.run("scontrol", "--all", "show", "nodes"))

    def set_state(self, name: str, state: str, reason: Optional[str] = None) -> None:
        # scontrol takes one quote off each end: these, and not the reason's own.
        why = [] if reason is None else [f'Reason="{reason}"']
        self.run("scontrol", "update", f"NodeName={name}", f"State={state}", *why)

    def reboot(self, name: str) -> None:
        self.run("scontrol", "reboot", name)

    def job(self, job_id: int) -> Job:
        # The id of an array or a heterogeneous job brings all of its parts.
        for fields in self.squeue(_JOB_FIELDS.split(), f"--jobs={job_id}", "--states=all"):
            if fields["JobID"] == str(job_id):
                return self._with_paths(_job(fields))
        raise UnknownJob("Slurm: Invalid job id specified")

    def requeue(self, job: Job) -> None:
        self.run("scontrol", "requeue", _job_or_task(job))

    def mark_requeued(self, job_id: int, attempt: int) -> None:
        job = self.job(job_id)
        if job.requeued_attempts is not None and attempt not in job.requeued_attempts:
            mark = _REQUEUED_PREFIX + ",".join(map(str, (*job.requeued_attempts, attempt)))
            # A leader's bare id would also replace a site's comment on the other components.
            name = _job_or_task(job) + ("+0" if job.het_leader else "")
            self.run("scontrol", "update", f"JobId={name}", f"AdminComment={mark}")

    def batch_script(self, job_id: int) -> str:
        return self.run("scontrol", "write", "batch_script", str(job_id), "-")

    def asks_for_gpus(self, job_id: int) -> bool:
        requests = [f"tres-per-{unit}" for unit in ("job", "node", "socket", "task")]
        jobs = self.squeue(["JobID", *requests], f"--jobs={job_id}")
        own = (job for job in jobs if job["JobID"] == str(job_id))
        return any(re.search(r"\bgpu\b", job[name]) for job in own for name in requests)

    def release_after_prolog(self, job_id: int) -> bool:
        jobs = self.squeue(["JobID", "Reason"], f"--jobs={job_id}")
        reasons = [job["Reason"].replace("_", " ") for job in jobs if job["JobID"] == str(job_id)]
        held = any(reason in _PROLOG_HOLDS for reason in reasons)
        if held:
            self.run("scontrol", "release", _job_or_task(self.job(job_id)))
        return held

    def jobs_on(self, name: str) -> list[int]:
        jobs = self.squeue(["JobID", "State"], f"--nodelist={name}")
        return [int(job["JobID"]) for job in jobs if answers.holds_nodes(job["State"])]

    def operators(self) -> set[int]:
        users = self.run("scontrol", "--oneliner", "show", "assoc_mgr", "flags=users")
        config = self.run("scontrol", "show", "config")
        return set(map(int, (*_OPERATOR.findall(users), *_SLURM_USER.findall(config))))

    def release(self) -> tuple[int, int]:
        """Return scontrol's version, without contacting the controller."""
        found = re.search(r" (\d+)\.(\d+)", self.run("scontrol", "--version"))
        return (int(found[1]), int(found[2])) if found else (0, 0)

    def _with_paths(self, job: Job) -> Job:
        if job.het_leader not in (None, job.id):  # only the leader runs a script
            leader = self.job(job.het_leader or job.id)
            return job._replace(**{name: getattr(leader, name) for name in _LEADERS_FIELDS})
        return with_paths(job, self.release, lambda: self._sluid(job.id))

    def _sluid(self, job_id: int) -> str:
        """Return %S. A requeue changes it, so a hook's environment is asked first."""
        if os.environ.get("SLURM_JOB_ID") == str(job_id) and "SLURM_JOB_SLUID" in os.environ:
            return os.environ["SLURM_JOB_SLUID"]
        jobs = self.squeue(["JobID", "SLUID"], f"--jobs={job_id}", "--states=all")
        return next((job["SLUID"] for job in jobs if job["JobID"] == str(job_id)), "%S")

    def squeue(self, names: list[str], *selection: str) -> list[dict[str, str]]:
        # Users write some of these fields, so each ends in a mark that no user can know.
        # It goes through the environment, since anyone can read a command line.
        mark = f"<{os.urandom(16).hex()}>"
        layout = ",".join(f"{name}:0{mark}" for name in names)
        options = ("--all", "--noheader", "--local")  # --local spares a request about federations
        output = self.run("squeue", *options, *selection, SQUEUE_FORMAT2=layout)
        *values, rest = output.split(mark)
        if rest.strip() or len(values) % len(names):
            raise SlurmError("Slurm: squeue's answer is cut off or not in the form asked for")
        rows = (values[start : start + len(names)] for start in range(0, len(values), len(names)))
        return [dict(zip(names, [row[0].strip(), *row[1:]])) for row in rows]

    def run(self, program: str, *arguments: str, **variables: str) -> str:
        unset = {name: None for name in os.environ if name.startswith(_PREFERENCES)}
        outcome = command.run(
            [find_slurm_program(program, self._bin_dir), *arguments],
            max(self._deadline - time.monotonic(), 0),
            {**unset, "SLURM_TIME_FORMAT": "%s", "LC_ALL": "C", **variables},
        )
        if outcome.status is None:
            raise answers.timed_out()
        if outcome.status != 0:
            raise answers.failure(outcome.error())
        return outcome.stdout


def scontrol(config: Config) -> Scontrol:
    """Return an scontrol client with the deadline of one request."""
    return Scontrol(time.monotonic() + config.limits.slurm_seconds, config.slurm.bin_dir)


def fields_of(text: str) -> dict[str, str]:
    """Parse the Key=value words of a record that holds no free text; "" for what is unset."""
    return {key: "" if value == "(null)" else value for key, value in _FIELD.findall(text)}


def parse_nodes(output: str) -> list[NodeState]:
    """Parse `scontrol show nodes`, reading fields only above a node's free text."""
    nodes: dict[str, NodeState] = {}
    for record in ("\n\n" + output).split("\n\nNodeName=")[1:]:
        free = _FREE_TEXT.search(record)
        fields = dict(_NODE_FIELD.findall(record[: free.start()] if free else record))
        name = record.partition(" ")[0]
        if "State" not in fields or "BootTime" not in fields or name in nodes:
            continue  # part of a comment, which Slurm prints as it is
        reason, since = _reason(record[free.end() :]) if free and free[1] == "Reason" else ("", 0)
        nodes[name] = answers.node_state(
            name,
            fields["State"],
            reason,
            since,
            filter(None, fields.get("Partitions", "").split(",")),
            count_gpus(fields.get("Gres", "")),
            number(fields["BootTime"]),
        )
    return list(nodes.values())


def leaves(slurm: Scontrol) -> dict[str, tuple[str, ...]]:
    """Return the nodes of Slurm's smallest topology units: blocks, or a tree's leaf switches."""
    return parse_topology(slurm.run("scontrol", "show", "topology"))


def parse_topology(output: str) -> dict[str, tuple[str, ...]]:
    """Parse `scontrol show topology`, leaving out aggregated blocks and higher switches."""
    found = {}
    for line in output.splitlines():
        fields = fields_of(line)
        leaf = fields.get("SwitchName") if fields.get("Level") == "0" else fields.get("BlockName")
        if leaf and fields.get("Nodes"):
            found[leaf] = hostlist.expand(fields["Nodes"])
    return found


def parse_open_mode(script: str) -> Optional[str]:
    """Return "append" or "truncate", if the script's #SBATCH lines choose one."""
    letters = []
    for line in script.split("\n"):
        if line.strip()[:1] not in ("", "#") or line.split()[:2] == ["#SBATCH", "hetjob"]:
            break  # sbatch reads no further for this job
        if line.startswith("#SBATCH"):
            letters += _OPEN_MODE.findall(line[1:].partition("#")[0])
    return {"a": "append", "t": "truncate"}.get(letters[-1].lower()) if letters else None


def _job_or_task(job: Job) -> str:
    """Return the id by which to act on the job.

    One task has the array's id, which would mean all. A heterogeneous job moves only as a whole.
    """
    if job.array_task is not None:
        return f"{job.array_id}_{job.array_task}"
    return str(job.het_leader or job.id)


def _requeued_attempts(admin_comment: str) -> Optional[tuple[int, ...]]:
    ours = OUR_COMMENT.fullmatch(admin_comment)
    if ours and ours["attempts"]:
        return tuple(map(int, ours["attempts"].split(",")))
    return () if ours else None


def _reason(text: str) -> tuple[str, int]:
    """Parse a reason. Its first line ends in [who@when]; the others are indented."""
    first, *rest = text.split("\n")
    stamp = _STAMP.search(first)
    lines = [first[: stamp.start()] if stamp else first]
    for line in rest:
        if not line.startswith(_REASON_INDENT):
            break
        lines.append(line[len(_REASON_INDENT) :])
    return "\n".join(lines), int(stamp[1]) if stamp else 0


def _job(fields: dict[str, str]) -> Job:
    def given(name: str) -> str:
        return "" if fields[name] in _ABSENT else fields[name]

    status, signal = exit_of(fields["exit_code"])
    derived_status, derived_signal = exit_of(fields["DerivedEC"])
    batch = fields["BatchFlag"] != "0"
    job = Job(
        id=int(fields["JobID"]),
        array_id=number(fields["ArrayJobID"]) if given("ArrayTaskID") else None,
        array_task=number(fields["ArrayTaskID"]),
        name=fields["Name"],
        user=fields["UserName"],
        uid=int(fields["UserID"]),
        state=fields["State"],
        exit_status=status,
        exit_signal=signal,
        batch=batch,
        requeue_allowed=batch and fields["Requeue"] != "0",
        restarts=number(fields["RestartCnt"]) or 0,
        nodes=hostlist.expand(given("NodeList")),
        batch_host=given("BatchHost"),
        stdout=given("StdOut"),
        stderr=given("StdErr"),
        work_dir=fields["WorkDir"],
        start_time=number(fields["StartTime"]),
        end_time=number(fields["EndTime"]),
        derived_status=derived_status,
        derived_signal=derived_signal,
        het_leader=number(fields["HetJobID"]) or None,
        requeued_attempts=_requeued_attempts(given("admin_comment")),
        account=given("Account"),
    )
    has_run_time = fields["TimeUsed"] != "0:00"
    return answers.with_real_state(
        job, fields["Reason"], has_run_time, bool(number(fields["PreemptTime"]))
    )
