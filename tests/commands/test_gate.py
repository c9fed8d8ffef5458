import base64
import json
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key

import ganaudit
from ganaudit import AuditError, judge
from ganaudit.lock.comparability import build_baseline
from ganaudit.lock.signature import load_signer, sign_card
from ganaudit.runtime.files import compute_checkpoint_digest, compute_file_digest
from tests.evidence import (
    make_evidence,
    make_five_runs,
    make_metrics,
    make_run,
    make_trial,
    write_card,
)
from tests.keys import write_key_pair
from tests.samples import load_dataset, load_fashion_mnist, save_image_directory, save_npz


def edit_card(change, path="card.json"):
    card = json.loads(Path(path).read_text())
    change(card)
    Path(path).write_text(json.dumps(card, indent=2))


def run_gate(run_cli, *flags):
    exit_code, out, err = run_cli("gate", "card.json", *flags)
    return exit_code, " ".join((out + err).split())


@pytest.fixture
def passing_card():
    Path("G.pt").write_bytes(b"weights")
    card = judge(make_evidence(*make_five_runs(digest=compute_file_digest(Path("G.pt")))))
    write_card(card)
    return card


@pytest.fixture
def signed_card(passing_card):
    write_key_pair("key")
    Path("card.intoto.jsonl").write_text(sign_card(passing_card, load_signer(Path("key.pem"))))


def test_passing_card_reports_verified_and_unchecked_items(run_cli, passing_card):
    exit_code, output = run_gate(run_cli, "--checkpoint", "G.pt")
    assert exit_code == 0
    assert "Verified: the file to be shipped." in output
    assert "Not checked: the ledger (--lock) and the signature (--key)" in output


def test_gate_policy_overrides_card_policy(run_cli):
    write_card(judge(make_evidence(make_run()), "checkpoint"))
    assert [run_gate(run_cli, *flags)[0] for flags in ([], ["--policy", "checkpoint"])] == [3, 0]
    Path("ganaudit.toml").write_text('policy = "checkpoint"')
    assert run_gate(run_cli)[0] == 0


def test_edited_verdict_is_rejected(run_cli):
    write_card(judge(make_evidence(make_run())))
    edit_card(lambda card: card.update(verdict="pass"))
    exit_code, output = run_gate(run_cli, "--policy", "checkpoint")
    assert exit_code == 1
    assert "stored verdict is pass, but the recomputed verdict is inconclusive" in output


def test_signature_is_independent_of_json_formatting(run_cli, signed_card):
    edit_card(lambda card: None)
    assert run_gate(run_cli, "--key", "key.pub")[0] == 0


def test_edited_metric_on_signed_card_is_rejected(run_cli, signed_card):
    edit_card(
        lambda card: card["evidence"]["runs"][0]["metrics"]["classifier"]["fid"].update(value=1)
    )
    exit_code, output = run_gate(run_cli, "--key", "key.pub")
    assert (exit_code, "edited since" in output) == (1, True)


def test_missing_or_foreign_signature_is_rejected(run_cli, signed_card):
    write_key_pair("other")
    assert "does not match the key other.pub" in run_gate(run_cli, "--key", "other.pub")[1]
    Path("card.intoto.jsonl").unlink()
    exit_code, output = run_gate(run_cli, "--key", "key.pub")
    assert (exit_code, "signature card.intoto.jsonl is missing" in output) == (1, True)


def test_swapped_public_and_private_keys_are_reported(run_cli, signed_card):
    assert "key.pem cannot be read as a public key" in run_gate(run_cli, "--key", "key.pem")[1]
    assert "key.pub is not a signing key" in run_cli("evaluate", "G.pt", "--sign", "key.pub")[2]


def test_signature_conforms_to_dsse_and_in_toto(signed_card):
    envelope = json.loads(Path("card.intoto.jsonl").read_text())
    payload_type, body = envelope["payloadType"].encode(), base64.b64decode(envelope["payload"])
    message = b" ".join(
        [b"DSSEv1", b"%d" % len(payload_type), payload_type, b"%d" % len(body), body]
    )
    key = load_pem_public_key(Path("key.pub").read_bytes())
    key.verify(base64.b64decode(envelope["signatures"][0]["sig"]), message)
    statement = json.loads(body)
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    assert statement["subject"][3]["digest"] == {"sha256": compute_file_digest(Path("G.pt"))}


