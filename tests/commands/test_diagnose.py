"""The `diagnose` command, its use of `track` results, and the diagnoses on an audit's card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import ganaudit
from ganaudit.checkpoints.layout import read_layout
from ganaudit.measurement.training_logs import diagnose_run_logs
from ganaudit.report.formats import render_markdown
from ganaudit.report.html import render_html
from ganaudit.runtime.files import compute_file_digest
from ganaudit.schema.results import SnapshotRecommendation, SnapshotResult, TrackResult
from ganaudit.verdict.policies import load_policy
from tests.diagnosis.logs import (
    draw_class_counts,
    encode_event,
    make_step_change,
    write_csv,
    write_recorder_log,
    write_text,
)
from tests.evidence import (
    CLASS_NAMES,
    make_class_measurements,
    make_copy_statistics,
    make_evidence,
    make_five_runs,
    make_metrics,
    make_modes,
    make_run,
    write_card,
)
from tests.samples import load_fashion_mnist, save_npz

NAN_LOSS = {"d_loss": make_step_change(6000, 1, np.nan)}


def write_track(path, runs):
    policy = load_policy("checkpoint")
    evidence = make_evidence(*runs)
    cards = [ganaudit.judge(make_evidence(run), policy) for run in runs]
    track = TrackResult(
        name="run",
        snapshots=[
            SnapshotResult(
                steps=[index], tag="", run=run, verdict=card.verdict, findings=card.findings
            )
            for index, (run, card) in enumerate(zip(runs, cards, strict=True))
        ],
        recommendation=SnapshotRecommendation(snapshot=None, reason="", barred={}),
        skipped=[],
        losses=[],
        notes=[],
        command=None,
        policy=policy,
        **{key: getattr(evidence, key) for key in ("yardstick", "protocol", "lock", "created")},
    )
    return write_text(path, track.model_dump_json())


def test_diagnose_exits_with_0_on_a_fault_and_fits_80_columns(run_cli):
    exit_code, stdout, _ = run_cli("diagnose", write_csv(**NAN_LOSS).parent)
    assert exit_code == 0 and "non-finite, from step 6,000" in stdout
    assert max(map(len, stdout.splitlines())) <= 80
    assert "<path" in Path("ganaudit-diagnosis/run/diagnosis.html").read_text()
    exit_code, stdout, _ = run_cli("diagnose", write_csv(mine=1), "--column", "fid=mine", "--json")
    assert (
        exit_code == 0
        and "FID ended at 1.00" in json.loads(stdout)["claims"]["distributional"]["observed"][0]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "does not exist"),
        (["."], "no training log"),
        ([".", "--column", "x"], "SIGNAL="),
    ],
)
def test_invalid_input_exits_with_2_and_a_message(run_cli, arguments, message):
    exit_code, _, error = run_cli("diagnose", *arguments)
    assert exit_code == 2 and message in error and "Traceback" not in error


def test_diagnose_does_not_import_torch():
    script = "import sys, ganaudit; ganaudit.diagnose('run'); sys.exit('torch' in sys.modules)"
    write_csv()
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_track_results_are_used_only_if_the_digest_matches():
    write_csv()
    weights = write_text("run/G_9.pt", "weights")
    copying = make_run(
        "G_9",
        digest=compute_file_digest(weights),
        train_copies=make_copy_statistics(flagged=400),
    )
    write_track("ganaudit-track/run/track.json", [make_run("G_1"), copying])
    assessment = ganaudit.diagnose("run").claims["distributional"]
    assert (assessment.state, assessment.standing) == (
        "copies",
        "faulty",
    ) and "G_9" in assessment.observed[0]
    weights.write_text("other weights")
    diagnosis = ganaudit.diagnose("run")
    assert not diagnosis.is_faulty and "other snapshots" in diagnosis.notes[0]


def test_snapshot_failing_several_criteria_is_named_once():
    failing = make_run("G_9", metrics=make_metrics(precision=0.1, recall=0.1))
    diagnosis = ganaudit.diagnose(write_csv(), track=write_track("t.json", [failing]))
    headline, recall, precision, _ = diagnosis.claims["distributional"].observed
    assert headline == "The last snapshot, G_9, fails recall and precision on the tuning split."
    assert recall.startswith("For recall: recall") and precision.startswith("For precision")


def test_undecided_snapshot_names_the_affected_class():
    shares = {"cat": make_class_measurements(0.25), "dog": make_class_measurements(0.75)}
    underrepresented = make_run("G_9", modes=make_modes(**shares))
    diagnosis = ganaudit.diagnose(write_csv(), track=write_track("t.json", [underrepresented]))
    headline, detail, _ = diagnosis.claims["distributional"].observed
    assert "leaves mode_coverage undecided" in headline and "cat" in detail


def test_runs_with_the_same_name_have_separate_outputs(run_cli):
    for seed, flagged in [("a", 400), ("b", 0)]:
        weights = write_text(write_csv(f"{seed}/run/metrics.csv").with_name("G.pt"), seed)
        run = make_run(
            "G",
            digest=compute_file_digest(weights),
            train_copies=make_copy_statistics(flagged=flagged),
        )
        write_track(f"ganaudit-track/{seed}/run/track.json", [run])
        run_cli("diagnose", Path(seed, "run").resolve())
    diagnoses = [
        json.loads(Path(f"ganaudit-diagnosis/{seed}/run/diagnosis.json").read_text())
        for seed in "ab"
    ]
    assert [
        diagnosis["claims"]["distributional"]["state"] == "copies" for diagnosis in diagnoses
    ] == [True, False]


def test_mode_hopping_is_detected_from_snapshots():
    def make_collapsed_run(index):
        dominant_class = CLASS_NAMES[index % 2]
        shares = {
            name: make_class_measurements(float(name == dominant_class)) for name in CLASS_NAMES
        }
        return make_run(f"G_{index}", modes=make_modes(**shares))

    diagnosis = ganaudit.diagnose(
        write_csv(), track=write_track("t.json", [*map(make_collapsed_run, range(8))])
    )
    assert [cause.mechanism for cause in diagnosis.causes] == ["mode_hopping"]


@pytest.mark.parametrize(
    ("weights", "log"),
    [
        ("{}/G.pt", "{}/metrics.csv"),
        ("{}/checkpoints/G.pt", "{}/logs/metrics.csv"),
        ("{}.pt", "{}.csv"),
        ("{}.pt", "logs/{}/metrics.csv"),
    ],
)
def test_logs_are_matched_to_their_run(weights, log):
    runs = [make_run(name, path=weights.format(name)) for name in ("seed1", "seed10", "seed2")]
    write_csv(Path("runs", log.format("seed1")))
    write_csv(Path("runs", log.format("seed10")), **NAN_LOSS)
    write_csv("runs/whose.csv", **NAN_LOSS)
    diagnoses = diagnose_run_logs(Path("runs"), runs)
    assert {name: diagnosis.is_faulty for name, diagnosis in diagnoses.items()} == {
        "seed1": False,
        "seed10": True,
    }


def test_unnamed_logs_are_used_only_for_the_sole_run_of_a_directory():
    write_csv(**NAN_LOSS)
    run, weights = make_run("G", path="G.pt"), write_text("run/G.pt", "")
    assert diagnose_run_logs(Path("run"), [run])["G"].is_faulty
    assert diagnose_run_logs(weights, [run])["G"].is_faulty
    write_text("run/other.pt", "")
    assert diagnose_run_logs(weights, [run]) == {}


def test_no_text_from_a_log_reaches_the_card():
    secret = "/home/trainer/patient_0042.png"
    dropped = draw_class_counts(
        lambda step: [1, 1, step < 6000], names=["0", CLASS_NAMES[0], secret]
    )
    write_recorder_log("runs/seed0", dropped)
    write_text("runs/seed0/broken.csv", f"step,d_loss\n1,{secret}\n")
    write_text("runs/seed1/patient_0042.csv", f"step,d_loss\n1,{secret}\n")
    write_csv("runs/seed2/patient_1.csv")
    write_csv("runs/seed2/patient_2.csv")
    Path("runs/seed3").mkdir()
    Path("runs/seed3/events.out.tfevents.1.trainer").write_bytes(encode_event(0, "d_loss", 1))
    diagnoses = diagnose_run_logs(Path("runs"), make_five_runs())
    assert diagnoses["seed0"].causes and "could not be read" in diagnoses["seed0"].notes[0]
    assert (
        "could not be read" in diagnoses["seed1"].summary
        and "several" in diagnoses["seed2"].summary
    )
    assert {"0", CLASS_NAMES[0], "#1"} == diagnoses["seed0"].plots[-1].lines.keys()
    text = "".join(diagnosis.model_dump_json() for diagnosis in diagnoses.values())
    assert "seed3" in diagnoses and not any(
        word in text for word in ("patient", "trainer", "runs/")
    )


def test_audit_skips_fifos_external_symlinks_and_oversized_logs():
    write_text("runs/seed0/notes.txt", "")
    os.mkfifo("runs/seed0/pipe.csv")
    Path("runs/seed0/link.csv").symlink_to(write_csv("elsewhere.csv").resolve())
    with write_csv("runs/seed1/metrics.csv").open("r+b") as file:
        file.truncate(2**27)
    diagnoses = diagnose_run_logs(Path("runs"), make_five_runs())
    assert [*diagnoses] == ["seed1"] and "beyond 64 MiB" in diagnoses["seed1"].summary


def test_logs_are_rendered_on_the_card_and_change_neither_verdict_nor_digest():
    name = "<b>seed0"
    training = {
        name: ganaudit.diagnose(write_csv(**NAN_LOSS)),
        "seed1": ganaudit.diagnose(write_csv()),
    }
    for runs in (
        make_five_runs(),
        make_five_runs(non_finite="its weights"),
        [make_run()],
    ):
        without_logs = make_evidence(*runs)
        card = ganaudit.judge(without_logs.model_copy(update={"training": training}), "release")
        assert card.findings == ganaudit.judge(without_logs, "release").findings
        assert card.evidence.digest == without_logs.digest
    page = render_html(ganaudit.load_card(write_card(card)))
    assert "The arithmetic overflowed" in page and 'class="trace hue1"' in page and name not in page
    assert "non-finite, from step 6,000" in render_markdown(card)
    assert "Training logs" not in render_html(ganaudit.judge(without_logs, "release"))


def test_evaluate_adds_diagnoses_to_the_card_and_keeps_its_verdict(fixture_lock):
    save_npz("runs/seed0.npz", load_fashion_mnist("train", slice(200))[0])
    without_logs = ganaudit.evaluate("runs", lock=fixture_lock, samples=200)
    write_csv("runs/seed0/alice/metrics.csv", **NAN_LOSS)
    write_text("runs/seed0/alice/old.csv", "step,d_loss\n1,/home/alice/run\n")
    card = ganaudit.evaluate("runs", lock=fixture_lock, samples=200, out="card")
    assert (card.verdict, card.evidence.runs) == (without_logs.verdict, without_logs.evidence.runs)
    assert [finding.outcome for finding in card.findings] == [
        finding.outcome for finding in without_logs.findings
    ]
    texts = {path.suffix: path.read_text() for path in Path("card").glob("*.*")}
    for text in (texts[".html"], texts[".md"]):
        assert "Training logs" in text and "non-finite, from step 6,000" in text
    assert ".trace" in texts[".html"].partition("</style>")[0]
    assert not any("alice" in text or str(Path.cwd()) in text for text in texts.values())


def test_logs_beside_checkpoints_are_not_detected_as_runs():
    for seed in ("runs/seed0", "runs/seed1"):
        write_recorder_log(seed, draw_class_counts(lambda step: [1] * 4))
        for name in ("logs/metrics.csv", "stats.jsonl", "train.log", "events.out.tfevents.1.a.2.0"):
            write_csv(Path(seed, name))
        ganaudit.diagnose(Path(seed, "ganaudit-log.jsonl"), out=Path(seed, "diagnosis"))
        torch.save({"weight": torch.ones(1)}, Path(seed, "G.pt"))
    layout = read_layout(Path("runs"), None, [], [])
    assert [[entry.path.name for entry in run] for run in layout.runs] == [["G.pt"]] * 2
    assert not layout.ignored
