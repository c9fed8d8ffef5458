"""The terminal summary of a score."""

import pytest

from ganaudit.report.terminal import render_score_summary
from ganaudit.schema.results import ScoreProtocol, ScoreReference, ScoreResult
from tests.evidence import make_metrics
from tests.report.cards import make_passing_card
from tests.report.test_terminal import render_to_string


def render_score_text(real_reference=None, **protocol_overrides):
    protocol = ScoreProtocol(**dict(make_passing_card().evidence.protocol) | protocol_overrides)
    score = ScoreResult(
        metrics=make_metrics(fid=31.0), yardstick=real_reference, protocol=protocol, notes=[]
    )
    return " ".join(render_to_string(render_score_summary(score)).split())


def test_summary_has_the_interval_real_reference_and_sample_sizes():
    text = render_score_text(ScoreReference(metrics=make_metrics(), compared=900, holdout=1100))
    assert "FID (classifier) 31.0 31.0 to 31.0 2.00" in text
    assert "2,000 samples against 2,000 real images" in text
    assert "900 real images against 1,100 others" in text


def test_summary_without_a_real_reference_has_no_column_for_it():
    assert "Real data" not in render_score_text()


@pytest.mark.parametrize(
    ("sides", "expected_note"),
    [
        (["real"], "The interval is the samples' alone"),
        (["generated"], "The interval is the real images' alone"),
        (["real", "generated"], "There is no interval"),
    ],
)
def test_summary_reports_the_variance_that_precomputed_statistics_omit(sides, expected_note):
    text = render_score_text(statistics=sides, holdout=None, size=None)
    assert f"2,000 samples against an unknown number of real images. {expected_note}" in text