def test_unaudited_checkpoint_is_rejected_as_file_or_in_directory(run_cli, passing_card):
    Path("ship").mkdir()
    Path("ship/README.md").write_text("About")
    assert run_gate(run_cli, "--checkpoint", "ship")[0] == 1
    Path("G.pt").rename("ship/model.pt")
    for name in ("LICENSE", "card.html"):
        Path("ship", name).write_text("About")
    assert run_gate(run_cli, "--checkpoint", "ship")[0] == 0
    Path("ship/generator").write_bytes(b"PK\3\4\0\0")
    assert run_gate(run_cli, "--checkpoint", "ship")[0] == 1
    Path("ship/generator").unlink()
    Path("ship/model.onnx").write_bytes(b"other weights")
    for path in ("ship", "ship/model.onnx"):
        exit_code, output = run_gate(run_cli, "--checkpoint", path)
        assert (exit_code, "ship/model.onnx" in output) == (1, True)


def test_onnx_graph_is_verified_with_external_data():
    Path("ship").mkdir()
    for name in ("G.onnx", "G.onnx.data"):
        Path("ship", name).write_text(name)
    write_card(
        judge(make_evidence(*make_five_runs(digest=compute_checkpoint_digest(Path("ship/G.onnx")))))
    )
    assert ganaudit.gate(".", checkpoint=["ship", "ship/G.onnx"])
    Path("ship/G.onnx.data").write_text("other weights")
    assert not ganaudit.gate(".", checkpoint="ship/G.onnx")


def test_sample_sets_are_matched_by_pixels():
    images = load_fashion_mnist("train", slice(20))[0]
    audited_digest = load_dataset(save_npz("samples.npz", images)).digest
    write_card(judge(make_evidence(*make_five_runs(kind="samples", digest=audited_digest))))
    assert ganaudit.gate(".", checkpoint=save_image_directory("same", images)).verdict == "pass"
    assert (
        ganaudit.gate(".", checkpoint=save_image_directory("fewer", images[1:])).verdict == "fail"
    )


def test_card_with_missing_evidence_does_not_pass(run_cli, passing_card):
    exit_code, output = run_gate(run_cli, "--policy", "augmentation")
    assert (exit_code, "Downstream utility was not measured" in output) == (3, True)
    edit_card(lambda card: card["evidence"]["runs"][3]["metrics"]["classifier"].pop("recall"))
    exit_code, output = run_gate(run_cli)
    assert (exit_code, "seed3 is missing the metric recall for evaluator classifier" in output) == (
        2,
        True,
    )


def iter_key_paths(value, parent_keys=()):
    parts = value.items() if isinstance(value, dict) else [(0, value[0])] if value else []
    for key, part in parts:
        yield (*parent_keys, key)
        if isinstance(part, dict | list):
            yield from iter_key_paths(part, (*parent_keys, key))


def test_deleting_any_evidence_field_does_not_crash_gate():
    text = judge(make_evidence(make_run()), "checkpoint").model_dump_json()
    for *parent_keys, last_key in iter_key_paths(json.loads(text)["evidence"]):
        card = json.loads(text)
        part = card["evidence"]
        for key in parent_keys:
            part = part[key]
        del part[last_key]
        Path("card.json").write_text(json.dumps(card))
        try:
            verdict = ganaudit.gate("card.json", policy="checkpoint").verdict
        except AuditError:
            continue
        is_required = last_key in ("train_copies", "holdout_copies", "modes", "yardstick")
        assert not (is_required and verdict == "pass"), (parent_keys, last_key)


def test_newer_format_and_oversized_card_are_rejected(run_cli, passing_card):
    edit_card(lambda card: card.update(format=2, more=1))
    exit_code, output = run_gate(run_cli)
    assert (exit_code, "format 2, which is newer" in output) == (2, True)
    with Path("card.json").open("wb") as file:
        file.truncate(2**33)
    assert "exceeds the limit of 100 MiB" in run_gate(run_cli)[1]


