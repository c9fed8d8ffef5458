"""The card's layout in Chromium."""

import shutil

import pytest

from ganaudit.report.html import render_html
from tests.report.cards import make_largest_card

CHROMIUM_PATH = shutil.which("chromium")


@pytest.mark.skipif(not CHROMIUM_PATH, reason="needs chromium on PATH")
def test_largest_card_fits_the_first_screen_and_a_phone_and_makes_no_request(tmp_path):
    from playwright.sync_api import sync_playwright

    card, path, requests = make_largest_card(), tmp_path / "card.html", []
    path.write_text(render_html(card), encoding="utf-8")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())

        header = page.locator("header")
        assert "Fail" in header.locator("h1").inner_text()
        assert header.locator(".criterion .badge").count() == len(card.findings)
        assert header.evaluate("header => header.getBoundingClientRect().bottom") <= 900

        page.set_viewport_size({"width": 375, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert requests == [path.as_uri()]
