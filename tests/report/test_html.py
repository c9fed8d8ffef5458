"""The content of the HTML card."""

from html.parser import HTMLParser

import pytest

from ganaudit.report.descriptions import DISCLAIMER
from ganaudit.report.html import render_html
from ganaudit.verdict.criteria import CRITERIA
from ganaudit.verdict.judgement import judge
from tests.evidence import (
    make_class_measurements,
    make_evidence,
    make_five_runs,
    make_modes,
    make_run,
)
from tests.report.cards import (
    CARD_FACTORIES,
    MARKUP_NAMES,
    make_card_with_name,
    make_dropped_class_card,
    make_largest_card,
    make_passing_card,
)


class ParsedPage(HTMLParser):
    def __init__(self, card):
        super().__init__()
        self.elements = []
        self.text = ""
        self.feed(render_html(card))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, [name for name, _ in attrs]))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("card_name", CARD_FACTORIES)
def test_card_shows_its_summary_findings_and_disclaimer(card_name):
    card = CARD_FACTORIES[card_name]()
    text = ParsedPage(card).text
    for expected_text in [
        card.summary,
        DISCLAIMER,
        *(finding.message for finding in card.findings),
    ]:
        assert expected_text in text
    assert "None" not in text


def test_every_criterion_has_a_question_and_likely_causes():
    for criterion in CRITERIA.values():
        assert criterion.question
        assert len(criterion.likely_causes) > 1


def test_likely_causes_are_shown_only_for_unmet_criteria():
    text = ParsedPage(make_dropped_class_card()).text
    assert CRITERIA["mode_coverage"].likely_causes[0].description in text
    assert CRITERIA["memorisation"].likely_causes[0].description not in text


def test_inconclusive_finding_shows_the_data_that_would_decide_it():
    assert "To decide it: train 5 runs in all" in ParsedPage(judge(make_evidence(make_run()))).text


def test_criteria_outside_the_policy_are_listed_as_not_assessed():
    text = ParsedPage(judge(make_evidence(make_run()), "checkpoint")).text
    assert "Seed variance: not in this policy" in text
    assert "Downstream utility:" in text
    assert "Downstream utility:" not in ParsedPage(make_largest_card()).text


def test_metric_is_never_shown_without_its_evaluator():
    text = ParsedPage(make_passing_card()).text
    assert text.count("FID") - text.count("FID (classifier)") == 1  # the glossary's


def test_card_with_a_thousand_classes_shows_the_worst_and_stays_small():
    class_names = [f"class{index:04}" for index in range(1000)]
    run = make_run(modes=make_modes(class_names, class0777=make_class_measurements(0.0)))
    page = render_html(judge(make_evidence(run, class_names=class_names), "checkpoint"))
    assert page.index("<th>class0777") < page.index("<th>class0000")
    assert "worst 20 of 1,000 classes" in page
    assert len(page) < 100_000


def test_card_without_grids_contains_no_image():
    assert "<img" not in render_html(make_passing_card())
    page = render_html(judge(make_evidence(*make_five_runs(grid="QUJD"))))
    assert page.count('src="data:image/png;base64,QUJD"') == 1
    assert "no grid for seed0, seed1, seed2 and seed4" in page


@pytest.mark.parametrize("name", MARKUP_NAMES)
def test_names_are_escaped(name):
    page = ParsedPage(make_card_with_name(name))
    assert page.elements == ParsedPage(make_card_with_name("plain")).elements
    assert name in page.text


def test_surrogates_in_a_name_are_escaped():
    card = make_passing_card().model_copy(update={"summary": "caf\udce9"})
    assert rb"caf\udce9" in render_html(card).encode()
