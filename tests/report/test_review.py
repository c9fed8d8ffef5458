"""The private page and table of suspected copies."""

import csv
import io

import numpy as np
import pytest

from ganaudit.report.review import render_flagged_csv, render_review
from ganaudit.schema.results import SuspectedCopy

IMAGE_PAIR = (np.zeros((8, 8, 3), np.uint8), np.ones((12, 9, 3), np.uint8))


def make_suspect(name, score=0.1, pictures=IMAGE_PAIR):
    return SuspectedCopy(name, name, name, score, near_exact=False, pictures=pictures)


def parse_csv_rows(suspects):
    return list(csv.reader(io.StringIO(render_flagged_csv(suspects))))


def test_most_similar_pair_comes_first():
    suspects = [make_suspect("farther", 0.3), make_suspect("nearer", 0.1)]
    for text in (render_review(suspects), render_flagged_csv(suspects)):
        assert text.index("nearer") < text.index("farther")


def test_page_is_marked_private_and_counts_the_omitted_suspects():
    page = render_review(
        [make_suspect("a"), make_suspect("b", pictures=None), make_suspect("c", pictures=None)]
    )
    assert "<h1>Private</h1>" in page
    assert page.count("<img") == 2
    assert "2 more are listed only in" in page


def test_empty_review_reports_that_no_sample_was_flagged():
    assert "No sample was flagged" in render_review([])
    assert parse_csv_rows([]) == [["run", "sample", "original", "score", "near_exact"]]


def test_names_are_escaped_on_the_page():
    assert "<script>" not in render_review([make_suspect("<script>")])


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1+1"])
def test_formulas_are_escaped_in_the_csv(name):
    assert parse_csv_rows([make_suspect(name)])[1][:3] == [f"'{name}"] * 3


def test_commas_quotes_and_line_breaks_stay_in_their_cell():
    assert parse_csv_rows([make_suspect('a,"b"\n=1')])[1:] == [
        [r'a,"b"\n=1'] * 3 + ["0.1", "false"]
    ]
