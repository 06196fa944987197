"""Every setting and its default. docs/config.md explains them."""

from collections.abc import Callable, Collection, Mapping
from typing import Literal, NamedTuple, Optional

Level = Literal[0, 1, 2, 3, 4]  # of a DCGM diagnostic; 0 runs none

# Gives the keys that "checks" or "rates" may have. Few files use either, so it is asked late.
KnownNames = Callable[[str], Collection[str]]


class Paths(NamedTuple):
    sysfs: str = "/sys"
    proc: str = "/proc"
    kmsg: str = "/dev/kmsg"
    syslog: str = "/dev/log"
    state: str = "/var/lib/gpuhealth"
    runtime: str = "/run/gpuhealth"
    dcgmi: str = "dcgmi"
    nvidia_smi: str = "nvidia-smi"
    systemctl: str = "systemctl"
    bug_report: str = "nvidia-bug-report.sh"
    ipmitool: str = "ipmitool"
    baseline: Optional[str] = None
    signatures: Optional[str] = None
    textfile: Optional[str] = None
    fleet: Optional[str] = None
    all_reduce_perf: str = "all_reduce_perf"
    ib_write_bw: str = "ib_write_bw"


class Policy(NamedTuple):
    mode: Literal["enforce", "observe"] = "enforce"
    requeue: bool = True
    max_requeues: int = 3
    tell_owner: bool = True
    admin_comment: bool = False
    enforce: tuple[str, ...] = ()  # the checks that act in spite of observe mode


class Limits(NamedTuple):
    probe_seconds: float = 30
    slurm_seconds: float = 15
    file_seconds: float = 5
    history_days: float = 400
    init_seconds: Optional[float] = None

    @property
    def nvml_init_seconds(self) -> float:
        """Return how long nvmlInit may take. Without persistence it starts every GPU."""
        return self.init_seconds or 4 * self.probe_seconds

    @property
    def hook_seconds(self) -> float:
        """Return the longest that a hook's reads and requests take together."""
        reads = self.nvml_init_seconds + 3 * self.probe_seconds
        return reads + 4 * self.slurm_seconds + 4 * self.file_seconds


class SlurmAccess(NamedTuple):
    backend: Literal["auto", "pyslurm", "scontrol"] = "auto"
    bin_dir: Optional[str] = None


class Dcgm(NamedTuple):
    after_boot: Level = 0
    suspected: Level = 2
    hardware_drain: Level = 3
    repeat_offender: Level = 4
    max_at_once: int = 4
    timeout_minutes: Optional[float] = None


class Recovery(NamedTuple):
    reset: bool = False
    reboot: bool = False
    power_cap: bool = False
    stop_for_reset: tuple[str, ...] = ()
    power_cap_percent: float = 80
    probation_hours: float = 24
    repeat_faults: int = 3
    repeat_days: float = 30
    max_reboots_at_once: int = 2
    reboot_minutes: float = 60
    completing_minutes: float = 30


class Breaker(NamedTuple):
    percent: float = 10
    min_nodes: int = 5
    minutes: float = 60
    max_percent: float = 25


class Transient(NamedTuple):
    """States that clear by themselves; see docs/recovery.md."""

    minutes: float = 10
    repeats: int = 5
    prolog_wait: float = 15  # seconds, and 0 is allowed


class Rate(NamedTuple):
    """Replaces some of one rate's limits. A limit of 0 leaves its stage out."""

    hours: Optional[float] = None
    warn: Optional[int] = None
    diagnose: Optional[int] = None
    drain: Optional[int] = None


class Notify(NamedTuple):
    webhook: Optional[str] = None
    command: tuple[str, ...] = ()
    webhook_file: Optional[str] = None  # holds the address, so that users may read the config

    @property
    def sinks(self) -> list[str]:
        wanted = {"webhook": self.webhook or self.webhook_file, "command": self.command}
        return [name for name, value in wanted.items() if value]

    def error(self) -> Optional[str]:
        if self.webhook_file and self.webhook:
            return "webhook_file: notify.webhook is set too; remove that"
        if self.webhook_file and not self.webhook_file.startswith("/"):
            return "webhook_file: expected the absolute path of a file that holds the address"
        return None


class Active(NamedTuple):
    """Active tests; see docs/checks.md."""

    context_seconds: float = 30
    stress_seconds: float = 10
    matmul_percent: float = 80
    bandwidth_percent: float = 60
    baseline: Optional[str] = None
    idle_hours: float = 0
    idle_stress: bool = True
    burn_in_seconds: float = 600

    def error(self) -> Optional[str]:
        if self.baseline is not None and not self.baseline.startswith("/"):
            return f"baseline: expected an absolute path, found {self.baseline!r}"
        return None


class Script(NamedTuple):
    """A site's own script; see docs/checks.md."""

    command: tuple[str, ...]
    severity: Literal["fail", "warn"] = "fail"
    seconds: float = 10
    hooks: tuple[Literal["prolog", "epilog", "periodic"], ...] = ("prolog", "epilog", "periodic")
    action: str = "see the site's script"

    def error(self) -> Optional[str]:
        if not self.command or not self.command[0].startswith("/"):
            return "command: expected a list that begins with an absolute path"
        if any("\0" in word for word in self.command):
            return "command: holds a NUL character"
        if self.seconds <= 0:
            return f"seconds: expected more than 0, found {self.seconds}"
        return None


class Fleet(NamedTuple):
    stale_minutes: float = 20
    blocks: Mapping[str, str] = {}  # each block's node set, in place of Slurm's topology
    simulated: bool = False  # its names may be those of real hosts, which --live must not ask


