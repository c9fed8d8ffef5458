"""Commands that analyse a generator without a verdict: `score`, `track`, `diagnose` and `lab`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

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
from ganaudit.runtime.files import get_default_output_directory
from ganaudit.schema.base import normalize_keys
from ganaudit.schema.options import (
    DataOptions,
    EvaluatorOptions,
    GeneratorOptions,
    LockOptions,
    LogOptions,
    PolicyOptions,
    SamplingOptions,
    SplitOptions,
)


def _declare_statistics_option(metavar: str, help: str) -> Any:
    return declare_option(metavar, help, rich_help_panel="Statistics files")


@register_command("score", "ganaudit score --real photos --generated samples.npz --json")
@add_option_flags(
    Data=[DataOptions],
    Generator=[GeneratorOptions],
    Measurement=[EvaluatorOptions, SamplingOptions],
)
def run_score(
    overrides: Overrides,
    real: Annotated[str, declare_option("DATA", "The real images, or their statistics file.")],
    generated: Annotated[
        str | None,
        declare_option("DATA", "The generated images, their statistics file, or one checkpoint."),
    ] = None,
    protocol: Annotated[
        str | None,
        declare_option("NAME", "Enforce a protocol: fid50k, which is FID as papers report it."),
    ] = None,
    statistics_by: Annotated[
        str | None,
        _declare_statistics_option("NAME", "The evaluator behind another tool's mu and sigma."),
    ] = None,
    save_real: Annotated[
        Path | None, _declare_statistics_option("FILE.npz", "Save the real images' mu and sigma.")
    ] = None,
    save_generated: Annotated[
        Path | None, _declare_statistics_option("FILE.npz", "Save the samples' mu and sigma.")
    ] = None,
    lock: Annotated[
        Path | None,
        declare_option("DIR", "Use this lock's classifier. Default: train one on --real."),
    ] = None,
    config: ConfigFlag = None,
    json: JsonFlag = False,
) -> None:
    """Compute FID, KID, precision, recall and more, with no lock and no verdict."""
    from ganaudit.commands.score import score
    from ganaudit.report.terminal import render_score_summary

    with redirect_stdout(sys.stderr):  # the user's generator may print
        result = score(
            real,
            generated,
            config=config,
            progress=create_progress(),
            lock=lock,
            protocol=protocol,
            statistics_by=statistics_by,
            save_real=save_real,
            save_generated=save_generated,
            **overrides,
        )
    if json:
        print(result.model_dump_json(indent=1))
    else:
        print_renderable(render_score_summary(result))


@register_command("track", "ganaudit track runs/seed0")
@add_option_flags(
    Data=[SplitOptions, DataOptions, LockOptions],
    Generator=[GeneratorOptions],
    Measurement=[EvaluatorOptions, SamplingOptions],
    Result=[PolicyOptions],
    exclude=["no_holdout", "snapshot"],
)
def run_track(
    overrides: Overrides,
    run_dir: Annotated[Path, typer.Argument(help="The directory of one training run's snapshots.")],
    out: Annotated[
        Path | None,
        declare_option("DIR", "The output directory. Default: ./ganaudit-track/RUN_DIR"),
    ] = None,
    config: ConfigFlag = None,
    json: JsonFlag = False,
) -> None:
    """Score each snapshot of a training run on the tuning split, and recommend one.

    Spends no trial, and scores only new snapshots. Exits with 1 if none can be recommended.
    """
    from ganaudit.commands.track import track
    from ganaudit.report.track import render_track_summary

    out = out or get_default_output_directory("track", run_dir)
    with redirect_stdout(sys.stderr):  # the user's generator may print
        result = track(run_dir, out=out, config=config, progress=create_progress(), **overrides)
    if json:
        print(result.model_dump_json(indent=1))
    else:
        print_renderable(render_track_summary(result))
        if result.command:
            print_lines(f"  {result.command}")
        print_lines("", f"Curves: {out / 'track.html'}")
    if not result.recommended_snapshot:
        raise OutcomeExit("fail")


@register_command("diagnose", "ganaudit diagnose runs/seed0 --column critic_loss=errD")
@add_option_flags(Options=[LogOptions])
def run_diagnose(
    overrides: Overrides,
    run_dir: Annotated[Path, typer.Argument(help="One training run's directory, or one log file.")],
    track: Annotated[
        Path | None,
        declare_option("FILE", "The output of `ganaudit track`. Default: ./ganaudit-track/RUN_DIR"),
    ] = None,
    out: Annotated[
        Path | None,
        declare_option("DIR", "The output directory. Default: ./ganaudit-diagnosis/RUN_DIR"),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Read a training run's logs, and report the likely cause of a failure.

    Exits with 0 for any diagnosis: only an audit passes or fails a run.
    """
    from ganaudit.commands.diagnose import diagnose
    from ganaudit.report.terminal import render_diagnosis_summary

    out = out or get_default_output_directory("diagnosis", run_dir)
    columns = normalize_keys(LogOptions.validate_input(overrides, "Options").column)
    result = diagnose(run_dir, columns=columns, track=track, out=out)
    if json:
        print(result.model_dump_json())
    else:
        print_renderable(render_diagnosis_summary(result))
        print_lines("", f"Plots: {out / 'diagnosis.html'}")


@register_command("lab", "ganaudit lab --out lab --part games --part categorical")
def run_lab(
    out: Annotated[
        Path,
        declare_option(
            "DIR", "The directory for plots, summary.json and trajectories. Default: ganaudit-lab"
        ),
    ] = Path("ganaudit-lab"),
    part: Annotated[
        list[str] | None,
        declare_option(
            "NAME",
            "The experiments to run: games, categorical, objectives, failures or remedies. "
            "Repeatable. Default: all.",
        ),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Run small GAN stability experiments with known results.

    The first three parts take seconds, and the others minutes. Exits with 1 if a control fails.
    """
    from ganaudit.commands import lab
    from ganaudit.report.terminal import render_lab_summary

    result = lab.run_lab(out, parts=part, progress=create_progress())
    if json:
        print(result.model_dump_json(indent=1))
    else:
        print_renderable(render_lab_summary(result))
        print_lines("", f"Plots: {out / 'lab.html'}")
    if not result.passed:
        raise OutcomeExit("fail")
