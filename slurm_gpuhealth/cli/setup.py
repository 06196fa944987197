"""The `install`, `doctor`, `config` and `checks` commands."""

import json
import os
from collections.abc import Iterator
from typing import Any, Optional

import click

from slurm_gpuhealth.checks.catalogue import all_checks, check_named
from slurm_gpuhealth.checks.overrides import Overrides
from slurm_gpuhealth.cli.options import given_config, json_option, settings
from slurm_gpuhealth.cli.remote import over_ssh
from slurm_gpuhealth.cli.render import (
    print_json,
    print_row,
    print_table,
    status_text,
)
from slurm_gpuhealth.config.load import FILE_VARIABLE
from slurm_gpuhealth.config.shown import shown_settings
from slurm_gpuhealth.model.codec import encode
from slurm_gpuhealth.model.text import pluralize
from slurm_gpuhealth.node.context import load_settings
from slurm_gpuhealth.setup import install as installer
from slurm_gpuhealth.setup.doctor import run_doctor

_DOCTOR_WIDTHS = (4, 12, 0)


@click.command()
@click.option(
    "--prefix",
    metavar="DIR",
    type=click.Path(file_okay=False),
    default=installer.DEFAULT_PREFIX,
    show_default=True,
    help="Where prolog/, epilog/, etc/ and lib/ go.",
)
@click.option("--spank", is_flag=True, help="Also build the SPANK plugin, lib/gpuhealth.so.")
@click.option(
    "--slurm-include",
    metavar="DIR",
    help="With --spank: where slurm/spank.h is, if not beside scontrol or in /usr/include.",
)
@json_option
def install(prefix: str, spank: bool, slurm_include: Optional[str], as_json: bool) -> None:
    """Install the hooks, and print the lines for slurm.conf.

    Run it on each node, and again after an upgrade. A file that you edited is kept. It does not
    touch slurm.conf. The hooks keep --config or $GPUHEALTH_CONFIG, $SLURM_CONF, and the folders
    of $LD_LIBRARY_PATH that hold NVIDIA's libraries.

    \b
    Examples:
      gpuhealth install
      gpuhealth install --spank
      gpuhealth install --prefix /usr/local/gpuhealth --config /etc/gpuhealth.toml
    """
    if slurm_include and not spank:
        raise click.UsageError("--slurm-include goes with --spank")
    env = {**installer.installed_environment(prefix), **os.environ}
    if config := given_config() or env.get(FILE_VARIABLE):
        load_settings(config)  # a bad one is refused now, not at the first job
    done = installer.install(prefix, given_config(), spank, slurm_include)
    for warning in done.warnings:
        click.echo(f"gpuhealth: {warning}", err=True)
    if as_json:
        print_json(encode(done))
        return
    # All but the lines themselves is a comment, so that they can be pasted with it.
    written = sum(file.state == "written" for file in done.files)
    click.echo(f"# {pluralize(written, 'file')} written under {prefix}")
    for file in done.files:
        if file.state == "kept":
            click.echo(f"# kept {file.path}, which was edited; ours is {file.new_version}")
    click.echo("# Put these lines in slurm.conf, and restart slurmctld and slurmd:")
    click.echo("\n".join(done.slurm_conf))
    if done.plugstack_conf:
        click.echo(
            "# Put this line in plugstack.conf. With it, Prolog= and Epilog= may be left out:"
        )
        click.echo("\n".join(done.plugstack_conf))


@click.command()
@json_option
@over_ssh(anywhere=True)
def doctor(as_json: bool) -> None:
    """Check this node's installation, and say how to fix what is wrong.

    Run it as root on a compute node. It changes nothing: the prolog is timed in observe mode,
    with a state directory of its own. Exit status 1 means a problem; a warning leaves it 0.

    \b
    Examples:
      gpuhealth doctor
      gpuhealth doctor -w 'gpu[001-256]' | grep -v ': ok'
    """
    results = []
    for result in run_doctor(given_config()):
        results.append(result)
        if not as_json:  # line by line, since a slow driver or controller can take a while
            print_row((status_text(result.status), result.check, result.message), _DOCTOR_WIDTHS)
            if result.fix:
                print_row(("", "fix:", result.fix), _DOCTOR_WIDTHS)
    statuses = [result.status for result in results]
    problems, warnings = statuses.count("fail"), statuses.count("warn")
    if as_json:
        overall = "fail" if problems else "warn" if warnings else "ok"
        print_json({"status": overall, "checks": [result._asdict() for result in results]})
    else:
        click.echo(f"{pluralize(problems, 'problem')}, {pluralize(warnings, 'warning')}")
    click.get_current_context().exit(1 if problems else 0)


@click.command()
@click.option("--node", metavar="NAME", help="Show the settings of this node, not of this machine.")
@json_option
def config(node: Optional[str], as_json: bool) -> None:
    """Show the effective settings, and check the config file.

    Prints TOML with every default filled in. Secrets are hidden.

    \b
    Examples:
      gpuhealth config
      gpuhealth config --config new.toml --node gpu017
    """
    effective = settings(node)
    document = shown_settings(effective)
    if as_json:
        print_json({"node": effective.node, "file": effective.file, **document})
        return
    source = json.dumps(effective.file) if effective.file else "the defaults alone"
    click.echo(f"# For node {json.dumps(effective.node)}, from {source}")
    for section, values in document.items():
        click.echo("\n".join(_section(section, values)))


@click.command()
@click.argument("name", required=False)
@json_option
def checks(name: Optional[str], as_json: bool) -> None:
    """Say what each check means, and what to do about it.

    A check whose severity is "fail" drains the node. A "staged" one depends on what it sees.

    \b
    Examples:
      gpuhealth checks
      gpuhealth checks remap-pending
      gpuhealth checks xid-79
    """
    config = settings()
    overrides = Overrides(config.checks)
    entries = [
        (
            check.name,
            overrides.choice(name or check.name) or check.severity,
            check.meaning,
            check.action,
        )
        for check in ([check_named(name, config)] if name else all_checks(config))
    ]
    if as_json:
        keys = ("check", "severity", "meaning", "action")
        print_json({"checks": [dict(zip(keys, entry)) for entry in entries]})
    else:
        rows = ((entry[0], status_text(entry[1]), entry[2], entry[3]) for entry in entries)
        print_table(("Check", "Severity", "Meaning", "Action"), rows)


def _section(name: str, values: dict[str, Any]) -> Iterator[str]:
    yield f"\n[{name}]"
    for key, value in values.items():
        yield f"# {key} is not set" if value is None else f"{_key(key)} = {_toml(value)}"


def _key(key: str) -> str:
    return key if key.isascii() and key.replace("-", "_").isidentifier() else _toml(key)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{_key(key)} = {_toml(item)}" for key, item in value.items() if item is not None)
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)
