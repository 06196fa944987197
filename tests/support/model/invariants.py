"""What must hold, judged by what really happened and what Slurm shows, never by our own state."""

import math
import re
from collections import deque

from slurm_gpuhealth.model.clock import MINUTE
from slurm_gpuhealth.model.finding import check_of, is_ours
from slurm_gpuhealth.state.queue import notification_text
from tests.support.model.faults import GPUS, TIME

NO_JOB_ON_A_FAULT = "no job starts on a known fault"
BACK = "a healthy node is back in bounded time"
NO_FALSE_DRAIN = "a healthy node is not drained"
REASON_STANDS = "a person's reason stands"
NO_REPAIR = "no repair in maintenance or under a job"
CAP_HOLDS = "standing drains respect the cap"
TOLD = "every wait ends or is told"
TRUE_MESSAGES = 'no message says "in service" of a node that is not'

CAP = 2
NEVER = -math.inf
_RACE_SECONDS = 15  # between reading Slurm's node and acting on it
_BREAKER_SECONDS = 5 * MINUTE + 30  # for which a node may trust that a limit is still reached
_OVER_CAP_SECONDS = 20 * MINUTE  # a passing state's ten minutes, and two periodic checks
_IN_SERVICE = re.compile(r"(back|kept) in service|in service already")
_HEALTHY = re.compile(r"checks pass|healthy again")
# Why a node that is healthy again may wait for a person, who must have been told.
_HOLDS = ("RMA", "DOWN", "no DCGM", "a reboot did not", "after the reboot")


class Violation(AssertionError):
    def __init__(self, invariant, detail, trace):
        super().__init__(f"{invariant}: {detail}\n" + "\n".join(trace))
        self.invariant = invariant


class Truth:
    """What the observer knows of one node."""

    def __init__(self):
        self.persons_reason = None
        self.persons_reboot = False  # the reason ends with the boot
        self.drained_at = None  # by the person
        self.asked_about = None  # that reason and time, when they last asked for a validation
        self.to_validate = False  # the person has asked for it, and has not drained it since
        self.maintenance_since = None
        self.forgiving = set()  # GPUs whose next lines cannot be told from those before a resume
        self.exempt_at_resume = False  # and no check has seen the node in service since
        self.episodes = 0  # of faults and passing states, ever
        self.lasted = False  # one of them has, for longer than a passing state may
        self.failed_diagnostics = 0
        self.reset_by_hand = False  # in this boot; unless a check saw it, it left no trace
        self.told_at = NEVER
        self.end_outage()

    def end_outage(self):
        self.out_since = None  # under our reason
        self.named = set()  # the GPUs that its reasons have named
        self.slurms = False
        self.exempt = False  # from the cap


