"""Each numbered directory holds files as a release with that format wrote them. Never remake one.

`labelled` and `served` are whole projects, less their images (see `projects.py`) and private keys.
"""

import json
import shutil
from pathlib import Path

import pytest

import ganaudit
from ganaudit.evaluators.preprocessing import NORMALIZATIONS, Preprocessor
from ganaudit.evaluators.registry import PRETRAINED_EVALUATORS
from ganaudit.lock.ledger import Ledger
from ganaudit.lock.store import AuditLock
from ganaudit.schema.card import CARD_FORMAT_VERSION
from tests.formats.projects import write_labelled_data, write_served_data
from tests.service.harness import ApiClient, ServerProcess

FORMAT_1 = Path(__file__).parent / "1"
PROJECT_FILES = {"config": "ganaudit.toml", "lock": "ganaudit.lock"}


@pytest.fixture
def labelled_project():
    shutil.copytree(FORMAT_1 / "labelled", ".", dirs_exist_ok=True)
    write_labelled_data(Path())


@pytest.fixture
def served_project(monkeypatch):
    directory = shutil.copytree(FORMAT_1 / "served", Path("served").resolve())
    write_served_data(directory)
    (directory / "ganaudit-service/uploads").mkdir()  # git keeps no empty directory
    monkeypatch.chdir(directory)
    return directory


def open_ledger():
    return Ledger.from_lock(AuditLock.from_directory(Path("ganaudit.lock")))


@pytest.mark.parametrize("version", range(1, CARD_FORMAT_VERSION + 1))
def test_a_card_and_lock_of_each_format_still_verify_and_are_drawn(version, run_cli):
    card = Path(__file__).parent / str(version)
    decision = ganaudit.gate(card, policy="checkpoint", lock=card / "lock", key=card / "audit.pub")
    assert (decision.verdict, decision.objections) == ("pass", [])
    assert run_cli("card", card, "--out", "drawn")[0] == 0


def assert_contains(loaded, stored):
    """Every stored value is in `loaded`, which may have further keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contains(loaded[key], value)
    elif isinstance(stored, list):
        for loaded_item, stored_item in zip(loaded, stored, strict=True):
            assert_contains(loaded_item, stored_item)
    else:
        assert loaded == stored


@pytest.mark.parametrize(
    "path", sorted(FORMAT_1.rglob("card.json")), ids=lambda path: path.parent.name
)
def test_a_stored_card_loads_with_every_value(path):
    loaded = ganaudit.load_card(path).model_dump(mode="json")
    assert_contains(loaded, json.loads(path.read_text(encoding="utf-8")))


def test_a_stored_signed_card_verifies_against_its_ledger_and_samples(labelled_project):
    decision = ganaudit.gate("card", checkpoint="samples.npz", key="audit.pub", **PROJECT_FILES)
    assert (decision.objections, decision.unchecked) == ([], [])


def test_a_stored_card_without_class_accuracies_is_inconclusive_at_the_gate(labelled_project):
    decision = ganaudit.gate("card")
    undecided = [
        finding.criterion for finding in decision.card.findings if finding.outcome != "pass"
    ]
    assert (decision.verdict, undecided) == ("inconclusive", ["class_fidelity"])


@pytest.mark.parametrize("remaining", ["ganaudit.lock", "ganaudit.toml"])
def test_a_stored_card_without_the_locks_evaluator_is_inconclusive(labelled_project, remaining):
    Path(({"ganaudit.lock", "ganaudit.toml"} - {remaining}).pop()).rename("moved")
    Path("policy.toml").write_text('extends = "checkpoint"\nskip = ["class_fidelity"]')
    decision = ganaudit.gate("card-tiny", policy="policy.toml")
    assert (decision.verdict, decision.objections) == ("inconclusive", [])
    [precision] = (
        finding for finding in decision.card.findings if finding.criterion == "precision"
    )
    assert "Nothing was measured with classifier" in precision.message


def test_a_stored_ledger_charges_only_for_new_checkpoints(labelled_project):
    stored_entries = open_ledger().entries
    repeated = ganaudit.evaluate("samples.npz", out="card", **PROJECT_FILES)
    assert (repeated.evidence.trial.number, ganaudit.gate("card").verdict) == (1, "pass")
    repeated = ganaudit.evaluate("samples.npz", evaluator="tiny.onnx", **PROJECT_FILES)
    assert (repeated.evidence.trial.number, open_ledger().spent_trials) == (2, 2)

    trial = ganaudit.evaluate("samples.npz", samples=500, **PROJECT_FILES).evidence.trial
    assert (trial.number, trial.budget) == (3, 12)
    assert open_ledger().entries[: len(stored_entries)] == stored_entries


def test_stored_weights_are_sampled_as_before_under_a_grouped_unlabelled_lock(served_project):
    trial = ganaudit.evaluate("runs").evidence.trial
    assert (trial.number, trial.spent) == (1, 1)


def test_a_stored_service_database_serves_its_token_and_card_and_takes_an_audit(served_project):
    server = ServerProcess(served_project)
    try:
        team = ApiClient(server, "served", Path("token.txt").read_text().strip())
        [stored] = team.http.get("/audits").json()
        assert (stored["state"], stored["verdict"], stored["trial"]) == ("done", "fail", 1)
        for form, name in [("json", "card.json"), ("signature", "card.intoto.jsonl")]:
            Path(name).write_bytes(team.http.get(f"/audits/{stored['id']}/card/{form}").content)
        assert ganaudit.gate("card.json", key="audit.pub", lock="ganaudit.lock").objections == []
        assert "seed1" in team.http.get(f"/audits/{stored['id']}/card/html").text

        files = {path.name: path.read_bytes() for path in Path("runs").iterdir()}
        repeated = team.run_audit(files, name="renamed")
        assert (repeated["state"], repeated["trial"]) == ("done", 1)
    finally:
        server.stop()


def test_evaluator_descriptions_equal_those_in_stored_locks():
    """A lock compares these strings, so rewording one would make it refuse its evaluator."""
    stored = json.loads((FORMAT_1 / "evaluators.json").read_text())
    for name, protocol in stored["pretrained"].items():
        evaluator_class = PRETRAINED_EVALUATORS[name]
        assert protocol == {
            "weights": evaluator_class.weights.sha256,
            "preprocessing": evaluator_class.preprocessing,
        }
    for scale, preprocessing in stored["custom"].items():
        assert Preprocessor(NORMALIZATIONS[scale], (32, 48), grey=True).description == preprocessing
