"""The commands of a release audit, from `init` to `gate`, and for its cards and its cache."""

import os
import sys
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ganaudit.cli.app import (
    ConfigFlag,
    JsonFlag,
    OutcomeExit,
    Overrides,
    add_option_flags,
    declare_option,
    register_command,
)
from ganaudit.cli.console import create_progress, print_lines, print_renderable
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.runtime.formatting import escape_control_characters, format_list
from ganaudit.schema.options import (
    BudgetOptions,
    CardOptions,
    DataOptions,
    EvaluatorOptions,
    GateOptions,
    GeneratorOptions,
    LockOptions,
    PolicyOptions,
    RecipeOptions,
    SamplingOptions,
    SplitOptions,
    SplitSizeOptions,
    TrialOptions,
)

if TYPE_CHECKING:
    from ganaudit.schema.card import Card

DEFAULT_CARD_DIRECTORY = Path("ganaudit-card")

CardArgument = Annotated[
    Path, typer.Argument(metavar="CARD", help="A card.json file, or its directory.")
]


@register_command("init", "ganaudit init")
def run_init() -> None:
    """Write a ganaudit.toml from the splits, generator and lock in this directory.

    Imports none of your code, and overwrites nothing.
    """
    from ganaudit.commands.init import initialize_config

    print_lines(*initialize_config().format_summary())


@register_command("split", "ganaudit split photos --group patient --holdout-size 15%")
@add_option_flags(Splits=[SplitSizeOptions], Data=[DataOptions])
def run_split(
    overrides: Overrides,
    data: Annotated[Path, typer.Argument(help="The dataset of real images to split.")],
    out: Annotated[
        Path, declare_option("DIR", "A new directory for the splits. Default: splits")
    ] = Path("splits"),
    config: ConfigFlag = None,
) -> None:
    """Copy DATA into train, tuning, holdout and audit splits, before training.

    The split is stratified by class. Near-duplicates and groups stay within one split.
    """
    from ganaudit.commands.split import register_splits, split
    from ganaudit.report.terminal import render_split_summary

    summary = split(data, out=out, config=config, progress=create_progress(), **overrides)
    print_renderable(render_split_summary(summary, out))
    print_lines("", *register_splits(summary, out, config))


@register_command("lock", "ganaudit lock --train train --holdout holdout")
@add_option_flags(
    Data=[SplitOptions, DataOptions, LockOptions, BudgetOptions], Measurement=[EvaluatorOptions]
)
def run_lock(
    overrides: Overrides,
    config: ConfigFlag = None,
    extend: Annotated[
        int | None, declare_option("N", "Add N trials to the budget. The ledger records it.")
    ] = None,
    reason: Annotated[
        str | None, declare_option("TEXT", "The reason for --extend, shown on later cards.")
    ] = None,
) -> None:
    """Freeze the splits, evaluators and classes, or verify the data against the lock."""
    from ganaudit.commands.lock import create_or_verify_lock, extend_budget, open_ledger

    if extend is not None or reason is not None:
        ledger = extend_budget(config, overrides, extend, reason)
    else:
        summary = create_or_verify_lock(config, overrides, create_progress())
        holdout_count = summary.holdout.images if summary.holdout else 0
        print_lines(
            f"{'Made' if summary.made_by_this_audit else 'The data matches'} lock "
            f"{summary.digest[:12]}, with classes from {summary.family_source}.",
            f"{summary.train.images:,} training and {holdout_count:,} holdout images "
            f"({summary.set_aside:,} excluded as duplicates).",
        )
        ledger = open_ledger(config, overrides)
    print(f"{ledger.spent_trials} of its {ledger.budget} trials are spent.")


@register_command("selftest", "ganaudit selftest --samples 5000")
@add_option_flags(
    Data=[SplitOptions, DataOptions, LockOptions],
    Measurement=[EvaluatorOptions, SamplingOptions],
    Result=[PolicyOptions],
)
def run_selftest(overrides: Overrides, config: ConfigFlag = None, json: JsonFlag = False) -> None:
    """Inject known faults into your training data, and show which an audit detects.

    Exits with 0 if all are detected and clean data passes, 1 if any verdict is wrong, and 3 if
    some are inconclusive.
    """
    from ganaudit.commands.selftest import selftest
    from ganaudit.report.terminal import render_selftest_summary

    result = selftest(config=config, progress=create_progress(), **overrides)
    if json:
        print(result.model_dump_json(indent=1))
    else:
        print_renderable(render_selftest_summary(result))
    raise OutcomeExit(result.outcome)


