"""Render suspected copies for manual review. The outputs contain real training images and paths."""

import io
from base64 import b64encode

from PIL import Image

from ganaudit.report.html import render_page
from ganaudit.runtime.arrays import Array
from ganaudit.runtime.formatting import format_csv
from ganaudit.schema.results import SuspectedCopy


def render_review(suspects: list[SuspectedCopy]) -> str:
    """Render `review.html`: the sample and matched training image of each of `suspects`."""
    pairs = []
    for suspect in _sort_suspects_by_similarity(suspects):
        if suspect.pictures:
            sample, original = suspect.pictures
            pairs.append((suspect, encode_png_base64(sample), encode_png_base64(original)))
    return render_page("review.html", suspects=suspects, pairs=pairs)


def render_flagged_csv(suspects: list[SuspectedCopy]) -> str:
    """Render `flagged.csv`, with one row for each of `suspects`."""
    rows = [["run", "sample", "original", "score", "near_exact"]]
    for suspect in _sort_suspects_by_similarity(suspects):
        score = f"{suspect.score:.6g}"
        near_exact = str(suspect.near_exact).lower()
        rows.append([suspect.run, suspect.sample, suspect.original, score, near_exact])
    return format_csv(rows)


def encode_png_base64(image: Array) -> str:
    """Encode the uint8 `image` of shape (height, width, 3) as a base64 PNG."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG")
    return b64encode(buffer.getvalue()).decode()


def _sort_suspects_by_similarity(suspects: list[SuspectedCopy]) -> list[SuspectedCopy]:
    """Return `suspects` sorted with near-exact copies first, then by ascending score."""
    return sorted(suspects, key=lambda suspect: (not suspect.near_exact, suspect.score))
