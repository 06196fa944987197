"""Check that Slurm runs our hooks and loads our plugin, and that only root can change them."""

import glob
import os
import pwd
from collections.abc import Iterable, Iterator
from typing import Optional

import slurm_gpuhealth
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.setup.hook_scripts import HookScript, files_matching, find_hook
from slurm_gpuhealth.setup.install import import_error, plugin_error
from slurm_gpuhealth.setup.plugin import read_plugin
from slurm_gpuhealth.setup.slurm_settings import (
    DoctorResult,
    check_schedule,
    check_staleness,
    last_value,
)
from slurm_gpuhealth.slurm.site_conf import SiteConf, slurm_release, usual_slurm_conf
from slurm_gpuhealth.util.permissions import find_weakness

TIMER = "/etc/systemd/system/timers.target.wants/gpuhealth-periodic.timer"
_KEYS = {"prolog": "Prolog", "epilog": "Epilog", "periodic": "HealthCheckProgram"}
_RELATIVE_SINCE = (23, 11)
_REINSTALL = "run gpuhealth install --spank, and restart slurmd"


class Wiring:
    def __init__(self, conf: SiteConf) -> None:
        self._conf = conf
        self.trusted_uids = {0, *_uid_of(last_value(conf.settings, "SlurmUser"))}
        found = {
            task: next(
                filter(None, (find_hook(entry, task) for entry in self._patterns(task))), None
            )
            for task in _KEYS
        }
        ours = (entry for entry in conf.plugins if os.path.basename(entry.path) == "gpuhealth.so")
        self.plugin = next(ours, None)
        self._build = read_plugin(self.plugin.path) if self.plugin else None
        found["plugin"] = find_hook(self._build.hook, None) if self._build else None
        self._scripts = {task: script for task, script in found.items() if script}

    def config_files(self) -> set[Optional[str]]:
        """Return the config files that the hooks read. None stands for the default file."""
        return {script.config for script in self._scripts.values()}

    def scripts(self) -> list[str]:
        """Return our scripts that Slurm runs, by whatever way."""
        return [script.chain[-1] for script in self._scripts.values()]

    def safe_pythons(self) -> list[str]:
        """Return the hooks' interpreters that no other user can have changed."""
        return [
            script.python
            for script in self._scripts.values()
            if script.python
            and not any(
                find_weakness(path, self.trusted_uids) for path in (*script.chain, script.python)
            )
        ]

    def results(self, config: Config, by_agent: bool) -> Iterator[DoctorResult]:
        bin_dir = config.slurm.bin_dir
        plugin = self._plugin(bin_dir)
        for task in ("prolog", "epilog"):
            by_plugin = "plugin" in self._scripts and plugin.status == "ok"
            yield self._relative_too_early(task, bin_dir) or self._job_hook(task, by_plugin)
        yield from self._periodic(config, by_agent)
        yield plugin
        for python in dict.fromkeys(self.safe_pythons()):
            error = import_error(python)
            fix = "run gpuhealth install again, from that venv"
            yield (
                DoctorResult("python", "fail", error, fix)
                if error
                else DoctorResult("python", "ok", python)
            )
        paths = [os.path.dirname(slurm_gpuhealth.__file__), config.file]
        paths.append(self.plugin.path if self.plugin else None)
        for script in self._scripts.values():
            paths += [*script.chain, script.python, *script.clients]
        yield from self._permissions(filter(None, paths))

    def _patterns(self, task: str) -> list[str]:
        """Return the task's paths. Prolog= and Epilog= may be relative to slurm.conf."""
        folder = "" if task == "periodic" else glob.escape(os.path.dirname(self._conf.path))
        return [os.path.join(folder, given) for given in self._given(task)]

    def _given(self, task: str) -> list[str]:
        return list(filter(None, self._conf.settings.get(_KEYS[task].lower(), [])))

    def _relative_too_early(self, task: str, bin_dir: Optional[str]) -> Optional[DoctorResult]:
        relative = [given for given in self._given(task) if not os.path.isabs(given)]
        if relative and (slurm_release(bin_dir) or _RELATIVE_SINCE) < _RELATIVE_SINCE:
            message = f"{_KEYS[task]}={relative[0]} is relative, which needs Slurm 23.11"
            return DoctorResult(task, "fail", message, "give the full path")
        return None

    def _unrunnable(self, task: str) -> Optional[DoctorResult]:
        """Report a script that Slurm cannot run, even the site's own: Slurm drains for it."""
        script = self._scripts.get(task)
        for client in script.clients if script else ():
            if not os.path.isfile(client):
                message = f"{client} is missing, so nothing is checked"
                return DoctorResult(task, "fail", message, "run gpuhealth install")
        paths = list(script.chain[-1:] if script else ())
        for pattern in self._patterns(task) if task in _KEYS else ():
            if not (matches := files_matching(pattern)):
                message = f"{_KEYS[task]}={pattern} matches no file"
                return DoctorResult(
                    task, "fail", message, "correct the path, or run gpuhealth install"
                )
            paths += matches
        for path in paths:
            if not os.path.isfile(path):
                return DoctorResult(task, "fail", f"{path} is not a file", "move it away")
            if not os.access(path, os.X_OK):
                return DoctorResult(task, "fail", f"{path} is not executable", f"chmod 755 {path}")
        return None

    def _job_hook(self, task: str, by_plugin: bool) -> DoctorResult:
        if error := self._unrunnable(task):
            return error
        key = _KEYS[task]
        if task in self._scripts:
            return DoctorResult(task, "ok", f"{key} runs {self._scripts[task].chain[-1]}")
        if by_plugin:
            return DoctorResult(task, "ok", "the plugin runs it")
        given = last_value(self._conf.settings, key)
        if given:
            fix = f"make it call the {task} that gpuhealth install prints, or use the plugin"
            return DoctorResult(task, "fail", f"{key}={given} does not run ours", fix)
        fix = f"add the {key}= line that gpuhealth install prints"
        return DoctorResult(task, "fail", f"slurm.conf has no {key}", fix)

    def _periodic(self, config: Config, by_agent: bool) -> Iterator[DoctorResult]:
        script, settings = self._scripts.get("periodic"), self._conf.settings
        by_timer = os.path.lexists(TIMER)
        if error := (script or not (by_timer or by_agent)) and self._unrunnable("periodic"):
            yield error
        elif by_agent:
            yield DoctorResult("periodic", "ok", "the agent runs it")
        elif by_timer:
            yield DoctorResult("periodic", "ok", "a systemd timer runs it")
        elif script is None:
            message = "HealthCheckProgram does not run ours, so idle nodes go unchecked"
            fix = "enable gpuhealth-agent.service or gpuhealth-periodic.timer"
            yield DoctorResult("periodic", "fail", message, fix)
        else:
            message = (
                "only HealthCheckProgram runs it, which Slurm skips on a node that has lost a GPU"
                " (INVALID_REG), so such a node does not recover"
            )
            units = os.path.join(os.path.dirname(script.chain[-1]), "systemd/gpuhealth-periodic")
            fix = f"systemctl link {units}.service && systemctl enable --now {units}.timer"
            yield check_schedule(settings) or DoctorResult("periodic", "warn", message, fix)
        if script:
            yield from self._finds_slurm_conf(script, config.slurm.bin_dir)
        if (script or by_timer) and not by_agent:
            yield from check_staleness(settings, config, by_timer)

    def _finds_slurm_conf(
        self, script: HookScript, bin_dir: Optional[str]
    ) -> Iterator[DoctorResult]:
        usual = usual_slurm_conf(bin_dir)
        if not script.sets_slurm_conf and not (usual and os.path.samefile(usual, self._conf.path)):
            message = "HealthCheckProgram gets no SLURM_CONF, and slurm.conf is in an unusual place"
            fix = f"run gpuhealth install again, with SLURM_CONF={self._conf.path} exported"
            yield DoctorResult("periodic", "fail", message, fix)

    def _plugin(self, bin_dir: Optional[str]) -> DoctorResult:
        if self.plugin is None:
            return DoctorResult("plugin", "ok", "not in use")
        path = self.plugin.path
        if self._build is None:
            return DoctorResult(
                "plugin", "fail", f"{path} is missing, or is not our plugin", _REINSTALL
            )
        if error := plugin_error(path, bin_dir):
            return DoctorResult("plugin", "fail", error, _REINSTALL)
        if "plugin" not in self._scripts:
            return DoctorResult(
                "plugin", "fail", f"{self._build.hook} is missing or broken", _REINSTALL
            )
        if self.plugin.required:
            message = "it is required, so the next Slurm upgrade would break srun"
            return DoctorResult(
                "plugin", "fail", message, f"make it optional in {self._conf.plugstack}"
            )
        return self._unrunnable("plugin") or DoctorResult("plugin", "ok", f"{path} is optional")

    def _permissions(self, paths: Iterable[str]) -> list[DoctorResult]:
        weaknesses = dict.fromkeys(
            filter(None, (find_weakness(p, self.trusted_uids) for p in paths))
        )
        return [
            DoctorResult(
                "permissions",
                "fail",
                f"{weakness.path} {weakness.how}, and root trusts it",
                weakness.command,
            )
            for weakness in weaknesses
        ] or [DoctorResult("permissions", "ok", "only root can change the hooks")]


def _uid_of(user: str) -> list[int]:
    """Return SlurmUser's uid, which is trusted: that user can already make root run anything."""
    try:
        return [pwd.getpwnam(user).pw_uid]
    except (KeyError, ValueError):
        return []
