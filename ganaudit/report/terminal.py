"""Render each command's result for a terminal or a CI log.

The output fits 80 columns, and conveys nothing by colour alone.
"""

from collections.abc import Iterable
from pathlib import Path

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from ganaudit.report import descriptions, tables
from ganaudit.report.tables import TextTable
from ganaudit.runtime.formatting import escape_control_characters, format_count, format_list
from ganaudit.schema.card import Card, Outcome
from ganaudit.schema.diagnosis import Diagnosis, FailureCause
from ganaudit.schema.results import (
    ComparisonResult,
    DryRunResult,
    ExperimentResult,
    LabResult,
    ScoreProtocol,
    ScoreResult,
    SelfTestResult,
    SplitSummary,
)

_OUTCOME_STYLES: dict[Outcome, str] = {
    "pass": "bold green",
    "fail": "bold red",
    "inconclusive": "bold yellow",
}
_STANDING_STYLES = {"sound": "bold", "faulty": "bold red", "open": "bold yellow"}

# Self-test labels by verdict, and conclusions by outcome.
_CLEAN_TRIAL_LABELS = {"pass": "passed", "fail": "FALSELY FAILED", "inconclusive": "undecided"}
_FAULTY_TRIAL_LABELS = {"pass": "MISSED", "fail": "caught", "inconclusive": "undecided"}
_SELFTEST_CONCLUSIONS = {
    "pass": "Clean data passes, and every fault is caught.",
    "fail": "Some verdicts are wrong. For what was missed, try another evaluator or limit.",
    "inconclusive": "No verdict is wrong, but some need more samples or more real images.",
}

# By the sides of a score that were given as precomputed statistics.
_INTERVAL_NOTES = {
    (): [],
    ("real",): ["The interval is the samples' alone: it takes the real statistics as exact."],
    ("generated",): [
        "The interval is the real images' alone: it takes the samples' statistics as exact."
    ],
    ("real", "generated"): ["There is no interval: statistics do not show how images vary."],
}


def render_card_summary(card: Card) -> RenderableType:
    """Render the runs, summary metrics, findings and verdict of `card`."""
    evidence = card.evidence
    shared_notes = descriptions.list_shared_notes(evidence)
    runs = [(run.name, descriptions.describe_run(run, shared_notes)) for run in evidence.runs]
    if shared_notes:
        runs.append(("all runs", "; ".join(shared_notes)))

    metrics: list[RenderableType] = []
    metric_table = tables.build_summary_table(evidence)
    if metric_table.rows and evidence.protocol:
        sample_sizes = descriptions.describe_sample_sizes(evidence.protocol)
        metrics = [render_table(metric_table), render_text(f"{sample_sizes}.", "dim")]

    finding_rows = [
        [
            _render_outcome(finding.outcome),
            render_text(finding.criterion, "bold"),
            render_text(finding.message),
        ]
        for finding in card.findings
    ]
    return join_paragraphs(
        [render_text(descriptions.describe_scope(card), "bold"), _render_definitions(runs)],
        map(render_text, descriptions.list_evidence_notes(evidence)),
        metrics,
        [_render_grid(finding_rows)],
        [render_text(f"Not assessed: {descriptions.describe_omissions(card)}.", "dim")],
        [Text.assemble(_render_outcome(card.verdict), ": ", render_text(card.summary, "bold"))],
    )


def render_dry_run_summary(dry_run: DryRunResult) -> RenderableType:
    """Render the inputs, estimated duration and undecidable criteria of `dry_run`."""
    runs = [(run.name, descriptions.describe_run(run)) for run in dry_run.runs]
    paragraphs: list[Iterable[RenderableType]] = [
        [render_text("Dry run: nothing was measured, and no trial was spent.", "bold")],
        [_render_definitions([*runs, *dry_run.splits.items()])],
        map(render_text, dry_run.notes),
    ]
    if dry_run.seconds:
        paragraphs.append([render_text(_describe_durations(dry_run.seconds))])
        paragraphs.append(_render_undecidable_criteria(dry_run.undecidable))
    return join_paragraphs(*paragraphs)


def _render_undecidable_criteria(messages: dict[str, str]) -> list[RenderableType]:
    if not messages:
        message = "This much data can decide each criterion, for samples like real images."
        return [render_text(message)]
    rows = [[render_text(name, "bold"), render_text(text)] for name, text in messages.items()]
    heading = render_text("Even a perfect generator would leave at least these undecided:")
    return [heading, _render_grid(rows)]


def _describe_durations(seconds_by_stage: dict[str, float]) -> str:
    """Format the total of `seconds_by_stage`, and each stage over 5% of it in descending order."""
    total_seconds = sum(seconds_by_stage.values())
    slowest_first = sorted(seconds_by_stage.items(), key=lambda item: -item[1])
    stages = format_list(
        f"{stage} {_format_duration(seconds)}"
        for stage, seconds in slowest_first
        if seconds > total_seconds / 20
    )
    total = _format_duration(total_seconds)
    return f"With an empty cache, the audit takes roughly {total} here: {stages}."


