"""The registry of criteria, and the validation of policies and stored cards against it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ganaudit
from ganaudit import judge, load_card
from ganaudit.runtime.errors import ConfigurationError, DataError
from ganaudit.runtime.files import compute_digest
from ganaudit.schema.card import Card, Policy, PolicyLimits
from ganaudit.verdict.criteria import LIMITS
from ganaudit.verdict.policies import POLICIES, compute_policy_digest, resolve_policy
from tests.evidence import make_evidence, make_five_runs, make_metrics, make_run, write_card

EXAMPLE_CRITERION = """
from ganaudit.verdict.checks import check_relative_metrics
from ganaudit.verdict.criteria.base import CriterionDefinition, LikelyCause, LimitDefinition

CRITERION = CriterionDefinition(
    name="example",
    question="Are samples in dense regions?",
    failure_summary="its samples are in sparse regions",
    likely_causes=[LikelyCause(description="It interpolates.", diagnostic="Try `--dry-run`.")],
    check=lambda evidence, policy: check_relative_metrics(
        evidence, {"density": policy.limits.example_limit}
    ),
    limits=[LimitDefinition(name="example_limit", description="An example.", default=0.5)],
    describe_limits=lambda policy: {"Density": f"at least {policy.limits.example_limit} of real"},
    policies=["checkpoint"],
)
"""
JUDGE_SCRIPT = """
import json, ganaudit
from ganaudit.report.html import render_html
from ganaudit.verdict.policies import POLICIES, compute_policy_digest

stored_card = ganaudit.load_card("card.json")
strict_card = ganaudit.judge(stored_card, "strict.toml")
with open("strict.json", "w") as file:
    file.write(strict_card.model_dump_json())
print(json.dumps({
    "default": ganaudit.judge(stored_card, "checkpoint").model_dump(mode="json"),
    "strict": strict_card.model_dump(mode="json"),
    "page": render_html(ganaudit.load_card("strict.json")),
    "schema": ganaudit.Card.model_json_schema(),
    "release_digest": compute_policy_digest(POLICIES["release"]),
}))
"""


def test_one_module_and_one_registry_line_add_a_criterion_with_a_limit():
    package = Path(shutil.copytree(Path(ganaudit.__file__).parent, "source/ganaudit"))
    (package / "verdict/criteria/example.py").write_text(EXAMPLE_CRITERION)
    registry = package / "verdict/criteria/__init__.py"
    registry.write_text(registry.read_text().replace('"bounds",', '"bounds",\n    "example",'))
    write_card(judge(make_evidence(make_run(metrics=make_metrics(density=0.7)))))
    Path("strict.toml").write_text('extends = "checkpoint"\n[limits]\nexample_limit = 0.9')

    environment = os.environ | {"PYTHONPATH": str(package.parent.resolve())}
    output = subprocess.check_output([sys.executable, "-c", JUDGE_SCRIPT], env=environment)
    result = json.loads(output)

    outcomes = {item["criterion"]: item["outcome"] for item in result["default"]["findings"]}
    assert outcomes["example"] == "pass"
    assert result["default"]["policy"]["limits"]["example_limit"] == 0.5
    assert "its samples are in sparse regions" in result["strict"]["summary"]
    for text in ["Are samples in dense regions?", "It interpolates.", "at least 0.9 of real"]:
        assert text in result["page"]
    assert result["schema"] == Card.model_json_schema()
    assert result["release_digest"] == compute_policy_digest(POLICIES["release"])
    with pytest.raises(DataError, match="contains the unknown key example_limit"):
        load_card("strict.json")


def test_limit_names_are_unique():
    assert len({limit.name for limit in LIMITS}) == len(LIMITS)


@pytest.mark.parametrize("name", POLICIES)
def test_builtin_policies_are_valid_and_have_every_limit(name):
    assert resolve_policy(POLICIES[name]) == POLICIES[name]


def test_policy_digest_omits_default_limits():
    policy = Policy(name="a", criteria=["seeds"], limits=PolicyLimits(seeds=3, recall=0.5))
    content = '{"criteria": ["seeds"], "limits": {"seeds": 3}, "name": "a"}'
    assert compute_policy_digest(policy) == compute_digest(content)
    content = '{"criteria": ["seeds"], "name": "a"}'
    assert compute_policy_digest(Policy(name="a", criteria=["seeds"])) == compute_digest(content)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Policy(name="a", criteria=["sharpness"]), "criteria.0: Input should be 'seeds'"),
        (
            Policy(name="a", criteria=["seeds"], limits=PolicyLimits(seed=3)),
            "unknown key limits.seed",
        ),
        (Policy(name="a", criteria=["bounds"]), r"'bounds' and a \[bounds.EVALUATOR\] table"),
    ],
)
def test_judge_rejects_an_invalid_policy(policy, message):
    with pytest.raises(ConfigurationError, match=message):
        judge(make_evidence(make_run()), policy)


def test_load_card_fills_in_a_missing_limit():
    card = judge(make_evidence(*make_five_runs()))
    values = card.model_dump(mode="json")
    del values["policy"]["limits"]["family_fidelity"]
    Path("card.json").write_text(json.dumps(values))
    assert load_card("card.json") == card


def test_load_card_rejects_a_finding_of_an_unknown_criterion():
    values = judge(make_evidence(make_run())).model_dump(mode="json")
    values["findings"][0]["criterion"] = "sharpness"
    Path("card.json").write_text(json.dumps(values))
    with pytest.raises(DataError, match=r"findings\.0\.criterion: Input should be 'seeds'"):
        load_card("card.json")
