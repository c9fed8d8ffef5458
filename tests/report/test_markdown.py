"""The Markdown summary of a card."""

import pytest
from markdown_it import MarkdownIt

from ganaudit import judge
from ganaudit.report.formats import render_markdown
from tests.evidence import make_evidence, make_five_runs
from tests.report.cards import CARD_FACTORIES, MARKUP_NAMES, make_card_with_name


def parse_markdown(card):
    """Return the types and the texts of the Markdown tokens of `card`."""
    blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(render_markdown(card))
    tokens = [token for block in blocks for token in block.children or [block]]
    return [token.type for token in tokens], [token.content for token in tokens]


@pytest.mark.parametrize("card_name", CARD_FACTORIES)
def test_summary_starts_with_the_verdict_and_has_each_finding(card_name):
    card = CARD_FACTORIES[card_name]()
    _, texts = parse_markdown(card)
    assert texts[1].endswith(card.verdict.upper())
    assert {card.summary, *(finding.message for finding in card.findings)} <= set(texts)


@pytest.mark.parametrize("name", MARKUP_NAMES)
def test_names_are_escaped(name):
    token_types, texts = parse_markdown(make_card_with_name(name))
    assert token_types == parse_markdown(make_card_with_name("plain"))[0]
    assert name in texts


def test_line_break_in_a_name_cannot_start_a_heading():
    assert (
        parse_markdown(make_card_with_name("a\n\n## PASS"))[0]
        == parse_markdown(make_card_with_name("plain"))[0]
    )


@pytest.mark.parametrize("name", ["@everyone", "https://example.test", "www.example.test"])
def test_names_neither_link_nor_notify(name):
    assert not any(name in text for text in parse_markdown(make_card_with_name(name))[1])


def test_card_of_unlabelled_data_warns_that_a_cluster_can_hide_a_class():
    labelled_evidence = make_evidence(*make_five_runs())
    lock = labelled_evidence.lock.model_copy(update={"family_source": "clusters"})
    pages = (
        render_markdown(judge(evidence))
        for evidence in (labelled_evidence, labelled_evidence.model_copy(update={"lock": lock}))
    )
    assert ["classes that look alike" in page for page in pages] == [False, True]