def _format_duration(seconds: float) -> str:
    if seconds > 2 * 3600:
        return f"{seconds / 3600:.1f} h"
    if seconds > 100:
        return f"{seconds / 60:.0f} min"
    return f"{max(seconds, 1):.0f} s"


def render_selftest_summary(result: SelfTestResult) -> RenderableType:
    """Render the outcome of each simulated run in `result`, and the overall conclusion."""
    rows = []
    for trial in result.trials:
        labels = _CLEAN_TRIAL_LABELS if trial.fault is None else _FAULTY_TRIAL_LABELS
        fault = render_text(trial.fault or "clean real images")
        outcome = render_text(labels[trial.verdict], _OUTCOME_STYLES[trial.outcome])
        rows.append([fault, outcome, render_text(format_list(trial.criteria))])

    evaluators = format_list(result.evaluators)
    sizes = (
        f"Each simulated run had {result.samples:,} samples, against {result.holdout:,} real "
        "images."
    )
    if (result.samples, result.holdout) != result.asked:
        sample_count, holdout_count = result.asked
        sizes += f" An audit has {sample_count:,} against {holdout_count:,}, and can decide more."
    title = f"Self-test of the {result.policy} policy, measured with {evaluators}"
    return join_paragraphs(
        [render_text(title, "bold")],
        [_render_grid(rows)],
        [render_text(sizes, "dim")],
        [render_text(_SELFTEST_CONCLUSIONS[result.outcome], _OUTCOME_STYLES[result.outcome])],
    )


def render_comparison_summary(comparison: ComparisonResult) -> RenderableType:
    """Render the differences of each card in `comparison` from the first, for each evaluator."""
    legend = []
    paragraphs = []
    for number, card in enumerate(comparison.cards, start=1):
        runs = format_count(card.runs, "run")
        legend.append(
            render_text(f"#{number}  {card.name}: {runs}, {card.verdict} ({card.policy})")
        )
        for evaluator in card.differences if number > 1 else []:
            table = tables.build_comparison_table(comparison.cards[0], card, number, evaluator)
            paragraphs.append([render_table(table)])
    caveats = [render_text(text, "dim") for text in tables.list_comparison_caveats(comparison)]
    return join_paragraphs(legend, *paragraphs, caveats)


def render_score_summary(score: ScoreResult) -> RenderableType:
    """Render each metric of `score` with its interval and, if present, its real reference value."""
    if not score.metrics:
        return join_paragraphs(map(render_text, score.notes))
    real_reference = score.yardstick
    protocol = score.protocol
    header = ["Metric", "Value", "95% interval"]
    notes = [_describe_score_sizes(protocol), *_INTERVAL_NOTES[tuple(protocol.statistics)]]
    if real_reference:
        header.append("Real data")
        notes.append(
            f"Real data: {real_reference.compared:,} real images against "
            f"{real_reference.holdout:,} others."
        )

    rows = []
    for evaluator, metrics in score.metrics.items():
        for metric, estimate in metrics.items():
            # Papers report two decimals, so a named protocol does too.
            value = f"{estimate.value:,.2f}" if protocol.name else tables.format_estimate(estimate)
            name = tables.format_metric_name(metric, evaluator)
            row = [name, value, tables.format_interval(estimate)]
            if real_reference:
                real_estimate = real_reference.metrics.get(evaluator, {}).get(metric)
                row.append(tables.format_estimate(real_estimate))
            rows.append(row)
    return join_paragraphs(
        [render_text(f"Protocol: {protocol.name}", "bold")] if protocol.name else [],
        [render_table(TextTable(header=header, rows=rows))],
        map(render_text, [*notes, *score.notes]),
    )


def _describe_score_sizes(protocol: ScoreProtocol) -> str:
    sample_count = f"{protocol.compared:,}" if protocol.compared else "An unknown number of"
    real_count = f"{protocol.holdout:,}" if protocol.holdout else "an unknown number of"
    size = f", at {protocol.size[1]} x {protocol.size[0]} pixels" if protocol.size else ""
    return f"{sample_count} samples against {real_count} real images{size}."


def render_split_summary(summary: SplitSummary, directory: Path) -> RenderableType:
    """Render the image counts in `summary`, for the splits written to `directory`."""
    splits = summary.parts.values()
    train = summary.parts["train"]
    classes = sorted(train.families, key=train.families.__getitem__)[: tables.MAX_DISPLAYED_CLASSES]
    rows = [[name, *(f"{split.families[name]:,}" for split in splits)] for name in sorted(classes)]
    rows.append(["All images", *(f"{split.images:,}" for split in splits)])
    if train.groups:
        rows.append(["Groups", *(f"{split.groups:,}" for split in splits)])

    if summary.near_duplicates:
        notes = [
            f"Kept {format_count(summary.near_duplicates, 'image')} with their near-duplicates."
        ]
    else:
        notes = ["No held-out image duplicates an image of another split."]
    if len(classes) < len(train.families):
        notes.append(
            f"These are the rarest {len(classes)} of {len(train.families):,} classes; split.json "
            "has them all."
        )
    image_count = sum(split.images for split in splits)
    title = f"Copied {image_count:,} images into {directory}, with seed {summary.seed}"
    warning = (
        "A split made after training is no holdout: a generator that saw these images has seen it. "
        f"Train from scratch, on {directory / train.path} alone."
    )
    header = ["Class", *(split.path for split in splits)]
    return join_paragraphs(
        [render_text(title, "bold")],
        [render_table(TextTable(header=header, rows=rows))],
        map(render_text, notes),
        *([render_text(note)] for note in summary.notes),
        [render_text(warning, "bold")],
    )