@register_command(
    "evaluate",
    "ganaudit evaluate runs --train train --holdout holdout --generator dcgan",
    # Unknown arguments are rejected below, after any earlier card has been moved away.
    context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
)
@add_option_flags(
    Data=[SplitOptions, DataOptions, LockOptions, BudgetOptions],
    Generator=[GeneratorOptions],
    Measurement=[EvaluatorOptions, SamplingOptions],
    Result=[TrialOptions, PolicyOptions, RecipeOptions, CardOptions],
)
def run_evaluate(
    overrides: Overrides,
    context: typer.Context,
    checkpoint_dir: Annotated[
        Path, typer.Argument(help="The checkpoints: one subdirectory or file per seed.")
    ],
    config: ConfigFlag = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Show the runs found and a time estimate, with no audit."),
    ] = False,
    server: Annotated[
        str | None,
        declare_option(
            "URL", "Submit to this audit service, with $GANAUDIT_TOKEN. Default: audit locally."
        ),
    ] = None,
) -> None:
    """Audit checkpoints and write the evidence card.

    Exits with 0 for pass, 1 for fail, 2 if it could not run, and 3 for inconclusive.
    """
    from ganaudit.project.outputs import prepare_output_directory

    if context.args:
        if not dry_run:
            prepare_output_directory(checkpoint_dir, config, overrides, DEFAULT_CARD_DIRECTORY)
        raise ConfigurationError(_describe_extra_arguments([str(checkpoint_dir), *context.args]))
    if not dry_run:
        card = _run_and_print_audit(checkpoint_dir, config, overrides, server)
        raise OutcomeExit(card.verdict)
    if server is None:
        _print_dry_run(checkpoint_dir, config, overrides)
    else:
        _print_upload_files(checkpoint_dir, config, overrides)


def _describe_extra_arguments(arguments: list[str]) -> str:
    flags = [argument.partition("=")[0] for argument in arguments if argument.startswith("-")]
    if flags:
        return f"evaluate has no flag {flags[0]}. See `ganaudit evaluate --help`."
    return (
        f"evaluate expects one CHECKPOINT_DIR, but got {format_list(arguments, 3)}. Pass the "
        "directory that contains all the seeds."
    )


def _run_and_print_audit(
    checkpoints: Path, config: Path | None, overrides: Overrides, server: str | None
) -> Card:
    """Audit `checkpoints` locally or on `server`, print the summary, and return the card."""
    from ganaudit.report.formats import render_markdown
    from ganaudit.report.terminal import render_card_summary

    arguments = (checkpoints, config, overrides, create_progress(), DEFAULT_CARD_DIRECTORY)
    with redirect_stdout(sys.stderr):  # the user's generator may print
        if server is None:
            from ganaudit.commands.evaluate import run_audit

            card, output_directory = run_audit(*arguments)
        else:
            from ganaudit.service.client import run_remote_audit

            card, output_directory = run_remote_audit(server, *arguments)
    print_renderable(render_card_summary(card))
    print_lines(f"Card: {Path(output_directory or '', 'card.html')}")
    if summary_path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(summary_path).open("a", encoding="utf-8") as file:
            file.write(f"\n{render_markdown(card)}")
    return card


def _print_dry_run(checkpoints: Path, config: Path | None, overrides: Overrides) -> None:
    from ganaudit.commands.dry_run import execute_dry_run
    from ganaudit.report.terminal import render_dry_run_summary

    with redirect_stdout(sys.stderr):
        result, preview_path = execute_dry_run(
            checkpoints, config, overrides, create_progress(), DEFAULT_CARD_DIRECTORY
        )
    print_renderable(render_dry_run_summary(result))
    print_lines(f"Samples beside training images (private): {preview_path}")


