import os
import shutil
from pathlib import Path

import pytest

from tests.samples import load_fashion_mnist
from tests.service.harness import build_npz, make_checkpoint_files

CHROMIUM = shutil.which("chromium")
HTML_INJECTION = "<img src=x onerror=alert(1)>"


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_pages_work_from_sign_in_to_comparison_at_phone_width(server, client):
    from playwright.sync_api import expect, sync_playwright

    samples = {"samples.npz": build_npz(images=load_fashion_mnist("train", slice(700, 740))[0])}
    audit_ids = [
        client.submit_upload(make_checkpoint_files(30), name="page: noise"),
        client.submit_upload(samples, name="page: real"),
    ]
    hung_id = client.submit_upload(
        make_checkpoint_files(31), name=f"page: {HTML_INJECTION}", generator="hang"
    )
    assert [client.wait_for_audit(audit_id)["state"] for audit_id in audit_ids] == ["done", "done"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser, requests = playwright.chromium.launch(executable_path=CHROMIUM), []
        page = browser.new_page(viewport={"width": 375, "height": 800})
        page.on("request", lambda request: requests.append(request.url))

        def check_layout(name):
            """Assert that the page fits. Save screenshots if GANAUDIT_SCREENSHOTS is set."""
            assert page.evaluate("document.documentElement.scrollWidth") <= 375, name
            if directory := os.environ.get("GANAUDIT_SCREENSHOTS"):
                for width in (1200, 375):
                    page.set_viewport_size({"width": width, "height": 800})
                    page.screenshot(path=Path(directory, f"{name}-{width}.png"), full_page=True)

        def follow_link(name, heading):
            page.get_by_role("link", name=name).first.click()
            expect(page.locator("h1")).to_contain_text(heading)

        page.goto(f"{server.url}/projects/tiny/audits/{hung_id}")
        check_layout("sign-in")
        for token in ("wrong", f" {client.token} "):
            expect(page.get_by_role("alert")).to_be_visible()
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_role("status")).to_contain_text(f"page: {HTML_INJECTION}")
        expect(page.locator("h1")).to_have_text("Running")
        check_layout("progress")
        client.http.post(f"/audits/{hung_id}/cancel")
        expect(page.locator("h1")).to_have_text("Cancelled")  # the page refreshes itself
        assert page.evaluate("document.cookie") == ""

        follow_link("Audits", "Audits")
        check_layout("audits")
        page.get_by_label("Name or submitter").fill("PAGE:")
        page.get_by_label("Outcome").select_option("cancelled")
        page.get_by_role("button", name="Filter").click()
        expect(page.locator(".audit a")).to_have_text([f"page: {HTML_INJECTION}"])
        follow_link("Audits", "Audits")
        follow_link("page: noise", "Fail")
        check_layout("card")
        follow_link("Metrics", "Metrics over releases")
        expect(page.locator("figure").first).to_contain_text("page: real")
        check_layout("metrics")
        follow_link("trials left", f"{100 - client.open_ledger().spent_trials} of 100 trials left")
        check_layout("trials")
        follow_link("Audits", "Audits")
        for name in ("noise", "real"):
            page.get_by_label(f"Compare page: {name}").check()
        page.get_by_role("button", name="Compare").click()
        expect(page.get_by_role("row", name="FID")).to_contain_text("better")
        check_layout("compare")

        page.get_by_role("link", name="API").click()
        expect(page.locator(".opblock")).to_have_count(9)
        page.goto(server.url)
        page.get_by_role("button", name="Sign out").click()
        expect(page.locator("h1")).to_have_text("Sign in")
    assert {url for url in requests if not url.startswith((server.url, "data:"))} == set()
