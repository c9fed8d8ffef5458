import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ganaudit
from ganaudit.service.messages import ResourceLimits, SubmissionError
from ganaudit.service.resource_limits import run_limited_process
from tests.samples import FIXTURES, GENERATOR, copy_stored_card, load_fashion_mnist, save_npz
from tests.service.harness import build_npz, has_exited, make_checkpoint_files, wait_until

CHECKPOINT = FIXTURES / "good/seed0.safetensors"


def write_files(directory, files):
    for name, content in files.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_bytes(content)


def test_remote_audit_matches_local_evidence_and_passes_the_gate(
    server, run_cli, fixture_lock, monkeypatch
):
    client = server.create_client("fashion")
    monkeypatch.setenv("GANAUDIT_TOKEN", client.token)
    exit_code, stdout, _ = run_cli(
        "evaluate", CHECKPOINT, "--server", server.url, "--out", "served"
    )
    flags = ["--generator", GENERATOR, "--lock", fixture_lock, "--policy", "checkpoint"]
    assert exit_code == run_cli("evaluate", CHECKPOINT, *flags, "--out", "local")[0] == 0
    served, local = map(ganaudit.load_card, ["served", "local"])
    assert served.evidence.digest == local.evidence.digest
    assert served.evidence.runs == local.evidence.runs
    assert "generated the samples of seed0" in stdout
    files = {"card.json", "card.html", "card.md", "card.intoto.jsonl"}
    assert {file.name for file in Path("served").iterdir()} == files

    Path("project.pub").write_text(client.http.get("/key").text)
    Path("other.pub").write_text(server.create_client("tiny").http.get("/key").text)
    gate = ["gate", "served", "--policy", "checkpoint", "--checkpoint", CHECKPOINT]
    assert (
        run_cli(
            *gate, "--key", "project.pub", "--lock", client.project_directory / "ganaudit.lock"
        )[0]
        == 0
    )
    assert run_cli(*gate, "--key", "other.pub")[0] == 1


