"""Define and parse the options that commands share, and load the settings."""

import os
import re
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, Optional, TypeVar, Union

import click

from slurm_gpuhealth.config.load import DEFAULT_FILE, config_file
from slurm_gpuhealth.config.schema import Config
from slurm_gpuhealth.model.errors import GpuHealthError
from slurm_gpuhealth.model.text import printable
from slurm_gpuhealth.node.context import Context, load_settings
from slurm_gpuhealth.slurm.hostlist import expand

Command = TypeVar("Command", bound=Callable[..., Any])
CONFIG_KEY = "gpuhealth.config"
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]  # generic in newer click
    """An option type that runs a parser, whose ValueError says what to type."""

    name = "text"

    def __init__(self, parse: Callable[[str], object]) -> None:
        self._parse = parse

    def convert(
        self, value: Any, param: Optional[click.Parameter], ctx: Optional[click.Context]
    ) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


class ForgottenFlag(click.Command):
    """A command that answers a stray argument with the flag that it most likely lacks."""

    allow_extra_args = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        stray = super().parse_args(ctx, args)
        if stray and not ctx.resilient_parsing:
            takes_nodes = any("-w" in option.opts for option in self.params)
            hint = "name nodes with -w" if takes_nodes else "name a job's output with --job-log"
            ctx.fail(f"Got unexpected extra argument ({printable(' '.join(stray))}); {hint}")
        return stray


def given_config() -> Optional[str]:
    """Return the value of --config, given before or after the command's name."""
    given: Optional[str] = click.get_current_context().meta.get(CONFIG_KEY)
    return given


def settings(node: Optional[str] = None) -> Config:
    given = given_config()
    by_default = not given and config_file() == DEFAULT_FILE
    if by_default and os.geteuid() != 0 and not os.access(DEFAULT_FILE, os.R_OK):
        click.echo(
            f"gpuhealth: {DEFAULT_FILE} is readable only by root; using the defaults", err=True
        )
        given = os.devnull
    return load_settings(given, node)


def node_context() -> Context:
    return Context(settings())


def json_option(command: Command) -> Command:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)


def parse_duration(text: str) -> float:
    """Parse 90m, 12h, 7d or 1d12h into seconds, or raise ValueError."""
    if not re.fullmatch(r"(?:\d{1,6}(?:\.\d{1,6})?[smhdw]){1,5}", text):
        raise ValueError("give a length of time with its unit, such as 90m, 12h or 7d")
    return sum(float(size) * _UNIT_SECONDS[unit] for size, unit in re.findall(r"([\d.]+)(.)", text))


def parse_moment(text: str) -> float:
    """Parse a time, a date or an age into seconds since the epoch, or raise ValueError."""
    try:
        return time.time() - parse_duration(text)
    except ValueError:
        pass
    try:
        if re.fullmatch(r"@?\d{9,10}(\.\d+)?", text):
            return float(text.lstrip("@"))
        if re.fullmatch(r"\d\d:\d\d(:\d\d)?", text):
            text = f"{datetime.now():%Y-%m-%d}T{text}"
        return datetime.fromisoformat(re.sub("Z$", "+00:00", text)).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            "give 2026-03-01, 2026-03-01T14:00, 14:00, or 2h for 2 hours ago"
        ) from None


def since_option(default: Optional[str] = None) -> Callable[[Command], Command]:
    return click.option(
        "--since",
        metavar="TIME",
        type=Parsed(parse_moment),
        default=default,
        show_default=default is not None,
        help="From this time on: 2026-03-01T14:00, 14:00, or 2h for 2 hours ago.",
    )


def node_set(
    context: click.Context, option: click.Parameter, sets: Union[str, Sequence[str], None]
) -> Optional[Sequence[str]]:
    """Expand a node set, or all those of an option that was given more than once."""
    if sets is None or sets == ():
        return None
    text = sets if isinstance(sets, str) else ",".join(sets)
    names = expand(text)
    if not names:
        raise GpuHealthError(f"'{text}' names no node")
    return names


def live_option(command: Command) -> Command:
    help_text = "Ask the nodes over ClusterShell, in place of reading paths.fleet."
    return click.option("--live", is_flag=True, help=help_text)(command)


def nodes_option(
    help_text: str = "Only these, as gpu[01-16].", required: bool = False
) -> Callable[[Command], Command]:
    """Add -w. Without `multiple`, click would drop all but the last one in silence."""
    return click.option(
        "-w",
        "--nodes",
        metavar="NODESET",
        multiple=True,
        required=required,
        callback=node_set,
        help=help_text,
    )


def named_nodes(sets: Sequence[str], nodes: Optional[Sequence[str]]) -> list[str]:
    """Return the nodes that were named as arguments or with -w."""
    named = expand(",".join(sets))
    if sets and not named:
        raise GpuHealthError(f"'{' '.join(sets)}' names no node")
    return list(dict.fromkeys((*named, *(nodes or ()))))


def fleet_options(command: Command) -> Command:
    return nodes_option()(live_option(json_option(command)))
