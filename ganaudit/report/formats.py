"""The formats that a card can be exported in, and their registry.

To add a format, declare a `CardFormat` and list it in `CARD_FORMATS`. `gate` imports this module to
recognise ganaudit's outputs, so a renderer that needs jinja2 or rich must import it when called.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ganaudit.report import descriptions
from ganaudit.report.tables import TextTable, build_summary_table
from ganaudit.runtime.files import compute_bytes_digest
from ganaudit.runtime.formatting import escape_control_characters, format_csv
from ganaudit.schema.card import Card
from ganaudit.schema.diagnosis import Diagnosis
from ganaudit.schema.evidence import Estimate, Metrics, ModeStatistics


class CardFormat(NamedTuple):
    """The name, renderer and content pattern of one card export format.

    Attributes:
        name: The value of `--format`.
        file_name: The name of its file in an output directory.
        render: Returns the file's content.
        pattern: A regular expression that matches the whole output of every released version, with
            `re.DOTALL`. It is applied to the first and last 4 KiB. Only a matching file may be
            replaced, so the pattern must cover the end of a format that users append to.
    """

    name: str
    file_name: str
    render: Callable[[Card], str]
    pattern: str


# HTML


def build_page_pattern(title_pattern: str) -> str:
    """Return a regex for a page that extends `page.html`, with title `title_pattern`."""
    return (
        r"<!doctype html>\n.*content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'"
        rf"\">\n<link rel=\"icon\" href=\"data:,\">\n<title>{title_pattern}</title>.*</html>\s*"
    )


def _render_html(card: Card) -> str:
    from ganaudit.report.html import render_html

    return render_html(card)


_HTML = CardFormat(
    name="html",
    file_name="card.html",
    render=_render_html,
    pattern=build_page_pattern(r"\w+: ganaudit evidence card"),
)

# Markdown

CHECKSUM_PREFIX = "<!-- ganaudit checksum "
# An underscore within a word is not markup, and is more readable unescaped.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&#$]|(?<![^\W_])_|_(?![^\W_])")
_LIST_MARKER = re.compile(r"^(\d*)([-+.)])(?=[- ]|$)")
# GitHub links URLs and notifies @mentions after it has removed backslash escapes. Inserting an
# invisible word joiner prevents both.
_AUTOLINK_POSITION = re.compile(r"(?<=@)|(?<=:)(?=//)|(?<=www)(?=\.)", re.IGNORECASE)
_WORD_JOINER = "&#8288;"


def render_markdown(card: Card) -> str:
    """Return a summary of `card` for a pull request or a CI job."""
    heading = f"## {descriptions.OUTCOME_SYMBOLS[card.verdict]} ganaudit: {card.verdict.upper()}"
    return _join_blocks([heading, *_build_markdown_body(card)])


def render_model_card(card: Card) -> str:
    """Render `card` as a Hugging Face README section, with the SHA-256 digest of each input."""
    evidence = card.evidence
    evaluators = evidence.protocol.evaluators if evidence.protocol else []
    digests = [[run.path, run.digest] for run in evidence.runs]
    digests += [[f"Evaluator {evaluator.name}", evaluator.weights] for evaluator in evaluators]
    digests.append(["Lock", evidence.lock.digest])
    version = evidence.software.get("ganaudit", "")
    result = f"Audited with ganaudit {version} on {evidence.created:%F}: {card.verdict.upper()}."
    return _join_blocks(
        [
            "## Evaluation",
            _escape_markdown(result),
            *_build_markdown_body(card),
            "Values compare only with others of the same evaluator, data and sample size.",
            _format_markdown_table(TextTable(header=["Item", "SHA-256"], rows=digests)),
        ]
    )


def append_checksum(markdown: str) -> str:
    """Return `markdown` with a checksum comment appended, to detect edits before overwriting."""
    return f"{markdown}\n{CHECKSUM_PREFIX}{compute_bytes_digest(markdown.encode())[:16]} -->\n"


def _build_markdown_body(card: Card) -> list[str]:
    """Return the blocks of `card` common to both Markdown formats. A block may be empty."""
    evidence = card.evidence
    scope = descriptions.describe_scope(card)
    if evidence.protocol:
        scope += f"; {descriptions.describe_sample_sizes(evidence.protocol)}"
    finding_rows = []
    for finding in card.findings:
        outcome = f"{descriptions.OUTCOME_SYMBOLS[finding.outcome]} {finding.outcome}"
        finding_rows.append([outcome, finding.criterion, finding.message])
    recipe_rows = [list(item) for item in descriptions.describe_recipe(evidence.recipe).items()]
    omissions = _escape_markdown(descriptions.describe_omissions(card))
    return [
        f"**{_escape_markdown(card.summary)}**",
        _escape_markdown(f"{scope}."),
        _format_markdown_table(TextTable(["Outcome", "Criterion", "Evidence"], finding_rows)),
        _format_markdown_table(build_summary_table(evidence)),
        _format_markdown_table(
            TextTable(["Training recipe", "Declared, not verified"], recipe_rows)
        ),
        _format_markdown_list(descriptions.list_evidence_notes(evidence)),
        _format_diagnoses(evidence.training),
        f"Not assessed: {omissions}. {descriptions.DISCLAIMER}",
    ]


def _format_diagnoses(diagnoses: dict[str, Diagnosis]) -> str:
    if not diagnoses:
        return ""
    items = [f"{run_name}: {diagnosis.summary}" for run_name, diagnosis in diagnoses.items()]
    return f"Training logs, which do not affect the verdict:\n\n{_format_markdown_list(items)}"


def _format_markdown_list(items: list[str]) -> str:
    return "\n".join(f"- {_escape_markdown(item)}" for item in items)


def _format_markdown_table(table: TextTable) -> str:
    if not table.rows:
        return ""
    rows = [[_escape_markdown(cell) for cell in row] for row in [table.header, *table.rows]]
    rows.insert(1, ["---"] * len(table.header))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _join_blocks(blocks: list[str]) -> str:
    return append_checksum("\n\n".join(filter(None, blocks)) + "\n")


def _escape_markdown(text: str) -> str:
    text = _MARKUP.sub(r"\\\g<0>", escape_control_characters(text).strip())
    text = _LIST_MARKER.sub(r"\1\\\2", text)
    return _AUTOLINK_POSITION.sub(_WORD_JOINER, text)


_MARKDOWN = CardFormat(
    name="md",
    file_name="card.md",
    render=render_markdown,
    pattern=r"## \S+ ganaudit: [A-Z]+\n.*\nNot assessed: [^\n]*\s*(<!--[^\n]*\s*)?",
)
_MODEL_CARD = CardFormat(
    name="hf",
    file_name="card.hf.md",
    render=render_model_card,
    pattern=r"## Evaluation\n\nAudited with ganaudit .*\n\| Lock \| \w+ \|\s*(<!--[^\n]*\s*)?",
)

# JUnit XML

# An inconclusive finding is an error, because CI systems show `skipped` as a success.
_JUNIT_TAGS = {"pass": "system-out", "fail": "failure", "inconclusive": "error"}


def render_junit(card: Card) -> str:
    """Return `card` as JUnit XML, with one test case for each criterion."""
    from xml.etree import ElementTree

    outcomes = [finding.outcome for finding in card.findings]
    counts = {
        "tests": str(len(outcomes)),
        "failures": str(outcomes.count("fail")),
        "errors": str(outcomes.count("inconclusive")),
    }
    root = ElementTree.Element("testsuites", counts)
    suite_name = escape_control_characters(descriptions.describe_scope(card))
    suite = ElementTree.SubElement(root, "testsuite", counts, name=suite_name)
    for finding in card.findings:
        case = ElementTree.SubElement(
            suite, "testcase", classname=f"ganaudit.{card.evidence.split}", name=finding.criterion
        )
        result = ElementTree.SubElement(case, _JUNIT_TAGS[finding.outcome])
        result.text = escape_control_characters(finding.message)
        if finding.outcome != "pass":
            result.attrib = {"type": finding.outcome, "message": result.text}
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


_JUNIT = CardFormat(
    name="junit",
    file_name="card.xml",
    render=render_junit,
    pattern=r'<\?xml [^\n]*\n<testsuites .*<testcase classname="ganaudit\..*',
)

# CSV

_CsvRow = dict[str, str | float]  # by column; a missing column is empty
_CSV_HEADER = "kind,run,family,evaluator,name,value,low,high,se,limit,outcome,message"


def render_csv(card: Card) -> str:
    """Return `card` as CSV: the verdict, each finding, then one row for each measurement."""
    columns = _CSV_HEADER.split(",")
    rows = [[row.get(column) for column in columns] for row in _iterate_csv_rows(card)]
    return format_csv([columns, *rows])


def _iterate_csv_rows(card: Card) -> Iterator[_CsvRow]:
    yield {
        "kind": "verdict",
        "name": card.policy.name,
        "outcome": card.verdict,
        "message": card.summary,
    }
    for finding in card.findings:
        row: _CsvRow = {
            "kind": "finding",
            "name": finding.criterion,
            "outcome": finding.outcome,
            "message": finding.message,
        }
        if finding.reading:
            row |= finding.reading.estimate.model_dump() | {"limit": finding.reading.limit}
        yield row
    for run in card.evidence.runs:
        for row in _iterate_measurement_rows(run.metrics, run.modes):
            yield row | {"kind": "run", "run": run.name}
    if real_reference := card.evidence.yardstick:
        for row in _iterate_measurement_rows(real_reference.metrics, real_reference.modes):
            yield row | {"kind": "yardstick"}


def _iterate_measurement_rows(metrics: Metrics, modes: ModeStatistics | None) -> Iterator[_CsvRow]:
    """Yield a CSV row for each metric, class proportion and accuracy in `metrics` and `modes`."""

    def build_row(name: str, estimate: Estimate, class_name: str, evaluator: str = "") -> _CsvRow:
        return {"family": class_name, "evaluator": evaluator, "name": name, **estimate.model_dump()}

    classes = modes.families if modes else {}
    metrics_by_class = [("", metrics), *((name, item.metrics) for name, item in classes.items())]
    for class_name, class_metrics in metrics_by_class:
        for evaluator, estimates in class_metrics.items():
            for metric, estimate in estimates.items():
                yield build_row(metric, estimate, class_name, evaluator)
    for class_name, measurements in classes.items():
        if measurements.share:
            yield build_row("share", measurements.share, class_name)
    if modes and modes.as_asked:
        yield build_row("as_asked", modes.as_asked, "")
    for class_name, measurements in classes.items():
        if measurements.fidelity:
            yield build_row("as_asked", measurements.fidelity.accuracy, class_name)


_CSV = CardFormat(
    name="csv",
    file_name="card.csv",
    render=render_csv,
    pattern=rf"{_CSV_HEADER}\n.*\n(finding|run|yardstick),[^\n]*\s*",
)

# The registry. If two formats share a file suffix, `card --out` selects the earlier one.
CARD_FORMATS = {
    card_format.name: card_format
    for card_format in [
        _HTML,
        _MARKDOWN,
        _JUNIT,
        _CSV,
        _MODEL_CARD,
    ]
}
