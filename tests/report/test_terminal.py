"""The terminal summary of a card."""

import io

import pytest
from rich.console import Console

from ganaudit.report.terminal import render_card_summary
from ganaudit.verdict.judgement import judge
from tests.evidence import make_evidence, make_run
from tests.report.cards import CARD_FACTORIES, MARKUP_NAMES, make_card_with_name


def render_to_string(renderable):
    buffer = io.StringIO()
    Console(file=buffer, width=80, color_system=None).print(renderable)
    return buffer.getvalue()


@pytest.mark.parametrize("card_name", CARD_FACTORIES)
def test_summary_ends_with_the_verdict_and_truncates_nothing(card_name):
    card = CARD_FACTORIES[card_name]()
    text = render_to_string(render_card_summary(card))
    assert " ".join(text.split()).endswith(f"{card.verdict.upper()}: {card.summary}")
    assert all(finding.criterion in text for finding in card.findings)
    assert "…" not in text


def test_note_shared_by_all_runs_is_printed_once():
    runs = [make_run("a", notes=["eval mode", "snapshot 4"]), make_run("b", notes=["eval mode"])]
    text = render_to_string(render_card_summary(judge(make_evidence(*runs))))
    assert (text.count("eval mode"), text.count("snapshot 4")) == (1, 1)


def test_lock_created_by_this_audit_is_reported():
    with_existing_lock = make_evidence(make_run())
    with_new_lock = with_existing_lock.model_copy(
        update={"lock": with_existing_lock.lock.model_copy(update={"made_by_this_audit": True})}
    )
    assert "made its own lock" in render_to_string(render_card_summary(judge(with_new_lock)))
    assert "made its own lock" not in render_to_string(
        render_card_summary(judge(with_existing_lock))
    )


@pytest.mark.parametrize("name", MARKUP_NAMES)
def test_names_are_printed_literally(name):
    assert name in render_to_string(render_card_summary(make_card_with_name(name))).splitlines()


def test_control_characters_are_escaped():
    text = render_to_string(render_card_summary(make_card_with_name("\x1b[2J\r\nPASS\u202e")))
    assert r"\x1b[2J\r\nPASS\u202e" in text
    assert not {"\x1b", "\r", "\u202e"} & set(text)
