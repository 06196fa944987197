"""Run `gpuhealth`: import only the command's module, and turn any error into one line."""

import os
import sys
from difflib import get_close_matches
from importlib import import_module
from typing import Any, Optional

import click
from click.shell_completion import get_completion_class

from slurm_gpuhealth import __version__
from slurm_gpuhealth.cli.options import CONFIG_KEY
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.text import printable

# Each heading's commands, and the module of this package that has each.
COMMANDS = {
    "Set up": {
        "demo": "demo",
        "install": "setup",
        "agent": "agent",
        "doctor": "setup",
        "config": "setup",
        "checks": "setup",
        "completion": "main",
    },
    "Check a node": {
        "check": "node",
        "snapshot": "node",
        "diag": "diag",
        "stress": "diag",
        "history": "history",
        "timeline": "history",
        "metrics": "export",
        "bundle": "export",
    },
    "Test nodes with Slurm jobs": {"network-test": "network", "accept": "accept"},
    "Explain a job": {"classify": "classify", "job": "job"},
    "Drain and resume": {
        "drain": "recovery",
        "resume": "recovery",
        "recover": "recover",
        "silence": "silence",
        "note": "repairs",
        "rebaseline": "rebaseline",
    },
    "Temperature": {
        "guard": "thermal",
        "clock-cap": "thermal",
        "blackbox": "thermal",
        "thermal": "thermal",
    },
    "The fleet": {
        "status": "status",
        "node": "node_view",
        "rma": "repairs",
        "inventory": "inventory",
        "compare": "inventory",
        "lemons": "fleet",
        "stats": "stats",
        "observed": "observed",
        "blocks": "slice",
        "slice": "slice",
        "report": "fleet",
    },
}
_MODULES = {name: module for group in COMMANDS.values() for name, module in group.items()}


def _remember_config(context: click.Context, option: click.Parameter, file: Optional[str]) -> None:
    if file is not None:
        context.meta[CONFIG_KEY] = file


def _with_config_option(command: click.Command) -> click.Command:
    if not any("--config" in parameter.opts for parameter in command.params):
        command.params.append(
            click.Option(
                ["--config"],
                metavar="FILE",
                type=click.Path(),
                expose_value=False,
                is_eager=True,
                callback=_remember_config,
                help="Settings, in place of $GPUHEALTH_CONFIG or /etc/slurm/gpuhealth.toml.",
            )
        )
    for subcommand in getattr(command, "commands", {}).values():
        _with_config_option(subcommand)
    return command


class _Commands(click.Group):
    """Imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> Optional[click.Command]:
        if cmd_name not in _MODULES:
            return None
        module = import_module(f"{__package__}.{_MODULES[cmd_name]}")
        commands = (value for value in vars(module).values() if isinstance(value, click.Command))
        return _with_config_option(
            next(command for command in commands if command.name == cmd_name)
        )

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        transposed = [name for name in _MODULES if sorted(name) == sorted(args[0])]
        near = transposed or get_close_matches(args[0], _MODULES, n=1)
        if args[0] not in _MODULES and near and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Did you mean {near[0]}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _MODULES))
        for heading, names in COMMANDS.items():
            commands = filter(None, (self.get_command(ctx, name) for name in names))
            with formatter.section(heading):
                formatter.write_dl(
                    [
                        (f"{command.name:<{width}}", command.get_short_help_str(100))
                        for command in commands
                    ]
                )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except (GpuHealthError, OSError) as error:
            click.echo(f"gpuhealth: {printable(str(error))}", err=True)
            ctx.exit(2)


@_with_config_option
@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, "--version", prog_name="gpuhealth")
def gpuhealth() -> None:
    """Keeps Slurm jobs off broken GPUs, explains failed jobs, and brings nodes back.

    Start with `gpuhealth demo`, which needs no GPU, Slurm or root. Exit status 2 means a usage
    error, a bad config or unreadable input.
    """


def main() -> None:
    os.umask(os.umask(0o022) | 0o022)
    for stream in (sys.stdout, sys.stderr):  # a C locale must not turn a name into a traceback
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    gpuhealth(prog_name="gpuhealth")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a shell's completion script.

    \b
    Examples:
      gpuhealth completion bash > /etc/bash_completion.d/gpuhealth
      gpuhealth completion fish > ~/.config/fish/completions/gpuhealth.fish
    """
    root = click.get_current_context().find_root().command
    script = get_completion_class(shell)
    assert script is not None  # click has one for each of the choices
    click.echo(script(root, {}, "gpuhealth", "_GPUHEALTH_COMPLETE").source())
