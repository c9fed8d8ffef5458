"""Reading each log format, resolving resumes, and merging the logs of one run."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ganaudit import AuditError
from ganaudit.diagnosis.loading import read_log
from ganaudit.diagnosis.log_formats import TEXT_FORMAT
from ganaudit.diagnosis.log_table import LogTable, build_training_log
from ganaudit.diagnosis.training_log import match_header
from tests.diagnosis.logs import LOGS, encode_event, write_csv, write_jsonl, write_text
from tests.samples import requires_shared_data


def load_log_text(text, name="log.csv", **columns):
    return read_log(write_text(name, text), columns)


def get_points(log, signal="critic_loss"):
    return dict(zip(log.signals[signal].steps, log.signals[signal].values, strict=True))


@pytest.mark.parametrize(
    ("header", "signal"),
    [
        ("Loss/D/loss", "critic_loss"),
        ("train_disc_loss", "critic_loss"),
        ("gen_total_loss", "generator_loss"),
        ("errD", "critic_loss"),
        ("Discriminator Loss", "critic_loss"),
        ("train/g_loss_step", "generator_loss"),
        ("D(G(z))", "fake_score"),
        ("Metrics/fid50k_full", "fid"),
        ("d_loss_real", None),
        ("val_d_loss", None),
        ("Best FID score", None),
        ("loss", None),
    ],
)
def test_match_header_recognizes_only_unambiguous_headers(header, signal):
    assert match_header(header, {}) == signal


@pytest.mark.parametrize(
    "text",
    [
        "step,d_loss\n900,0.5\n1000,1250.25\n",
        "\ufeffMy run\n\nStep ; D Loss\r\n900;0,5\r\n;\r\n1.000;1.250,25\r\n",
        'step\td_loss\n900\t.5\n"1,000"\t"1,250.25"\nTotal\t9\n',
        'step,d_loss\n900,tensor(0.5000)\n1000,"tensor(1250.25, grad_fn=<AddBackward0>)"\n',
        "step,d_loss\n1000,1250.25\n900,0.5\n",
        "step,d_loss,g_loss\n900,0.5,1\nstep,d_loss,g_loss\n1000,1250.25,1\n1100,0.",
    ],
)
def test_csv_dialects_give_the_same_values(text):
    assert get_points(load_log_text(text)) == {900: 0.5, 1000: 1250.25}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step;d_loss\n1;1,250\n", "decimal mark or a thousands separator"),
        ("step,d_loss\n1,0,5\n", "line 2 has more cells"),
        ("step,d_loss\n1,0.5\n2,high\n", "line 3 has 'high'"),
        ("step,d_loss,errD\n1,1,1\n", "each match the signal critic_loss"),
        ("step,d_loss,d_loss\n1,1,1\n", "two columns"),
        ("step,d_loss\nnan,1\n", "not a valid count"),
        ("step,mine\n1,1\n", "--column critic_loss=HEADING"),
        ("", "no training log"),
    ],
)
def test_ambiguous_or_invalid_csv_is_rejected_with_the_cause(text, message):
    with pytest.raises(AuditError, match=f"log.csv.*{message}"):
        load_log_text(text)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.tsv", "step\td_loss\n1\t2"), ("a.txt", "step 1 d_loss: 2"), ("a.jsonl", '{"d_loss": 2}')],
)
def test_utf16_logs_are_read(name, text):
    Path(name).write_text(text, encoding="utf-16")
    assert get_points(read_log(Path(name), {})) == {1: 2}


def test_column_map_overrides_header_patterns():
    log = load_log_text("tick,d_loss,mine\n7,1,2\n", step="tick", critic_loss="Mine")
    assert get_points(log) == {7: 2}
    with pytest.raises(AuditError, match="no values in a column named 'other'"):
        load_log_text("step,d_loss\n1,1\n", generator_loss="other")
    with pytest.raises(AuditError, match="'loss' is not a signal"):
        load_log_text("step,d_loss\n1,1\n", loss="d_loss")


def test_lightning_blanks_are_not_nan_and_epoch_means_are_ignored():
    log = load_log_text(
        "d_loss_epoch,d_loss_step,epoch,g_loss,step\n,1,0,,0\n,,0,2,0\n9,,0,,1\n,nan,1,,2\n"
    )
    assert get_points(log) == pytest.approx({0: 1, 2: np.nan}, nan_ok=True)
    assert get_points(log, "generator_loss") == {0: 2}


def test_per_epoch_step_counter_is_not_a_resume():
    log = load_log_text("epoch,batch,d_loss\n1,0,1\n1,1,2\n2,0,3\n2,1,4\n")
    assert (get_points(log), log.resume_steps) == ({0: 1, 1: 2, 2: 3, 3: 4}, [])


def test_epoch_length_is_inferred_from_logged_steps():
    log = load_log_text("epoch,step,d_loss\n0,200,1\n0,400,2\n1,200,3\n1,400,4\n")
    assert get_points(log) == {200: 1, 400: 2, 600: 3, 800: 4}
    log = load_log_text("epoch,batch,d_loss\n1,937,1\n2,937,2\n")
    assert (log.unit, get_points(log)) == ("epoch", {1: 1, 2: 2})


@pytest.mark.parametrize("value", ["NaN", "-Infinity", "tensor(nan, grad_fn=<AddBackward0>)"])
def test_text_log_keeps_non_finite_values(value):
    assert not np.isfinite(get_points(load_log_text(f"step 1 d_loss: {value}", "train.log"))[1])


def test_resume_replaces_the_repeated_steps():
    log = load_log_text("step,d_loss,fid\n0,1,\n1,1,\n2,9,\n3,nan,300\n4,nan,\n2,2,\n3,3,\n")
    assert (get_points(log), log.resume_steps, "fid" in log.signals) == (
        {0: 1, 1: 1, 2: 2, 3: 3},
        [2],
        False,
    )


def test_later_file_is_a_resume_and_equal_start_steps_are_multiple_runs():
    write_text("run/version_0/metrics.csv", "step,d_loss\n0,1\n1,1\n2,nan\n")
    write_text("run/version_1/metrics.csv", "step,d_loss\n2,2\n3,3\n")
    log = read_log(Path("run"), {})
    assert (get_points(log), log.resume_steps) == ({0: 1, 1: 1, 2: 2, 3: 3}, [2])
    write_text("run/version_2/metrics.csv", "step,d_loss\n0,2\n")
    with pytest.raises(AuditError, match=r"multiple training runs.*version_0.*version_2"):
        read_log(Path("run"), {})


@given(st.lists(st.integers(0, 30), min_size=1, max_size=30))
def test_steps_are_sorted_and_the_last_row_wins_for_any_row_order(steps):
    log = build_training_log(
        LogTable(({"step": step, "d_loss": index} for index, step in enumerate(steps)), {})
    )
    assert (np.diff(log["critic_loss"].steps) > 0).all()
    assert get_points(log)[steps[-1]] == len(steps) - 1


@pytest.mark.parametrize(
    "line",
    [
        "[2/25][30/100] Loss_D: 0.5000 Loss_G: 3.0000 D(x): 0.9 D(G(z)): 0.1 / 0.05",
        "[Epoch 2/200] [Batch 30/100] [D loss: 0.500000] [G loss: 3.000000]",
        "[INFO] 2020-09-15 13:24:04 > Step:     230 Progress: 0.1% Elapsed: 0:00:05 ada_p: No "
        "Discriminator_loss: 0.5 Generator_loss: 3 ",
        "[INFO] 2022-01-01 00:00:00 > Step:    230 Gen_loss: 3.0 Dis_loss: 5e-01 Cls_loss: N/A",
        "Iteration 230, Discriminator Loss: 0.5, Generator Loss: 3.0",
        "Batch 230/938 Loss D: 0.5000, loss G: 3.0000",
        "{'step': 230, 'd_loss': np.float32(0.5), 'g_loss': tensor(3., device='cuda:0')}",
    ],
)
def test_text_log_line_formats_are_read(line):
    log = load_log_text(f"Namespace(lr=0.0002)\n{line}\nSaved.\n", "train.log")
    assert (get_points(log), get_points(log, "generator_loss")) == ({230: 0.5}, {230: 3})


def test_studiogan_best_fid_is_not_read_as_fid():
    text = "> FID score (Step: 4, Using test moments): 9.5\n> Best FID score (Step: 2, Using x): 3"
    assert get_points(load_log_text(text, "train.log"), "fid") == {4: 9.5}


def test_nvlabs_files_are_joined_by_kimg_and_an_empty_mean_is_not_nan():
    def make_stats_row(kimg, loss, num=8):
        means = {"Progress/kimg": kimg, "Loss/D/loss": loss, "Loss/signs/fake": -0.5}
        row = {key: {"num": 1, "mean": mean} for key, mean in means.items()}
        return row | {"Loss/D/loss": {"num": num, "mean": loss}, "timestamp": 1.0}

    write_jsonl(
        "run/stats.jsonl",
        [make_stats_row(0.03, 1), make_stats_row(4.03, 2), make_stats_row(8.03, np.nan, num=0)],
    )
    metric_row = {"results": {"fid50k_full": 30}, "snapshot_pkl": "network-snapshot-000004.pkl"}
    write_jsonl("run/metric-fid50k_full.jsonl", [metric_row])
    write_text("run/training_options.json", '{"resume_pkl": "ffhq.pkl"}')
    log = read_log(Path("run"), {})
    assert (log.unit, get_points(log), get_points(log, "fid")) == ("kimg", {0: 1, 4: 2}, {4: 30})
    assert (log["fake_accuracy"].median, log.resume_steps) == (0.75, [0])


def test_partial_json_line_is_allowed_only_at_the_end_or_before_a_resume():
    row = '{"step": 1, "d_loss": 2}\n'
    partial_row = '{"step": 2, "d_l\n'
    assert get_points(
        load_log_text(row + partial_row + '{"recorder": 1}\n' + partial_row, "log.jsonl")
    ) == {1: 2}
    with pytest.raises(AuditError, match="line 1 is not a valid JSON object"):
        load_log_text(partial_row + row, "log.jsonl")


def test_tensorboard_reader_skips_images_and_a_truncated_last_record():
    records = [
        encode_event(0, "loss/d", 1),
        encode_event(1, "grid", bytes(50_000)),
        encode_event(300, "loss/d", 2, True),
    ]
    path = Path("events.out.tfevents.1.host")
    path.write_bytes(b"".join(records) + encode_event(301, "loss/d", 3)[:-6])
    assert get_points(read_log(path, {})) == {0: 1, 300: 2}
    path.write_bytes(records[0] + bytes(40))
    with pytest.raises(AuditError, match="corrupt at byte"):
        read_log(path, {})


def test_tensorboard_tensor_is_read_only_if_it_holds_one_float():
    tensors = [
        {"dtype": "DT_FLOAT", "float_val": [0.5]},
        {"dtype": "DT_DOUBLE", "double_val": [0.1]},
        {"dtype": "DT_DOUBLE", "tensor_content": np.float64(0.2).tobytes()},
        {"dtype": "DT_FLOAT", "float_val": [1, 2]},
        {"dtype": "DT_FLOAT", "tensor_content": bytes(8)},
        {"dtype": "DT_STRING", "string_val": [b"text"]},
    ]
    records = [encode_event(step, "d_loss", tensor) for step, tensor in enumerate(tensors)]
    path = Path("events.out.tfevents.1.host")
    path.write_bytes(b"".join(records))
    assert get_points(read_log(path, {})) == {0: 0.5, 1: 0.1, 2: 0.2}


def test_json_null_is_missing_and_json_nan_is_kept():
    rows = [{"step": 0, "d_loss": 1}, {"step": 1, "d_loss": None}, {"step": 2, "d_loss": np.nan}]
    log = read_log(write_jsonl("log.jsonl", rows), {})
    assert get_points(log) == pytest.approx({0: 1, 2: np.nan}, nan_ok=True)


def test_logs_that_disagree_are_not_merged():
    write_text("run/metrics.csv", "step,d_loss\n0,1\n")
    Path("run/events.out.tfevents.1").write_bytes(
        encode_event(0, "d_loss", 1.1) + encode_event(0, "fid", 9)
    )
    log = read_log(Path("run"), {})
    assert "fid" not in log.signals and "disagrees with a CSV log on critic_loss" in log.notes[0]


def test_unrelated_files_are_ignored_and_an_invalid_log_is_reported():
    write_csv()
    write_text("run/labels.csv", "file,label\na.png,cat\n")
    write_text("run/README.txt", "The loss is explained elsewhere.")
    write_text("run/old.jsonl", "{\n{\n")
    log = read_log(Path("run"), {})
    assert log.sources == ["a CSV log"] and ["old.jsonl" in note for note in log.notes] == [True]


def test_file_over_the_size_limit_is_rejected():
    with write_csv().open("r+b") as file:
        file.truncate(TEXT_FORMAT.max_bytes + 1)
    with pytest.raises(AuditError, match="exceeds the limit of 256 MiB"):
        read_log(Path("run"), {})


@requires_shared_data
def test_real_tensorboard_file_matches_its_stats_jsonl():
    directory = LOGS / "stylegan2-ada"
    stats, events = (read_log(next(directory.glob(name)), {}) for name in ("stats.*", "events.*"))
    assert len(stats.signals) == 7 and len(events["critic_loss"]) == 80
    for name in stats.signals:
        assert get_points(events, name) == pytest.approx(get_points(stats, name), rel=1e-6)


def test_conflicting_text_logs_are_skipped_when_a_csv_log_exists():
    write_csv()
    for name in ("nohup.out", "train.log"):
        write_text(f"run/{name}", "step 0 d_loss: 1.2")
    assert "several start at the same step" in read_log(Path("run"), {}).notes[0]
