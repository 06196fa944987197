"""Write a man page for each command, from its help."""

import inspect
from collections.abc import Iterator

import click

from slurm_gpuhealth import __version__
from slurm_gpuhealth.cli.main import gpuhealth
from slurm_gpuhealth.hook import USAGE

_ESCAPES = {"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga", "~": r"\(ti", "^": r"\(ha"}
_MANUAL = "/usr/share/doc/slurm-gpuhealth/README.md"


def man_pages() -> Iterator[tuple[str, str]]:
    """Yield each page's name and its roff."""
    yield from _pages(_context(gpuhealth, "gpuhealth", None))
    yield _page("gpuhealth-hook", "What Slurm runs", {"DESCRIPTION": _verbatim(USAGE)})


def _context(command: click.Command, name: str, parent: "click.Context | None") -> click.Context:
    return click.Context(command, parent, name, **command.context_settings)


def _pages(context: click.Context) -> Iterator[tuple[str, str]]:
    command = context.command
    names = command.list_commands(context) if isinstance(command, click.Group) else []
    below = [_context(command.get_command(context, name), name, context) for name in names]
    below = [each for each in below if not each.command.hidden]
    options = filter(None, (each.get_help_record(context) for each in command.get_params(context)))
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    paragraphs = inspect.cleandoc(command.help or "").split("\n\n")
    sections = {
        "SYNOPSIS": _text(usage),
        "DESCRIPTION": ".PP\n".join(map(_paragraph, paragraphs)),
        "OPTIONS": "".join(_item(*option) for option in options),
        "COMMANDS": "".join(_item(f"{_name(each)}(1)", _summary(each)) for each in below),
    }
    yield _page(_name(context), _summary(context), sections)
    for each in below:
        yield from _pages(each)


def _page(name: str, summary: str, sections: dict[str, str]) -> tuple[str, str]:
    related = _MANUAL if name == "gpuhealth" else f"gpuhealth(1), {_MANUAL}"
    sections = {"NAME": _text(f"{name} - {summary}"), **sections, "SEE ALSO": _text(related)}
    body = "".join(f".SH {heading}\n{text}" for heading, text in sections.items() if text)
    return name, f'.TH {name.upper()} 1 "" "slurm-gpuhealth {__version__}"\n.nh\n.ad l\n{body}'


def _name(context: click.Context) -> str:
    return context.command_path.replace(" ", "-")


def _summary(context: click.Context) -> str:
    return context.command.get_short_help_str(200).rstrip(".")


def _paragraph(text: str) -> str:
    """Return a paragraph of help. click does not wrap one that begins with a backspace."""
    return _verbatim(text[2:]) if text.startswith("\b\n") else _text(" ".join(text.split()))


def _item(term: str, meaning: str) -> str:
    return f".TP\n.B {_text(term)}{_paragraph(meaning)}"


def _verbatim(text: str) -> str:
    return f".nf\n{_text(text)}.fi\n"


def _text(text: str) -> str:
    """Return lines that roff prints as they are, so that an example can be pasted."""
    escaped = "".join(
        _ESCAPES.get(each, each if each.isascii() else rf"\[u{ord(each):04X}]") for each in text
    )
    return "".join(
        ("\\&" if line.startswith(".") else "") + f"{line}\n" for line in escaped.splitlines()
    )