class Network(NamedTuple):
    """Tests that run as Slurm jobs; see docs/network.md."""

    srun_options: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    wait_seconds: float = 120
    max_at_once: int = 256
    container: tuple[str, ...] = ()
    python: Optional[str] = None
    arguments: tuple[str, ...] = ("-b", "512M", "-e", "2G", "-f", "2", "-n", "10")
    test_seconds: float = 300
    slow_percent: float = 80
    across_percent: float = 40
    min_gbps: Optional[float] = None
    after_timeout: Literal["off", "report", "drain"] = "off"
    auto_hours: float = 6

    def error(self) -> Optional[str]:
        if self.slow_percent > 95:  # good nodes differ by more than that
            return "slow_percent: expected 0 to 95"
        if not 1 <= self.max_at_once <= 400:  # each job takes two of 1,024 descriptors
            return "max_at_once: expected 1 to 400"
        if not all(name.isidentifier() and "\0" not in text for name, text in self.env.items()):
            return "env: expected names of variables, and text without a NUL character"
        for key, words in zip(self._fields, self):
            if isinstance(words, tuple) and any("\0" in word for word in words):
                return f"{key}: holds a NUL character"
        return None


class Accept(NamedTuple):
    """The acceptance test; see docs/accept.md."""

    dcgm_level: Literal[1, 2, 3, 4] = 3
    fail_percent: float = 7  # under the batch's median
    retest_percent: float = 3.5

    def error(self) -> Optional[str]:
        if not 0 < self.retest_percent <= self.fail_percent:
            return "retest_percent: expected more than 0, and at most fail_percent"
        return None


_RISING = (
    ("slow_c", "slower_c", "pause_c", "pause_all_c", "stop_c"),
    ("hold_mean_c", "stop_c"),
    ("simple_resume_c", "simple_pause_c"),
    ("slower_mhz", "slow_mhz"),
)


class Guard(NamedTuple):
    """The thermal guard and the black box; see docs/thermal.md."""

    profile: Literal["auto", "record", "gb10", "limits", "simple"] = "auto"
    interval_seconds: float = 1
    slow_c: float = 89
    slower_c: float = 92
    pause_c: float = 94
    pause_all_c: float = 96
    stop_c: float = 97
    stop_seconds: float = 20
    simple_pause_c: float = 92
    simple_resume_c: float = 84
    cool_c: float = 3
    resume_seconds: float = 15
    speed_up_seconds: float = 60
    max_pause_minutes: float = 30
    slow_mhz: Optional[int] = None
    slower_mhz: Optional[int] = None
    cpu_percent: float = 50
    clock_cap_mhz: Optional[int] = None
    hold_minutes: float = 5
    hold_mean_minutes: float = 10
    hold_mean_c: float = 93
    memory_percent: float = 3
    scratch_percent: float = 3
    scratch: tuple[str, ...] = ("/tmp",)
    ignore_sensors: tuple[str, ...] = ()
    spare: tuple[str, ...] = ()
    blackbox_mib: float = 32
    wtmp: str = "/var/log/wtmp"
    journalctl: str = "journalctl"

    def error(self) -> Optional[str]:
        for keys in _RISING:
            for lower, higher in zip(keys, keys[1:]):
                low, high = getattr(self, lower), getattr(self, higher)
                if low is not None and high is not None and low >= high:
                    return f"{higher}: out of order: {high:g} must be above {lower}, {low:g}"
        for key in ("slow_mhz", "slower_mhz", "cpu_percent", "max_pause_minutes", "blackbox_mib"):
            if getattr(self, key) == 0:
                return f"{key}: expected more than 0"
        if not 0.01 <= self.interval_seconds <= 10:
            return "interval_seconds: expected 0.01 to 10"
        for key, paths in (("scratch", self.scratch), ("wtmp", (self.wtmp,))):
            if not all(path.startswith("/") and "\0" not in path for path in paths):
                return f"{key}: expected an absolute path"
        return None


class Spank(NamedTuple):
    allow_deep: bool = False
    deep_seconds: float = 120  # what --gpuhealth=deep may add to a prolog


class Watch(NamedTuple):
    """Running jobs; see docs/jobs.md."""

    on_fault: Literal["report", "requeue"] = "report"
    on_hang: Literal["report", "requeue"] = "report"
    hang_minutes: float = 10


class Log(NamedTuple):
    debug: bool = False


class Config(NamedTuple):
    paths: Paths = Paths()
    policy: Policy = Policy()
    limits: Limits = Limits()
    slurm: SlurmAccess = SlurmAccess()
    checks: Mapping[str, Literal["fail", "warn", "off"]] = {}
    rates: Mapping[str, Rate] = {}
    dcgm: Dcgm = Dcgm()
    recovery: Recovery = Recovery()
    breaker: Breaker = Breaker()
    transient: Transient = Transient()
    notify: Notify = Notify()
    guard: Guard = Guard()
    fleet: Fleet = Fleet()
    active: Active = Active()
    network: Network = Network()
    accept: Accept = Accept()
    scripts: Mapping[str, Script] = {}
    spank: Spank = Spank()
    watch: Watch = Watch()
    log: Log = Log()
    # Not keys of the file: which node these settings are for, and where they came from.
    node: str = ""
    file: Optional[str] = None
    problem: str = ""  # if that file is not valid: what is used in its place, and why

    @property
    def hook_seconds(self) -> float:
        """Return the longest that a prolog or epilog takes, whatever goes wrong."""
        return self.limits.hook_seconds + self.transient.prolog_wait

    @property
    def observe_mode(self) -> bool:
        """Return whether nothing acts, other than the checks in policy.enforce."""
        return self.policy.mode == "observe"

    @property
    def observing(self) -> bool:
        """Return whether this node drains nothing."""
        return self.observe_mode and not self.policy.enforce

    def only_observing(self) -> "Config":
        return self._replace(policy=self.policy._replace(mode="observe", enforce=()))