def render_diagnosis_summary(diagnosis: Diagnosis) -> RenderableType:
    """Render the assessments, recoveries and likely causes in `diagnosis`."""
    assessment_rows: list[tuple[str, Text]] = []
    for aspect, assessment in diagnosis.claims.items():
        state = render_text(f"{assessment.state.upper()}.", _STANDING_STYLES[assessment.standing])
        text = Text(" ").join([state, *map(render_text, assessment.observed)])
        assessment_rows.append((aspect, text))
    sources = render_text(f"Read {format_list(diagnosis.sources)}.", "dim")
    unobserved = (
        f"Not logged, so not ruled out: {format_list(diagnosis.unseen)}. ganaudit.Recorder logs "
        "these."
    )
    return join_paragraphs(
        [sources, *map(render_text, diagnosis.notes)],
        [_render_diagnosis_rows(assessment_rows)],
        map(render_text, diagnosis.recoveries),
        *(_render_cause(cause, diagnosis.unit) for cause in diagnosis.causes),
        [render_text(unobserved, "dim")] if diagnosis.unseen else [],
        [render_text(diagnosis.summary, "bold")],
    )


def _render_cause(cause: FailureCause, unit: str) -> list[RenderableType]:
    title = cause.title if cause.step is None else f"{cause.title}, from {unit} {cause.step:,}"
    details = {
        "evidence": cause.evidence,
        "caveat": cause.doubt,
        "to confirm": cause.test,
        "remedy": cause.remedy,
    }
    rows = [(label, render_text(text)) for label, text in details.items() if text]
    return [render_text(title, "bold"), _render_diagnosis_rows(rows)]


def _render_diagnosis_rows(rows: Iterable[tuple[str, Text]]) -> Table:
    """Render (label, text) `rows` as a grid with a fixed minimum label column width."""
    grid = Table.grid(Column(min_width=len("distributional")), Column(), padding=(0, 2))
    for label, text in rows:
        grid.add_row(label, text)
    return grid


def render_lab_summary(lab: LabResult) -> RenderableType:
    """Render the controls of each experiment in `lab`, with measured and expected values."""
    style = _OUTCOME_STYLES["pass" if lab.passed else "fail"]
    return join_paragraphs(
        *map(_render_experiment, lab.parts.values()),
        [render_text(descriptions.describe_lab_outcome(lab), style)],
    )


def _render_experiment(experiment: ExperimentResult) -> list[RenderableType]:
    grid = Table.grid(Column(min_width=4), padding=(0, 2))
    for control in experiment.controls:
        grid.add_row(
            render_text("ok", "green") if control.passed else render_text("FAIL", "bold red"),
            render_text(control.name),
            render_text(descriptions.format_control_value(control)),
            render_text(control.expected, "dim"),
        )
    renderables: list[RenderableType] = [render_text(experiment.title, "bold"), grid]
    if experiment.table:
        table = TextTable(header=experiment.table[0], rows=experiment.table[1:])
        renderables += [render_table(table), render_text(experiment.about, "dim")]
    return renderables


def render_text(text: str, style: str = "") -> Text:
    """Return `text` as a rich `Text`, so that markup and emoji codes are not interpreted."""
    return Text(escape_control_characters(text), style, overflow="fold")


def render_table(content: TextTable) -> Table:
    """Render `content` as a rich table, with all columns except the first right-aligned."""
    columns = [
        Column(render_text(name), justify="right" if index else "left")
        for index, name in enumerate(content.header)
    ]
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for row in content.rows:
        table.add_row(*map(render_text, row))
    return table


def join_paragraphs(*paragraphs: Iterable[RenderableType]) -> Group:
    """Join the non-empty `paragraphs` with a blank line between them."""
    renderables: list[RenderableType] = []
    for paragraph in map(list, paragraphs):
        if paragraph and renderables:
            renderables.append(Text())
        renderables += paragraph
    return Group(*renderables)


def _render_outcome(outcome: Outcome) -> Text:
    return render_text(outcome.upper(), _OUTCOME_STYLES[outcome])


def _render_definitions(definitions: Iterable[tuple[str, str]]) -> Table:
    """Render the (name, description) pairs in `definitions` as a two-column grid."""
    return _render_grid([render_text(name), render_text(text, "dim")] for name, text in definitions)


def _render_grid(rows: Iterable[list[Text]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*row)
    return grid
