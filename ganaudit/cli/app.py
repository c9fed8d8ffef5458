"""The typer application: command registration, shared flags and help formatting.

Each command imports its implementation when it runs, so that `--help` starts quickly.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

from ganaudit.cli.console import configure_stderr_logging
from ganaudit.runtime.version import __version__
from ganaudit.schema.base import FrozenModel
from ganaudit.schema.options import CliFlag, collect_flags

Command = Callable[..., None]
Overrides = dict[str, Any]  # the options passed on the command line, by field name

_WORKFLOW_ORDER = (
    *("init", "split", "lock", "track", "diagnose"),
    *("evaluate", "gate", "card", "compare"),
)
_VERBOSITY_KEY = "ganaudit.verbosity"


class OutcomeExit(Exception):
    """Propagates an outcome to `main`. `typer.Exit(1)` would be ambiguous: typer also uses 1."""


class WorkflowOrderGroup(TyperGroup):
    """A command group that lists the commands in `_WORKFLOW_ORDER` before all others."""

    def list_commands(self, ctx: Any) -> list[str]:
        return [*_WORKFLOW_ORDER, *(name for name in self.commands if name not in _WORKFLOW_ORDER)]


class GroupedHelpCommand(TyperCommand):
    """Typer's plain help, with flags grouped under headings and arguments shown without types.

    Only typer's rich help groups flags. It takes about 0.1 s longer to start, pads every line,
    and writes escape codes to CI logs. Both styles show an argument as `{CARD} <path>`.
    """

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        required_or_positional = [
            parameter
            for parameter in self.params
            if parameter.required or isinstance(parameter, TyperArgument)
        ]
        return [*(_get_help_row(item, ctx)[0] for item in required_or_positional), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows_by_heading = defaultdict(list)
        for parameter in self.params:
            default_heading = "Arguments" if isinstance(parameter, TyperArgument) else "Options"
            heading = getattr(parameter, "rich_help_panel", None) or default_heading
            rows_by_heading[heading].append(_get_help_row(parameter, ctx))
        for heading, rows in rows_by_heading.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def _get_help_row(parameter: Any, context: typer.Context) -> Any:
    """Return the display name and help text of `parameter`."""
    if isinstance(parameter, TyperArgument):
        return parameter.metavar or parameter.opts[0].upper(), parameter.help
    return parameter.get_help_record(context)


def format_example(command_line: str) -> str:
    """Return an epilog that shows `command_line`. The leading backspace disables wrapping."""
    return f"\b\nExample:\n  {command_line}"


def declare_option(metavar: str, help: str, **settings: Any) -> Any:
    """Return a typer option with `metavar` and `help`. The default must be stated in `help`."""
    return typer.Option(metavar=metavar, help=help, show_default=False, **settings)


def _accumulate_verbosity(context: typer.Context, count: int) -> int:
    """Add `count` to the `--verbose` total in `context.meta`, and return the new total."""
    total: int = context.meta.get(_VERBOSITY_KEY, 0) + count
    context.meta[_VERBOSITY_KEY] = total  # shared with the contexts of subcommands
    return total


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"ganaudit {__version__}")
        raise typer.Exit


ConfigFlag = Annotated[
    Path | None, declare_option("FILE", "The config file. Default: ./ganaudit.toml")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
VerboseFlag = Annotated[
    int,
    typer.Option(
        "--verbose",
        "-v",
        count=True,
        callback=_accumulate_verbosity,
        show_default=False,
        help="Log each stage to standard error. Repeat it for debug output.",
    ),
]

app = typer.Typer(
    cls=WorkflowOrderGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog=format_example(
        "ganaudit evaluate runs --train train --holdout holdout --generator dcgan"
    ),
)


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
    verbose: VerboseFlag = 0,
) -> None:
    """Decide whether a GAN checkpoint may be released, and show the evidence."""


def register_command(
    name: str, example: str, group: typer.Typer = app, **settings: Any
) -> Callable[[Command], Command]:
    """Return a decorator that registers a function as the command `name` and adds `--verbose`.

    Args:
        name: The command's name.
        example: A command line, shown at the end of the help.
        group: The application or subcommand group to register in.
        **settings: Passed to `typer.Typer.command`.
    """

    def register_function(command: Command) -> Command:
        @wraps(command)
        def run_logged_command(verbose: int, **arguments: Any) -> None:
            with configure_stderr_logging(verbose):
                command(**arguments)

        verbose_parameter = inspect.Parameter(
            "verbose", inspect.Parameter.KEYWORD_ONLY, default=0, annotation=VerboseFlag
        )
        parameters = inspect.signature(command).parameters.values()
        _set_parameters(run_logged_command, [*parameters, verbose_parameter])
        return group.command(
            name,
            cls=GroupedHelpCommand,
            short_help=(command.__doc__ or "").partition("\n")[0],  # typer would truncate it
            epilog=format_example(example),
            **settings,
        )(run_logged_command)

    return register_function


def add_option_flags(
    *, exclude: Collection[str] = (), **groups_by_heading: list[type[FrozenModel]]
) -> Callable[[Command], Command]:
    """Return a decorator that adds a flag for each option field in `groups_by_heading`.

    The command's first parameter receives the flags that were passed, as `Overrides`. Their values
    stay strings, for the option models to validate.

    Args:
        exclude: The names of the fields for which no flag is added.
        **groups_by_heading: The option groups to list under each heading of the help.
    """
    flag_parameters = [
        _build_parameter(name, flag, heading)
        for heading, groups in groups_by_heading.items()
        for group in groups
        for name, flag in collect_flags(group).items()
        if name not in exclude
    ]

    def add_flags(command: Command) -> Command:
        @wraps(command)
        def run_command_with_overrides(**arguments: Any) -> None:
            overrides = {}
            for parameter in flag_parameters:
                value = arguments.pop(parameter.name)
                if value or value == "":  # an empty string is kept, to be reported as an error
                    overrides[parameter.name] = value
            command(overrides, **arguments)

        _, *parameters = inspect.signature(command).parameters.values()
        _set_parameters(run_command_with_overrides, [*parameters, *flag_parameters])
        return run_command_with_overrides

    return add_flags


def _build_parameter(name: str, flag: CliFlag, heading: str) -> inspect.Parameter:
    value_type: Any = str if flag.metavar else bool
    if flag.is_repeatable:
        value_type = list[str]
    option = typer.Option(
        f"--{name.replace('_', '-')}", metavar=flag.metavar, help=flag.help, rich_help_panel=heading
    )
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _set_parameters(command: Command, parameters: list[inspect.Parameter]) -> None:
    """Set the signature of `command`, from which typer derives its flags, to `parameters`."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
