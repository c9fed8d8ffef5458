from pathlib import Path

import pytest

from ganaudit.project.config_writer import write_split_settings

CONFIG_PATH = Path("ganaudit.toml")
SETTINGS = {"train": "splits/train", "holdout": "splits/holdout", "group": "patient"}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_write_split_settings_preserves_comments_layout_and_line_endings(newline):
    original_lines = [
        "# Project settings",
        'Group  = "site"  # from the metadata',
        'label-column = "kind"',
        "",
        '# holdout = "DATA"',
        "[weights]  # local copies",
        "",
    ]
    expected_lines = [
        'train = "splits/train"',
        "# Project settings",
        'Group  = "patient"  # from the metadata',
        '# label-column = "kind"',
        "",
        'holdout = "splits/holdout"',
        "[weights]  # local copies",
        "",
    ]
    CONFIG_PATH.write_bytes(newline.join(original_lines).encode())
    assert write_split_settings(CONFIG_PATH, SETTINGS)
    assert CONFIG_PATH.read_bytes() == newline.join(expected_lines).encode()


def test_write_split_settings_leaves_file_unchanged_if_path_is_not_utf8():
    CONFIG_PATH.write_text("# Project settings\n")
    assert not write_split_settings(CONFIG_PATH, {"train": "caf\udce9/train"})
    assert CONFIG_PATH.read_text() == "# Project settings\n"
