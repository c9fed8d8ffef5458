"""The JUnit, CSV and model card exports, and the `card` command that writes them."""

import csv
import io
import json
from pathlib import Path

import pytest
from junitparser import Error, Failure, JUnitXml
from markdown_it import MarkdownIt

from ganaudit import judge
from ganaudit.report.formats import CARD_FORMATS
from tests.evidence import make_evidence, make_metrics, make_run, write_card
from tests.report.cards import (
    MARKUP_NAMES,
    make_card_with_name,
    make_largest_card,
    make_passing_card,
)


def parse_junit_cases(card):
    [suite] = JUnitXml.fromstring(CARD_FORMATS["junit"].render(card).encode())
    return {case.name: case for case in suite}


def parse_csv_rows(card):
    return list(csv.DictReader(io.StringIO(CARD_FORMATS["csv"].render(card))))


def test_junit_case_succeeds_only_for_a_pass():
    cases = parse_junit_cases(judge(make_evidence(make_run(metrics=make_metrics(recall=0.1)))))
    assert cases["precision"].is_passed
    assert [type(cases[name].result[0]) for name in ("recall", "seeds")] == [Failure, Error]


def test_csv_has_the_verdict_and_unescaped_negative_numbers():
    table = parse_csv_rows(judge(make_evidence(make_run(metrics=make_metrics(kid=-0.001)))))
    [kid_row] = (row for row in table if (row["run"], row["name"]) == ("seed0", "kid"))
    assert (table[0]["outcome"], kid_row["value"]) == ("inconclusive", "-0.001")


@pytest.mark.parametrize("name", [*MARKUP_NAMES, "]]>", "@x", 'a,"b"', "\uffff\x1b"])
def test_names_are_escaped_in_every_export(name, run_cli):
    card = make_card_with_name(name)
    expected_text = name if name.isprintable() else ascii(name)[1:-1]
    assert expected_text in parse_junit_cases(card)["mode_coverage"].result[0].message
    texts = [
        row[key] for row in parse_csv_rows(card) for key in ("run", "family", "name", "message")
    ]
    assert {expected_text, f"'{expected_text}"} & set(texts)
    assert not any(text.lstrip().startswith(tuple("=+-@")) for text in texts)
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    inline_tokens = [
        token for token in parser.parse(CARD_FORMATS["hf"].render(card)) if token.children
    ]
    token_types = {child.type for token in inline_tokens for child in token.children}
    assert token_types <= {"text", "strong_open", "strong_close"}
    output = run_cli("gate", write_card(card), "--policy", "checkpoint")[1]
    assert expected_text in " ".join(output.split())


def test_card_command_writes_every_format_or_the_requested_one(run_cli):
    write_card(make_largest_card())
    assert run_cli("card", "card.json", "--out", "all")[0] == 0
    assert {path.name for path in Path("all").iterdir()} == {
        card_format.file_name for card_format in CARD_FORMATS.values()
    }
    assert run_cli("card", ".", "--format", "CSV")[1] == Path("all/card.csv").read_text()
    run_cli("card", ".", "--out", "junit.xml")
    assert Path("junit.xml").read_text() == Path("all/card.xml").read_text()
    assert run_cli("card", ".", "--format", "csv", "--out", "card.json")[0] == 2


def test_card_command_recomputes_the_verdict_from_the_evidence(run_cli):
    card = make_passing_card().model_dump(mode="json")
    del card["evidence"]["runs"][0]
    Path("card.json").write_text(json.dumps(card))
    _, stdout, stderr = run_cli("card", ".", "--format", "md")
    assert "ganaudit: INCONCLUSIVE" in stdout
    assert "stores the verdict pass, but its evidence and policy evaluate to inconclusive" in stderr


def test_users_model_card_is_neither_replaced_nor_removed(run_cli):
    write_card(make_passing_card())
    for name in ("README.md", "model-card.md"):
        Path(name).write_text("Our model")
    assert run_cli("card", ".", "--format", "hf", "--out", "README.md")[0] == 2
    run_cli("evaluate", "runs", "--out", ".", "--mistyped")
    assert {path.name: path.read_text() for path in Path().glob("*.*")} == {
        "README.md": "Our model",
        "model-card.md": "Our model",
    }
