"""Regenerate the card schema, the example cards and the README's screenshot (needs Chromium)."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import sync_playwright

import ganaudit

CARDS_DIRECTORY = Path(__file__).parent
FIXTURES = CARDS_DIRECTORY.parent / "fixtures"
EXAMPLES = {
    "pass": {"checkpoints": FIXTURES / "good"},
    "fail": {"checkpoints": FIXTURES / "bad"},
    "inception-tv": {
        "checkpoints": FIXTURES / "good" / "seed0.safetensors",
        "evaluator": "inception-tv",
        "policy": "checkpoint",
    },
}

if __name__ == "__main__":
    schema = json.dumps(ganaudit.Card.model_json_schema(), indent=1)
    (CARDS_DIRECTORY / "card.schema.json").write_text(schema + "\n")
    with TemporaryDirectory() as temporary_directory:
        # An audit records a new evaluator in its lock, so it gets a copy.
        lock_directory = (
            shutil.copytree(FIXTURES, Path(temporary_directory, "fixtures")) / "ganaudit.lock"
        )
        generator = f"{FIXTURES / 'model.py'}:Generator"
        for name, options in EXAMPLES.items():
            card = ganaudit.evaluate(
                **options, generator=generator, lock=lock_directory, out=CARDS_DIRECTORY / name
            )
            shutil.rmtree(CARDS_DIRECTORY / name / "private")
            print(name, card.verdict, flush=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 720})
        page.goto((CARDS_DIRECTORY / "fail" / "card.html").resolve().as_uri())
        page.screenshot(path=CARDS_DIRECTORY.parent / "docs" / "card.png")
