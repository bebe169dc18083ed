"""The commands, each beside its terminal output. `main` imports every module here, and `@command()` does the rest.

A command's docstring is its help: a summary of one short sentence, what its arguments mean, and then `Examples:`.
All these modules are imported at start-up, so they import the ledger, but for its errors and `wording`, inside the
functions that need it.
"""

import re
from collections.abc import Callable
from inspect import cleandoc
from typing import Any, TypeVar

import typer
from typer.core import TyperCommand, TyperGroup

_Function = TypeVar("_Function", bound=Callable[..., None])

_RANGE = re.compile(r"(; )?([\d.]+<=)?x[<>]=[\d.]+")


class _HelpWithExamples:
    """Prints the examples last, and never wraps them, so that they can be pasted."""

    help: str | None

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(cleandoc(self.help or "").partition("Examples:")[0].strip())

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for example in (self.help or "").partition("Examples:")[2].strip().splitlines():
                formatter.write(f"  {example.strip()}\n")


class _Command(_HelpWithExamples, TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Gives each argument's metavar as it is. Releases of typer differ in the brackets that they add."""
        return ["[OPTIONS]", *(str(one.metavar) for one in self.params if one.param_type_name == "argument")]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Leaves out typer's notation for a range, such as 1<=x<=64. A value outside it gets an error that says so."""
        records = filter(None, (one.get_help_record(ctx) for one in self.get_params(ctx)))
        with formatter.section("Options"):
            formatter.write_dl([(names, _RANGE.sub("", text).removesuffix("[]").rstrip()) for names, text in records])


class _Group(_HelpWithExamples, TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return sorted(self.commands)


# Plain help text, because Rich's takes longer to import than all the rest.
app = typer.Typer(
    cls=_Group, no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
)


def command(name: str | None = None, *, of: typer.Typer = app) -> Callable[[_Function], _Function]:
    """Registers a function as a command, or as a subcommand `of` a group. The default name is the function's."""
    return of.command(name, cls=_Command)


def group(name: str, help_text: str) -> typer.Typer:
    """Registers a command that has subcommands."""
    subcommands = typer.Typer(cls=_Group, no_args_is_help=True, rich_markup_mode=None, help=help_text)
    app.add_typer(subcommands, name=name)
    return subcommands
