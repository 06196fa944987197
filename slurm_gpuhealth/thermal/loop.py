"""The guard's control loop: from each reading to throttling, findings and black box samples."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Optional

from slurm_gpuhealth.checks.external import CLOCK_CAP, NODE_HOT, SENSOR_BAD, THERMAL_HOLD
from slurm_gpuhealth.collectors.sysfs import read_boot_id
from slurm_gpuhealth.model.clock import MINUTE
from slurm_gpuhealth.model.finding import Finding
from slurm_gpuhealth.model.state import ActiveAlerts
from slurm_gpuhealth.node.context import Context
from slurm_gpuhealth.thermal import alerts, blackbox
from slurm_gpuhealth.thermal.alerts import exceeds_cap, remaining_hold, resource_findings
from slurm_gpuhealth.thermal.background import EventBatch
from slurm_gpuhealth.thermal.files import active_cap
from slurm_gpuhealth.thermal.model import PAUSE, STAGE_NAMES, STOP, BlackboxSample, ThermalReading
from slurm_gpuhealth.thermal.recorder import record_sample, sample_of
from slurm_gpuhealth.thermal.stages import (
    Heat,
    StageState,
    ThrottleCommand,
    command_for,
    heat_of,
    next_state,
    profile_for,
)

Throttle = Callable[[ThrottleCommand, ThermalReading, float], None]

_STAGE_ACTIONS = (
    "throttling has ended",
    "the GPU clocks are lowered",
    "the GPU clocks are lowered further",
    "the heaviest GPU job is paused and the CPUs are slowed",
    "all GPU work is paused",
)


class ControlLoop:
    def __init__(self, context: Context, throttle: Throttle, batch: EventBatch) -> None:
        self._context, self._throttle, self._batch = context, throttle, batch
        self._guard = context.config.guard
        self._boot_id = read_boot_id(context.config.paths.proc) or ""
        # Where NVML hangs from the start, the black box still knows the model.
        last = next(blackbox.newest_first(context.state), BlackboxSample(0))
        self._gpus = last.gpus
        self._stage_state = StageState()
        self._active = context.state.guard_alerts(time.time())
        self._peaks: dict[str, float] = {}
        self._sampled_at: Optional[float] = None
        self._sampled_gpus = False
        self._sampled_c = 0.0
        self._hot: list[Finding] = []
        self._bad_sensors: dict[str, tuple[str, float]] = {}
        self._over_cap: set[int] = set()
        self._uncapped: list[Finding] = []
        # Weight each black box sample as a minute's worth of readings.
        per_minute = max(round(MINUTE / self._guard.interval_seconds), 1)
        past = blackbox.recent_temperatures(context)
        since = time.monotonic() - time.time()
        self._recent = deque(
            (since + at, celsius) for at, celsius in past for _ in range(per_minute)
        )

    @property
    def profile(self) -> str:
        return profile_for(self._guard, any(gpu.is_gb10 for gpu in self._gpus))

    def step(self, reading: ThermalReading, now: float) -> None:
        """Act on one reading."""
        if any(gpu.heat.name for gpu in reading.gpus):
            self._gpus = tuple(gpu.heat for gpu in reading.gpus)
        profile, before = self.profile, self._stage_state
        heat = heat_of(reading.sensors, profile, self._guard)
        self._stage_state = next_state(before, heat, now, profile, self._guard)
        self._report_stage(before, heat, profile)
        command = command_for(self._stage_state, heat, profile, self._context.config.observe_mode)
        self._throttle(command, reading, now)
        self._track(reading, now)
        due = self._sampled_at is None or now - self._sampled_at >= MINUTE
        if due:
            self._verify_cap(reading)
        has_gpus = any(sensor.gpu is not None for sensor in reading.sensors)
        # The moments before a power cut matter most, so a rise is recorded at once.
        celsius = heat.sensor.celsius if heat.sensor else 0
        rose = self._stage_state.stage > before.stage or (
            heat.reached and celsius >= self._sampled_c + 1
        )
        if due or rose or (has_gpus and not self._sampled_gpus):
            self._sampled_gpus |= has_gpus
            self._sampled_c = celsius
            self._batch.defer(partial(record_sample, self._context, self.sample(reading)))
            self._sampled_at, self._peaks = now, {}
        self._update_alerts(reading, heat, refresh=due)
        self._batch.flush(now)

    def sample(self, reading: ThermalReading) -> BlackboxSample:
        record = sample_of(self._context, reading)
        now = record.temperatures
        return record._replace(
            writer="guard",
            gpus=record.gpus or tuple(gpu.blank() for gpu in self._gpus),
            peaks={name: peak for name, peak in self._peaks.items() if peak > now.get(name, 0)},
            stage=STAGE_NAMES[0 if self.profile == "record" else self._stage_state.stage],
        )

    def end(self) -> None:
        """Clear the findings that only a running guard can keep up to date."""
        transient = (NODE_HOT.name, SENSOR_BAD.name, CLOCK_CAP.name)
        kept = tuple(finding for finding in self._active.findings if finding.check not in transient)
        alerts.save_alerts(self._context, self._active._replace(findings=kept))

    def _report_stage(self, before: StageState, heat: Heat, profile: str) -> None:
        stage, sensor = min(self._stage_state.stage, STOP - 1), heat.sensor
        seen = f"{sensor.name} is at {sensor.celsius:g} C" if sensor else "no sensor can be read"
        gpu = sensor.gpu if sensor else None
        if self._stage_state.waived_at_c is not None and before.waived_at_c is None:
            message = f"{seen}, and a pause has not cooled it; work runs unless it gets hotter"
            self._batch.add(self._context.event("action", "pause-expired", message, gpu))
        if stage == min(before.stage, STOP - 1):
            return
        if not stage:
            self._hot = []
        elif sensor and not self._hot:
            self._hot = [NODE_HOT.finding(f"{sensor.name} rose to {sensor.celsius:g} C")]
        if profile != "record":
            would = "observe mode, as if " if self._context.config.observe_mode else ""
            self._batch.add(
                self._context.event(
                    "action",
                    f"thermal-{STAGE_NAMES[stage]}",
                    f"{seen}: {would}{_STAGE_ACTIONS[stage]}",
                    gpu,
                    detail={"celsius": sensor and sensor.celsius},
                )
            )

    def _track(self, reading: ThermalReading, now: float) -> None:
        for sensor in reading.sensors:
            if sensor.celsius > self._peaks.get(sensor.name, 0):
                self._peaks[sensor.name] = sensor.celsius
        if reading.sensors:
            self._recent.append((now, max(sensor.celsius for sensor in reading.sensors)))
        while self._recent and now - self._recent[0][0] > self._guard.hold_mean_minutes * MINUTE:
            self._recent.popleft()
        # A sensor that comes and goes is reported once.
        for name, why in reading.left_out.items():
            self._bad_sensors[name] = (self._bad_sensors.get(name, (why,))[0], now)
        self._bad_sensors = {
            name: at for name, at in self._bad_sensors.items() if now - at[1] < MINUTE
        }

    def _verify_cap(self, reading: ThermalReading) -> None:
        """Warn of a GPU that is above its cap twice in a row.

        Once is not enough: as a load ends, the clock is back up before the load reads low.
        """
        cap = active_cap(self._context.state, self._boot_id)
        over = {gpu.heat.index for gpu in reading.gpus if cap and exceeds_cap(gpu.heat, cap)}
        message = f"runs above its cap of {cap} MHz under load"
        self._uncapped = [CLOCK_CAP.finding(message, i) for i in sorted(over & self._over_cap)]
        self._over_cap = over

    def _findings(self, reading: ThermalReading, heat: Heat) -> Iterator[Finding]:
        before = self._active
        held = [finding for finding in before.findings if finding.check == THERMAL_HOLD.name]
        if self._stage_state.stage == STOP and not held and heat.sensor:
            would = "would be" if self._context.config.observe_mode else "was"
            message = (
                f"GPU work {would} stopped with {heat.sensor.name} at {heat.sensor.celsius:g} C"
            )
            held = [THERMAL_HOLD.finding(message)]
        elif held and self._stage_state.stage < PAUSE:
            recent = [celsius for _, celsius in self._recent]
            held = remaining_hold(before, time.time(), recent, reading.resources, self._guard)
        yield from held
        yield from resource_findings(reading.resources, before.findings, self._guard)
        yield from (*self._hot, *self._uncapped)
        if self._bad_sensors:
            reasons = (f"{name} {why}" for name, (why, _) in sorted(self._bad_sensors.items()))
            yield SENSOR_BAD.finding(f"left out: {', '.join(reasons)}")

    def _update_alerts(self, reading: ThermalReading, heat: Heat, refresh: bool) -> None:
        context, before = self._context, self._active
        stopped_at = time.time() if self._stage_state.stage == STOP else before.stopped_at
        after = ActiveAlerts(tuple(self._findings(reading, heat)), stopped_at)
        if after[:2] == before[:2] and not refresh:
            return
        self._active = after
        alerts.save_alerts(context, after)
        self._batch.add(*alerts.change_events(context, before.findings, after.findings))
        faults = alerts.faults_after_overrides(context, after.findings)
        if faults != alerts.faults_after_overrides(context, before.findings):
            self._batch.defer(partial(alerts.update_drain, context, faults))