def test_unknown_card_keys_suggest_upgrade(run_cli, passing_card):
    edit_card(lambda card: card["evidence"]["runs"][0].update(watermark=1))
    exit_code, output = run_gate(run_cli)
    assert (exit_code, "unknown key watermark" in output, "upgrade" in output) == (2, True, True)


@pytest.mark.parametrize("flag", ["--key", "--lock", "--baseline", "--policy"])
def test_empty_option_value_is_rejected(run_cli, passing_card, flag):
    exit_code, output = run_gate(run_cli, flag, "")
    assert (exit_code, f"{flag[2:]} is empty" in output) == (2, True)


def test_only_passing_decision_is_truthy_and_empty_glob_is_rejected(passing_card):
    assert ganaudit.gate(".")
    assert not ganaudit.gate(".", policy="augmentation")
    with pytest.raises(AuditError, match="`checkpoint` is empty"):
        ganaudit.gate(".", checkpoint=Path().glob("*.pth"))


@pytest.mark.parametrize("shipped", [".", "G.pt"])
def test_config_in_checkpoint_directory_must_be_explicit(run_cli, passing_card, shipped):
    Path("ganaudit.toml").write_text('policy = "augmentation"')
    exit_code, output = run_gate(run_cli, "--checkpoint", shipped)
    assert (exit_code, "--config ganaudit.toml" in output) == (2, True)
    assert run_gate(run_cli, "--checkpoint", shipped, "--config", "ganaudit.toml")[0] == 3


def test_trial_over_budget_fails(run_cli):
    write_card(
        judge(make_evidence(*make_five_runs()).model_copy(update={"trial": make_trial(number=11)}))
    )
    exit_code, output = run_gate(run_cli)
    assert (exit_code, "trial 11 of a budget of 10" in output) == (1, True)


def make_evidence_with_recalls(*recalls):
    return make_evidence(
        *(
            make_run(f"seed{seed}", metrics=make_metrics(recall=recall))
            for seed, recall in enumerate(recalls)
        )
    )


@pytest.mark.parametrize(
    ("recalls", "verdict"),
    [
        ([0.9, 0.9, 0.9, 0.9, 0.8], "pass"),
        ([0.9, 0.9, 0.9, 0.9, 0.76], "inconclusive"),
        ([0.77] * 5, "fail"),  # each is near the baseline's minimum, but the mean is much lower
        ([0.7] * 5, "fail"),
    ],
)
def test_recall_regression_against_baseline_decides_verdict(recalls, verdict):
    write_card(judge(make_evidence_with_recalls(0.9, 0.9, 0.9, 0.9, 0.8)), "last.json")
    decision = ganaudit.gate(
        write_card(judge(make_evidence_with_recalls(*recalls))), baseline="last.json"
    )
    [recall] = (finding for finding in decision.card.findings if finding.criterion == "recall")
    assert (decision.verdict, recall.outcome) == (verdict, verdict)


@pytest.mark.parametrize(
    ("recalls", "notice"),
    [([0.9] * 5, None), ([0.2] * 5, "The baseline FAILED"), ([0.9], "The baseline did not pass")],
)
def test_baseline_verdict_is_recomputed_and_reported(run_cli, recalls, notice):
    write_card(
        judge(make_evidence_with_recalls(*recalls)).model_copy(update={"verdict": "pass"}),
        "last.json",
    )
    write_card(judge(make_evidence_with_recalls(*[0.9] * 5)))
    output = run_gate(run_cli, "--baseline", "last.json")[1]
    assert notice in output if notice else "its own audit" not in output


def test_regressed_card_fails_as_its_own_baseline():
    baseline = build_baseline(judge(make_evidence_with_recalls(*[0.9] * 5)))
    regressed = make_evidence_with_recalls(*[0.7] * 5).model_copy(update={"baseline": baseline})
    assert ganaudit.gate(write_card(judge(regressed)), baseline="card.json").verdict == "fail"


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["gate", "card.json", "--key", "key.pub"], ["card", ".", "--out", "x"]],
)
def test_card_commands_do_not_import_torch(arguments, signed_card):
    script = "import sys; sys.modules['torch'] = None; from ganaudit.cli import main; main()"
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True)
