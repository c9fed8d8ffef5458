"""Helpers that write small training logs in each format."""

import io
import json
import struct
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from tests.samples import SHARED_DATA

LOGS = SHARED_DATA / "logs"
STEPS = np.arange(200) * 50


def make_noisy_series(mean, std=0.05, seed=0):
    return mean + std * np.random.default_rng(seed).standard_normal(len(STEPS))


def make_step_change(step, before, after):
    return np.where(step > STEPS, before, after)


def make_healthy_columns():
    return {
        "step": STEPS,
        "g_loss": make_noisy_series(1.0),
        "d_loss": make_noisy_series(1.2, seed=1),
    }


def write_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    return Path(path)


def write_csv(path="run/metrics.csv", **overrides):
    """Write the CSV log of a healthy run, with the columns in `overrides` added or replaced."""
    columns = make_healthy_columns() | overrides
    arrays = [np.broadcast_to(column, STEPS.shape) for column in columns.values()]
    rows = [columns, *zip(*arrays, strict=True)]
    return write_text(path, "".join(",".join(map(str, row)) + "\n" for row in rows))


def write_jsonl(path, rows):
    return write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def write_recorder_log(directory, class_counts, key="families", declared_counts=None):
    """Write the recorder's log of a healthy run, with each row's `class_counts` under `key`."""
    columns = [column.tolist() for column in make_healthy_columns().values()]
    rows = [
        {"step": step, "generator_loss": g_loss, "critic_loss": d_loss, key: counts}
        for step, g_loss, d_loss, counts in zip(*columns, class_counts, strict=True)
    ]
    header = {"recorder": 1, "start": 0, "roster": declared_counts or {}}
    return write_jsonl(Path(directory, "ganaudit-log.jsonl"), [header, *rows])


def draw_class_counts(get_weights, size=640, names="abcd"):
    """Draw `size` labels at each step, with the class weights `get_weights(step)`."""
    rng = np.random.default_rng(0)
    rows = []
    for step in STEPS:
        weights = np.array(get_weights(step), float)
        counts = rng.multinomial(size, weights / weights.sum()).tolist()
        rows.append({name: count for name, count in zip(names, counts, strict=True) if count})
    return rows


def encode_event(step, tag, value, as_tensor=False):
    """Return the TFRecord of an event. `value` is a number, image bytes or `TensorProto` fields."""
    if isinstance(value, bytes):
        content = {"image": {"encoded_image_string": value}}
    elif isinstance(value, dict):
        content = {"tensor": value}
    elif as_tensor:  # as TensorFlow 2 writes scalars
        content = {"tensor": {"dtype": "DT_FLOAT", "tensor_content": struct.pack("<f", value)}}
    else:
        content = {"simple_value": value}
    event = Event(step=step, summary={"value": [{"tag": tag} | content]})
    buffer = io.BytesIO()
    RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()