def test_partial_upload_of_a_training_directory_matches_a_local_audit(server, client):
    for seed in range(2):
        for step in (100, 200, 300):
            [content] = make_checkpoint_files([seed, step]).values()
            write_files(f"runs/seed{seed}", {f"G_step{step}.safetensors": content})
        write_files(
            f"runs/seed{seed}", {"D.safetensors": safetensors.numpy.save({"w": np.ones(9)})}
        )
        losses = "".join(f"{step},1.{step},0.7\n" for step in range(30))
        other_files = {"optimizer.pt": bytes(3 << 20), "train.py": b"raise", "fakes/1.png": b"png"}
        write_files(
            f"runs/seed{seed}", other_files | {"log.csv": f"step,d_loss,g_loss\n{losses}".encode()}
        )
    Path("recipe.toml").write_text('objective = "hinge"')
    flags = ["--snapshot", "200", "--output-range=-1:1", "--recipe", "recipe.toml"]
    script = (
        "import sys\n"
        "sys.modules |= dict.fromkeys(['torch', 'fastapi', 'huey', 'psutil', 'cryptography'])\n"
        "import ganaudit.cli; ganaudit.cli.main()"
    )
    command = [sys.executable, "-c", script, "evaluate", "runs", "--server", server.url, *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert "discriminators and optimisers: seed0/D.safetensors" in result.stderr
    assert "Excluded other snapshots: seed0/G_step100.safetensors" in result.stderr
    served, runs = ganaudit.load_card("ganaudit-card").evidence, Path("runs").resolve()
    with chdir(shutil.copytree(client.project_directory, "copy")):
        options = {"snapshot": 200, "output_range": "-1:1", "recipe": {"objective": "hinge"}}
        local = ganaudit.evaluate(runs, **options).evidence
    assert (served.digest, served.runs) == (local.digest, local.runs)
    assert (served.notes[1:], served.training) == (local.notes, local.training)
    assert [*served.training] == ["seed0", "seed1"]


def test_resubmission_is_idempotent_until_the_audit_configuration_changes(server, client):
    files = make_checkpoint_files(1) | {"training_options.json": b"{}"}
    first, entries = client.run_audit(files), client.open_ledger().entries
    repeated = client.post_upload(dict(reversed(files.items())) | {"train.py": b"raise"})
    assert (repeated.status_code, repeated.json()) == (200, first)
    assert client.open_ledger().entries == entries
    config = client.project_directory / "ganaudit.toml"
    settings = config.read_text()
    config.write_text(settings.replace('"checkpoint"', '"privacy"'))
    reconfigured = client.run_audit(files)
    config.write_text(settings)
    assert (reconfigured["id"] != first["id"], reconfigured["trial"]) == (True, first["trial"])
    wait_until(lambda: not server.list_uploads())


def test_different_labels_or_sampling_options_spend_a_new_trial(client):
    images = load_fashion_mnist("train", slice(500, 540))[0]
    sample_sets = [
        build_npz(images=images, labels=np.arange(40) % class_count) for class_count in (2, 3)
    ]
    audits = [client.run_audit({"samples.npz": content}) for content in sample_sets]
    audits += [
        client.run_audit(make_checkpoint_files(2), **query)
        for query in ({}, {"output_range": "-1:1.001"})
    ]
    assert len({audit["trial"] for audit in audits} - {None}) == 4
    assert "received the samples" in client.http.get(f"/audits/{audits[0]['id']}/card/md").text


def test_no_card_format_contains_real_images_or_server_paths(server, client):
    real = np.concatenate(
        [load_fashion_mnist("train", slice(20))[0], load_fashion_mnist("holdout", slice(20))[0]]
    )
    audit = client.run_audit({"samples.npz": build_npz(images=real)})
    assert audit["verdict"] == "fail"
    results_directory = server.state.get_results_directory(audit["id"])
    assert "data:image" in (results_directory / "private/review.html").read_text()
    for format_name in ("json", "signature", "html", "md", "junit", "csv", "hf"):
        response = client.http.get(f"/audits/{audit['id']}/card/{format_name}")
        assert response.status_code == 200
        for secret in ("data:image", "iVBOR", str(server.directory), "patients", "0001.png"):
            assert secret not in response.text
    for private_path in ("private%2Freview.html", "..%2Fprivate", "review"):
        assert client.http.get(f"/audits/{audit['id']}/card/{private_path}").status_code in (
            404,
            422,
        )


def test_upload_errors_are_shown_and_server_errors_are_withheld(server, client):
    mismatched = client.run_audit({"seed0/G.safetensors": CHECKPOINT.read_bytes()}, name="runs")
    assert mismatched["summary"].startswith(
        "runs/seed0/G.safetensors has 20 tensors that LinearGenerator"
    )
    missing = client.run_audit(make_checkpoint_files(3), generator="missing")
    assert "secret" not in missing["summary"]
    image = client.project_directory / "patients/0001.png"
    content = image.read_bytes()
    image.write_bytes(content[:50])
    corrupt = client.run_audit(make_checkpoint_files(3))
    image.write_bytes(content)
    assert corrupt["summary"].startswith("The audit failed on the server.")
    results_directory = server.state.get_results_directory(corrupt["id"])
    assert "0001.png" in (results_directory / "private/log.txt").read_text()
    assert client.run_audit(make_checkpoint_files(3))["state"] == "done"


def test_upload_with_too_many_runs_fails(client):
    sample_sets = {
        f"seed{seed}.npz": build_npz(images=load_fashion_mnist("train", slice(seed, seed + 8))[0])
        for seed in range(21)
    }
    assert (
        client.run_audit(sample_sets)["summary"]
        == "The upload contains 21 runs, which exceeds the limit of 20. Submit fewer runs."
    )


def test_server_failure_exits_2_and_leaves_no_stale_card(server, client, run_cli):
    copy_stored_card("ganaudit-card")
    save_npz("runs/a.npz", load_fashion_mnist("train", slice(2))[0])
    exit_code, stdout, stderr = run_cli("evaluate", "runs", "--server", server.url)
    assert (exit_code, stdout, [*Path("ganaudit-card").glob("*.*")]) == (2, "", [])
    assert "contains 2 images" in stderr


def test_unregistered_generator_is_reported(server, client, run_cli):
    write_files("runs", make_checkpoint_files(1))
    Path("ganaudit.toml").write_text('generator = "mine.py:Mine"')
    evaluate = ["evaluate", "runs", "--server", server.url]
    assert "has no architecture Mine" in run_cli(*evaluate)[2]
    assert "Error: Mine is not an architecture" in run_cli(*evaluate, "--generator", "Mine")[2]


def test_hung_or_out_of_memory_job_blocks_no_other_and_spends_no_trial(server, client):
    spent, pid_file = client.open_ledger().spent_trials, client.project_directory / "hung.pid"
    pid_file.unlink(missing_ok=True)
    hung_id = client.submit_upload(make_checkpoint_files(4), generator="hang")
    wait_until(lambda: pid_file.exists() and pid_file.read_text())
    over_limit = client.run_audit(make_checkpoint_files(4), generator="exhaust-memory")
    assert "memory limit of 1,500 MiB" in over_limit["summary"]
    done = client.run_audit(make_checkpoint_files(4))
    assert client.http.get(f"/audits/{hung_id}/card/json").status_code == 409
    assert client.http.post(f"/audits/{hung_id}/cancel").json()["state"] == "cancelled"
    assert client.http.post(f"/audits/{done['id']}/cancel").status_code == 409
    wait_until(lambda: has_exited(pid_file) and not server.list_uploads(), 30)
    assert client.open_ledger().spent_trials == spent + 1


def test_job_is_stopped_at_the_time_limit(server, client):
    limits = ResourceLimits(**client.http.get(f"{server.url}/api/project").json()["limits"])
    assert limits.seconds == 900
    with pytest.raises(SubmissionError, match="exceeded the time limit of 1 s"):
        run_limited_process(partial(time.sleep, 600), limits.model_copy(update={"seconds": 1}))


@pytest.mark.parametrize(
    "kill_point", ["job-answer.json", "job-ledger.jsonl", "job-card.json", "worker-card.html"]
)
def test_audit_killed_around_its_ledger_write_records_one_entry(server, client, kill_point):
    entry_count = len(client.open_ledger().entries)
    audit = client.run_audit(make_checkpoint_files(5), generator=kill_point)
    assert (audit["state"], len(client.open_ledger().entries)) == ("done", entry_count + 1)
    assert has_exited(client.project_directory / f"{kill_point}.pid")
    card = ganaudit.Card(**client.http.get(f"/audits/{audit['id']}/card/json").json())
    assert client.open_ledger().find_ledger_mismatch(card.evidence) is None
    wait_until(lambda: not server.list_uploads())


def test_killed_server_leaves_no_processes_and_resumes_audits_on_restart(server, client, run_cli):
    entry_count, descendants = (
        len(client.open_ledger().entries),
        server.process.children(recursive=True),
    )
    blocking_ids = [
        client.submit_upload(make_checkpoint_files(seed), generator="hang") for seed in (6, 7)
    ]
    write_files("runs", make_checkpoint_files(6))
    with ThreadPoolExecutor() as pool:
        flags = ["--server", server.url, "--generator", "server-ledger.jsonl"]
        evaluation = pool.submit(run_cli, "evaluate", "runs", *flags)
        wait_until(lambda: client.http.get("/audits?outcome=queued&text=runs").json())
        queued_id = client.submit_upload(make_checkpoint_files(8))
        client.http.post(f"/audits/{blocking_ids[0]}/cancel")
        server.process.wait(240)
        wait_until(lambda: has_exited(client.project_directory / "server-ledger.jsonl.pid"), 30)
        wait_until(lambda: all(has_exited(process.pid) for process in descendants), 30)
        (server.state.uploads / "half-received").mkdir()
        server.start()
        exit_code, _, stderr = evaluation.result()
    assert (exit_code, "The server is unavailable" in stderr) == (1, True)
    assert "GANAUDIT_TOKEN" not in server.startup_log
    assert client.wait_for_audit(queued_id)["state"] == "done"
    assert len(client.open_ledger().entries) == entry_count + 2
    client.http.post(f"/audits/{blocking_ids[1]}/cancel")
    wait_until(lambda: not server.list_uploads())


def test_fifty_concurrent_submissions_all_finish_within_the_budget(server):
    client = server.create_client("low-budget")

    def submit_numbered_upload(index):
        """Six uploads compete for three trials, the rest fail early, and the last two repeat."""
        return client.submit_upload(
            make_checkpoint_files(index % 48),
            generator="missing" if index % 8 else "LinearGenerator",
        )

    with ThreadPoolExecutor(50) as pool:
        ids = list(pool.map(submit_numbered_upload, range(50)))
    assert ids[48:] == ids[:2]
    audits = [client.wait_for_audit(audit) for audit in set(ids)]
    assert len(audits) == len(client.http.get("/audits").json()) == 48
    assert sorted(audit["trial"] for audit in audits if audit["verdict"]) == [1, 2, 3]
    assert sum("trial budget is exhausted" in audit["summary"] for audit in audits) == 3
    ledger = client.http.get("/ledger").json()
    assert (ledger["spent"], len(ledger["entries"])) == (3, 3)
    assert str(server.directory) not in json.dumps(audits)


def test_verbose_logs_reach_only_the_operator(server, client):
    audit = client.run_audit(make_checkpoint_files(9))
    server_log = (server.directory / "server.log").read_text()
    job_log = (server.state.get_results_directory(audit["id"]) / "private/log.txt").read_text()
    assert f"Starting audit {audit['id']}" in server_log
    assert "INFO ganaudit." in job_log
    assert client.token not in server_log + job_log
    card = client.http.get(f"/audits/{audit['id']}/card/json").text
    assert "INFO ganaudit." not in card + json.dumps(audit)