def _print_upload_files(checkpoints: Path, config: Path | None, overrides: Overrides) -> None:
    from ganaudit.service.client import preview_upload

    manifest = preview_upload(
        checkpoints, config, overrides, create_progress(), DEFAULT_CARD_DIRECTORY
    )
    print_lines(*(path.as_posix() for path in manifest.files))


@register_command("gate", "ganaudit gate ganaudit-card --checkpoint G.pt --lock ganaudit.lock")
@add_option_flags(
    Checks=[PolicyOptions, GateOptions, GeneratorOptions],
    exclude=GeneratorOptions.model_fields.keys() - {"generator", "code"},
)
def run_gate(
    overrides: Overrides,
    card_path: CardArgument,
    checkpoint: Annotated[
        list[Path] | None,
        declare_option(
            "PATH", "A file or directory to release, which must match the audited one. Repeatable."
        ),
    ] = None,
    config: ConfigFlag = None,
) -> None:
    """Verify a card, and judge its evidence again under the gate's policy.

    Exits with 0 for pass, 1 for fail or a rejected card, 2 if it could not run, and 3 for
    inconclusive.
    """
    from ganaudit.commands.gate import gate
    from ganaudit.report.descriptions import format_gate_decision

    decision = gate(card_path, checkpoint=checkpoint or None, config=config, **overrides)
    print(format_gate_decision(decision))
    raise OutcomeExit(decision.verdict)


@register_command("card", "ganaudit card ganaudit-card --format junit > junit.xml")
def run_card(
    card_path: CardArgument,
    format: Annotated[
        str | None,
        declare_option("NAME", "The export format: html, md, junit, csv or hf (a model card)."),
    ] = None,
    out: Annotated[
        Path | None,
        declare_option(
            "PATH", "An output file, or a directory for all formats. Default: standard output."
        ),
    ] = None,
) -> None:
    """Export a stored card. With no flag, print its summary."""
    from ganaudit.commands.card import export_card, get_export_format
    from ganaudit.lock.comparability import recompute_card_verdict
    from ganaudit.report.terminal import render_card_summary

    card_format = get_export_format(format) if format else None
    card, warning = recompute_card_verdict(card_path)
    if warning:
        print(escape_control_characters(warning), file=sys.stderr)
    if out:
        for path in export_card(card, card_path, card_format, out):
            print_lines(str(path))
    elif card_format:
        sys.stdout.buffer.write(card_format.render(card).encode())
    else:
        print_renderable(render_card_summary(card))


@register_command("compare", "ganaudit compare release/card.json ganaudit-card")
def run_compare(
    card_paths: Annotated[
        list[Path],
        typer.Argument(metavar="CARD CARD...", help="The card.json files, or their directories."),
    ],
    json: JsonFlag = False,
) -> None:
    """Compare cards that share a lock and protocol, each against the first."""
    from ganaudit.commands.compare import compare
    from ganaudit.report.terminal import render_comparison_summary

    result = compare(*card_paths)
    if json:
        print(result.model_dump_json(indent=1))
    else:
        print_renderable(render_comparison_summary(result))


@register_command("cache", "ganaudit cache --clear")
def run_cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete all entries except the pretrained weights.")
    ] = False,
) -> None:
    """Show the cache's location and size, or clear it.

    GANAUDIT_CACHE sets the directory, and GANAUDIT_CACHE_LIMIT the size above which the least
    recently used entries are evicted.
    """
    from ganaudit.runtime import cache

    size_limit = cache.get_size_limit()
    print_lines(f"Cache: {cache.create_private_root()}")
    if clear:
        print_lines(f"Deleted {_format_size(cache.evict_entries(target_size=0))}.")
    namespace_sizes = Counter[str]()
    for entry in cache.list_entries():
        namespace_sizes[entry.namespace] += entry.size
    for namespace, size in namespace_sizes.most_common():
        print_lines(f"  {namespace:12}{_format_size(size):>12}")
    total_size = namespace_sizes.total()
    print_lines(f"{_format_size(total_size)} used, of a limit of {_format_size(size_limit)}.")


def _format_size(byte_count: int) -> str:
    from pydantic import ByteSize

    return ByteSize(byte_count).human_readable(separator=" ")
