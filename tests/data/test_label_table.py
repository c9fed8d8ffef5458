import json
from pathlib import Path

import pytest

from ganaudit import AuditError
from tests.data.containers import read_contents, write_container
from tests.samples import load_dataset, load_fashion_mnist, save_image

TABLE = "file_name,label,patient\nx/a.png,cat,007\nx/b.png,dog,7\nx/c.png,cat,NA\n"
EXPECTED = {"x/a.png": ("cat", "007"), "x/b.png": ("dog", "7"), "x/c.png": ("cat", "NA")}


def load_table_rows(text, name="metadata.csv", encoding="utf-8"):
    for stem, image in zip("abc", load_fashion_mnist("train")[0], strict=False):
        save_image(f"data/x/{stem}.png", image)
    Path("data", name).write_bytes(text.encode(encoding))
    dataset = load_dataset("data", group="Patient")
    return {
        dataset.get_image_name(row): (dataset.labels[row], dataset.groups[row])
        for row in range(len(dataset))
    }


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace(",", ";").replace("\n", "\r\n"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ", "),
        "Scans of 2026,,\n\n" + TABLE.replace("\n", "\n,,\n"),
        TABLE.replace("file_name,label", "File Name,LABEL"),
        TABLE.replace("x/", ".\\x\\"),
        TABLE.replace("x/", ""),
        TABLE.replace("\n", "\r"),
        "sep=;\n" + TABLE.replace(",", ";"),
        TABLE.replace("x/", "X/").replace(".png", ".PNG"),
        TABLE.replace("x/", "C:\\Users\\me\\scans\\x\\"),
        TABLE.replace("x/", "").replace(".png", "").replace("file_name", "image_id"),
        TABLE.replace("a.png,cat", "a.png,Cat"),
        TABLE.replace("a.png,cat", "a.png,cat."),
        TABLE.replace("a.png,cat", "a.png,\uff43\uff41\uff54"),
        TABLE.replace(",7\n", ",7.0\n"),
        TABLE.replace(",007\n", ',007,, ,""\n'),
    ],
)
def test_csv_variants_give_same_classes_and_groups(text):
    assert load_table_rows(text) == EXPECTED


def test_utf16_table_is_parsed():
    assert load_table_rows(TABLE.replace(",", "\t"), "labels.tsv", "utf-16") == EXPECTED


def test_json_lines_match_csv():
    records = [
        {"file_name": file, "label": label, "patient": patient, "boxes": [[1, 2]]}
        for file, (label, patient) in EXPECTED.items()
    ]
    lines = "\ufeff" + "\r\n\r\n".join(map(json.dumps, records)).replace('"7"', "7")
    assert load_table_rows(lines, "metadata.jsonl") == EXPECTED
    with pytest.raises(AuditError, match="line 5 is not valid JSON"):
        load_table_rows(lines[:-1], "metadata.jsonl")


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_table_is_detected_inside_archive(name):
    load_table_rows(TABLE)
    files = {path.as_posix(): path.read_bytes() for path in Path("data").rglob("*.*")}
    assert read_contents(load_dataset(write_container(name, files))) == read_contents(
        load_dataset("data")
    )


def test_single_letter_labels_are_case_sensitive():
    rows = load_table_rows(TABLE.replace("cat", "a").replace("dog", "A"))
    assert [label for label, _ in map(rows.get, EXPECTED)] == ["a", "A", "a"]


def test_unrelated_dataset_json_is_ignored():
    write_container("data", {"dataset.json": '{"labels": {"background": 0}}'})
    assert load_table_rows(TABLE) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE + "x/d.png,cat,1\n", r"1 rows match no image \('x/d.png'\)"),
        (TABLE.replace("x/b.png,dog,7\n", ""), r"1 images have no row \('x/b.png'\)"),
        (TABLE + "x/a.png,dog,1\n", "listed twice"),
        (TABLE.replace("dog", ""), r"1 images have no label \('x/b.png'\)"),
        (
            TABLE.replace("patient", "video"),
            "0 columns named Patient, expected 1. Its columns are: file_name, label",
        ),
        (TABLE.replace("dog", "dog, large"), "row 3 has 4 fields, but the header has 3"),
        (TABLE.replace("007", "007,,x"), "row 2 has 5 fields, but the header has 3"),
        (TABLE.partition("\n")[2], "has no header"),
    ],
)
def test_invalid_table_error_states_cause(text, message):
    with pytest.raises(AuditError, match=message):
        load_table_rows(text)


@pytest.mark.parametrize("group", ["x,\ny", 'p, "\nq'])
def test_quoted_multiline_cell_is_read_unchanged(group):
    quoted = '"' + group.replace('"', '""') + '"'
    assert load_table_rows(TABLE.replace("007", quoted))["x/a.png"] == ("cat", group)


def test_blank_quoted_field_beyond_the_header_is_ignored():
    assert load_table_rows(TABLE.replace("007", '007," "')) == EXPECTED