class Observer:
    def __init__(self, cluster):
        self._slurm, self._clock, self._counts = cluster.slurm, cluster.clock, cluster.counts
        self._site = cluster.site
        self._trace = deque(maxlen=400)
        self._most_drained = dict.fromkeys(range(5), NEVER)  # when so many last were
        self._stopped_jobs = []
        self._within_cap_at = 0

    def watch(self, nodes):
        self._truths = {node: Truth() for node in nodes}

    @property
    def _now(self):
        return self._clock.monotonic()

    def note(self, text, node=None):
        process = self._clock.process
        self._trace.append((self._now, node.name if node else "", process and process.name, text))

    def require(self, holds, invariant, node, detail=""):
        if not holds:
            state = f"{node.name} is {node.in_slurm.state} ({node.in_slurm.reason}), {node.faults}"
            trace = [f"{at:9.1f} {name} {who or ''} {text}" for at, name, who, text in self._trace]
            raise Violation(invariant, f"{detail}; {state}; {self._site}", trace)

    # What happens to a node

    def fault_began(self, node, fault, seconds):
        truth = self._truths[node]
        truth.episodes += 1
        truth.lasted |= seconds > 10 * MINUTE
        truth.exempt |= fault.kind.critical
        if fault.kind.xid and fault.gpu in truth.forgiving:
            fault.known = False

    def diagnosed(self, node, fault):
        self._counts["diagnostics failed" if fault else "diagnostics passed"] += 1
        self._truths[node].failed_diagnostics += bool(fault)
        if fault and self._clock.process.kill_at is None:  # else its result may be lost
            fault.known = True
        self.note(f"DCGM fails {fault}" if fault else "DCGM passes", node)

    def drained_by_person(self, node, reason):
        truth = self._truths[node]
        # The same words in the same second leave no trace in Slurm.
        truth.to_validate = truth.asked_about == (reason, int(self._now))
        truth.persons_reason, truth.persons_reboot = reason, False
        truth.drained_at = int(self._now)

    def reset_by_hand(self, node, gpus):
        self._truths[node].reset_by_hand |= bool(gpus)

    def asked_to_validate(self, node):
        truth = self._truths[node]
        truth.to_validate, truth.asked_about = True, (truth.persons_reason, truth.drained_at)

    def rebooted_by_person(self, node, reason):
        truth = self._truths[node]
        truth.persons_reason, truth.persons_reboot = reason, True

    def drained_by_slurm(self, node):
        truth = self._truths[node]
        truth.persons_reason = None
        truth.slurms = truth.exempt = True  # if we adopt it, it is still Slurm's drain

    def maintenance(self, node, on):
        truth = self._truths[node]
        truth.maintenance_since = (truth.maintenance_since or self._now) if on else None

    def booted(self, node):
        self.note("boots", node)
        truth = self._truths[node]
        truth.reset_by_hand = False
        # A resume just before a boot cannot be told from Slurm's return of the node after it.
        truth.exempt |= truth.exempt_at_resume
        if truth.persons_reboot and not node.in_slurm.rebooting:
            truth.persons_reason, truth.persons_reboot = None, False

    def registered(self, node):
        self.note(f"registers: {node.in_slurm.state} {node.in_slurm.reason}", node)
        truth = self._truths[node]
        if truth.persons_reboot or truth.persons_reason not in (None, node.in_slurm.reason):
            truth.persons_reason, truth.persons_reboot = None, False
        truth.slurms &= not self._slurm.takes_jobs(node.name)

    def resumed(self, node):
        """An admin's resume forgives the logged faults of each GPU that a reason has named."""
        self._survey()
        truth = self._truths[node]
        truth.persons_reason, truth.persons_reboot = None, False
        truth.forgiving |= truth.named
        truth.exempt_at_resume |= truth.exempt
        for fault in node.faults:
            if fault.kind.xid and fault.known and fault.gpu in truth.named:
                fault.known = False
                self._counts["faults forgiven"] += 1
        truth.end_outage()

    def checked(self, node):
        if self._slurm.answers and not node.occupant and not node.worker:
            self._truths[node].forgiving.clear()
            self._truths[node].exempt_at_resume &= not self._slurm.takes_jobs(node.name)

    # What the product does

    def requested(self, node, request, arguments):
        if request not in ("drain", "undrain", "resume", "reboot"):
            return
        self.note(f"SLURM {request} {arguments[1:]}", node)
        node = next(each for each in self._truths if each.name == arguments[0])  # it may be another
        self._counts[f"requests to {request}"] += 1
        self._survey()
        truth = self._truths[node]
        if self._clock.process.name == "admin" and request in ("undrain", "resume"):
            self.resumed(node)
            return
        if self._clock.process.name == "validate" and request in ("undrain", "resume"):
            self._counts["nodes returned on request"] += 1
            known = [fault for fault in node.faults if fault.known and fault.kind.critical]
            self.require(not known, NO_JOB_ON_A_FAULT, node, "it passes its validation")
            if truth.to_validate:
                truth.persons_reason, truth.persons_reboot = None, False
        same = request == "drain" and arguments[1] == truth.persons_reason
        self.require(not truth.persons_reason or same, REASON_STANDS, node, request)
        if request == "reboot":
            self.work_began(node, "reboot")
        elif request == "resume" or (request == "undrain" and not node.in_slurm.down):
            seen = any(not fault.kind.xid and fault.kind.repair != TIME for fault in node.faults)
            self.require(not (truth.slurms and seen), NO_JOB_ON_A_FAULT, node, "Slurm's drain ends")
            truth.end_outage()
        elif request == "drain" and is_ours(reason := arguments[1]):
            # While the driver lists no GPU, a reason gives an address, and GPUs share one fault.
            unlisted = " at 0000:" in reason
            truth.named |= {gpu for gpu in range(GPUS) if unlisted or f" GPU{gpu} " in reason}
            waits = truth.episodes and "[waiting for it to clear]" in reason
            down = "but DOWN" in reason  # which is Slurm's doing
            brief = waits or down or check_of(reason) in ("diagnosing", "gpu-busy")
            # Two checks that each meet a passing state cannot tell that it cleared between them.
            self.require(brief or truth.lasted or truth.episodes > 2, NO_FALSE_DRAIN, node, reason)

    def work_began(self, node, what):
        self.note(f"BEGINS {what}", node)
        self._counts[f"{what}s begun"] += 1
        since = self._truths[node].maintenance_since
        unaware = since is None or self._now - since < _RACE_SECONDS
        self.require(unaware or self._clock.process.name == "validate", NO_REPAIR, node, what)
        running = [job for job in node.jobs if job in node.started]
        self.require(not running, NO_REPAIR, node, f"{what} under jobs {running}")

    def prolog_ended(self, node, job_id, faults_before, stopped):
        self._counts["jobs stopped" if stopped else "jobs started"] += 1
        if stopped:
            self._stopped_jobs.append((node, job_id))
            return
        if node.config.observing:
            return
        self.require(not node.occupant, NO_JOB_ON_A_FAULT, node, f"during a {node.occupant}")
        self._survey()
        for fault in faults_before:
            affects = fault.kind.driver or fault.kind.port or fault.gpu in node.jobs[job_id]
            hidden = not fault.kind.xid and any(each.kind.driver for each in node.faults)
            if affects and fault.known and not hidden and fault in node.faults:
                self.require(self._breaker_allows(fault), NO_JOB_ON_A_FAULT, node, f"{fault}")
                self._counts["jobs that the breaker let start"] += 1

    def said(self, node, message):
        self.note(message, node)
        if _IN_SERVICE.search(message) and "drained for DCGM" not in message:  # which came after
            self.require(self._slurm.takes_jobs(node.name), TRUE_MESSAGES, node, message)

    def told(self, node, event):
        self._counts[f"told {event.name}"] += 1
        self.said(node, "TOLD " + notification_text(node.name, event))
        if event.name not in ("breaker", "abandoned"):
            self._truths[node].told_at = NEVER if event.name == "resume" else self._now

    # Between steps

    def check(self):
        self._survey()
        capped = self._capped()
        # A node that cannot ask Slurm, or is off, cannot give its drain back.
        able = self._slurm.answers and all(node.up for node in capped)
        if len(capped) <= CAP or not able:
            self._within_cap_at = self._now
        brief = self._now - self._within_cap_at < _OVER_CAP_SECONDS
        self.require(
            brief or len(self._capped(_OVER_CAP_SECONDS)) <= CAP, CAP_HOLDS, capped and capped[0]
        )

    def needs_more_time(self):
        """Return whether a passing state may still clear or become a fault, or a wait be told."""
        self._survey()
        return any(
            fault.kind.repair == TIME and self._now - fault.since < _OVER_CAP_SECONDS
            for node in self._truths
            for fault in node.faults
        ) or any(node.jobs and self._untold(node) for node in self._truths)

    def check_settled(self):
        """Check a cluster on which nothing has gone wrong for as long as a recovery can take."""
        self._survey()
        capped = self._capped()
        self.require(len(capped) <= CAP, CAP_HOLDS, (capped or [None])[-1], f"{len(capped)} drains")
        for node, truth in self._truths.items():
            self.require(not self._untold(node), TOLD, node, "nobody was told")
            self.require(not node.stopped_services, TOLD, node, "a service stays stopped")
            reason = node.in_slurm.reason
            seen = any(not fault.kind.xid for fault in node.faults)
            self.require(
                not (seen and _HEALTHY.search(reason)), TRUE_MESSAGES, node, "it is faulty"
            )
            if truth.out_since is not None and not node.faults and not node.jobs:
                self._counts["healthy nodes held for a person"] += 1
                self.require(self._may_hold(truth, reason), BACK, node)
        for node, job_id in self._stopped_jobs:
            held = job_id in self._slurm.held and not node.jobs
            self.require(not held, TOLD, node, f"job {job_id} stays held")

    def check_all_in_service(self):
        for node in self._truths:
            self.require(self._slurm.takes_jobs(node.name), BACK, node, "after a resume")

    def _capped(self, seconds=0):
        """Return the nodes that the cap applies to, and that have been out for this long."""
        return [
            node
            for node, truth in self._truths.items()
            if truth.out_since is not None
            and self._now - truth.out_since >= seconds
            and not truth.exempt
            and check_of(self._slurm.show_reason(node.name)) != "diagnosing"
        ]

    def _untold(self, node):
        truth = self._truths[node]
        return truth.out_since is not None and truth.told_at == NEVER

    def _may_hold(self, truth, reason):
        if "quarantined" in reason:
            return truth.episodes + truth.failed_diagnostics >= 3
        unseen = truth.reset_by_hand and "--allow reset" in reason
        return any(hold in reason for hold in _HOLDS) or unseen

    def _breaker_allows(self, fault):
        """Return whether a limit was reached just now that lets this fault pass."""
        if fault.kind.critical:
            return False
        limit = self._site.min_nodes if fault.kind.degraded else CAP
        return self._now - self._most_drained[limit] < _BREAKER_SECONDS

    def _survey(self):
        """Note which nodes are out under a reason of ours."""
        now, drained = self._now, 0
        for node, truth in self._truths.items():
            reason = self._slurm.show_reason(node.name)
            if not is_ours(reason):
                truth.out_since = None
                continue
            drained += 1
            if truth.out_since is None:
                truth.out_since = now
            truth.exempt |= any(fault.kind.critical for fault in node.faults)
        for count in range(drained + 1):
            self._most_drained[count] = now
