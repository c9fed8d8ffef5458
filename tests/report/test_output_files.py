"""No command removes or replaces a file that ganaudit did not write."""

import stat
import subprocess
import sys
from pathlib import Path

import pytest

from ganaudit import AuditError
from ganaudit.service.database import StateDirectory
from tests.diagnosis.logs import write_csv
from tests.samples import FIXTURES, GENERATOR, copy_stored_card, load_fashion_mnist, save_npz

CARD_FILES = ["card.json", "card.html", "card.md", "card.intoto.jsonl"]
PRIVATE_FILES = ["private/review.html", "private/flagged.csv", "private/.gitignore"]
EXPORTS = ["card.xml", "card.csv", "card.hf.md"]
USER_TEXT = "The user's own work.\n"


def write_user_files(directory, names):
    paths = [Path(directory, name) for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(USER_TEXT)
    return paths


def assert_intact(paths):
    assert [path.read_text() for path in paths] == [USER_TEXT] * len(paths)


@pytest.mark.parametrize("server", [[], ["--server="]])
def test_failed_audit_preserves_user_files(run_cli, server):
    paths = write_user_files("docs", [*CARD_FILES, *PRIVATE_FILES, *EXPORTS])
    assert run_cli("evaluate", "missing", "--out", "docs", *server)[0] == 2
    assert_intact(paths)


@pytest.mark.parametrize("name", [*CARD_FILES, *PRIVATE_FILES])
def test_audit_fails_early_if_it_would_replace_a_user_file(run_cli, name):
    paths = write_user_files("docs", [name])
    exit_code, _, error = run_cli("evaluate", "missing", "--out", "docs")
    assert (exit_code, f"docs/{name} exists" in error) == (2, True)
    assert_intact(paths)


def test_only_ganaudit_outputs_move_to_previous(run_cli):
    copy_stored_card("out")
    paths = write_user_files("out", ["card.csv", "private/previous/card.csv"])
    with Path("out/card.hf.md").open("a", encoding="utf-8") as file:
        file.write(USER_TEXT)
    run_cli("evaluate", "missing", "--out", "out")
    assert_intact(paths)
    assert {path.name for path in Path("out").glob("card.*")} == {"card.csv", "card.hf.md"}
    assert Path("out/private/previous/card.json").exists()
    assert stat.S_IMODE(Path("out/private").stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("labels.csv", ["--out", "labels.csv"]),
        ("index.html", ["--out", "index.html"]),
        ("train.py", ["--out", "train.py", "--format", "md"]),
        ("docs/card.csv", ["--out", "docs"]),
    ],
)
def test_export_does_not_replace_a_user_file(run_cli, name, arguments):
    copy_stored_card("card")
    paths = write_user_files(".", [name])
    assert run_cli("card", "card", *arguments)[0] == 2
    assert_intact(paths)
    assert [*Path().glob("docs/*")] in ([], paths)


@pytest.mark.parametrize("name", ["card.md", "card.hf.md", "card.csv"])
def test_edited_export_is_not_replaced(run_cli, name):
    copy_stored_card("card")
    assert [run_cli("card", "card", "--out", name)[0] for _ in range(2)] == [0, 0]
    lines = Path(name).read_text(encoding="utf-8").splitlines(keepends=True)
    lines.insert(len(lines) if name.endswith(".csv") else 5, USER_TEXT)
    Path(name).write_text("".join(lines), encoding="utf-8")
    assert run_cli("card", "card", "--out", name)[0] == 2
    assert USER_TEXT in Path(name).read_text(encoding="utf-8")


def test_user_created_private_directory_is_rejected(run_cli):
    write_user_files("docs", ["private/plans.md"])
    assert "docs/private exists" in run_cli("evaluate", "missing", "--out", "docs")[2]


def test_export_replaces_earlier_exports_but_not_a_stored_card(run_cli):
    stored_card = copy_stored_card("card")
    copy_stored_card("other")
    assert [run_cli("card", "card", "--out", "card")[0] for _ in range(2)] == [0, 0]
    assert run_cli("card", "card", "--format", "md", "--out", "other/card.json")[0] == 2
    assert Path("other/card.json").read_text(encoding="utf-8") == stored_card


@pytest.fixture
def command_lines(small_audit_options):
    save_npz("tuning.npz", *load_fashion_mnist("holdout", slice(200, 400)))
    settings = small_audit_options | {"tuning": "tuning.npz", "generator": GENERATOR}
    Path("ganaudit.toml").write_text(
        "".join(f"{key} = {value!r}\n" for key, value in settings.items())
    )
    weights = FIXTURES / "good/seed0.safetensors"
    return {
        "evaluate": ["evaluate", weights],
        "dry run": ["evaluate", weights, "--dry-run"],
        "track": ["track", weights],
        "diagnose": ["diagnose", write_csv()],
        "lab": ["lab", "--part", "games"],
    }


@pytest.mark.parametrize("name", ["evaluate", "dry run", "track", "diagnose", "lab"])
def test_each_command_replaces_only_its_earlier_output(run_cli, command_lines, name):
    arguments = [*command_lines[name], "--out", "out"]
    assert 2 not in [run_cli(*arguments)[0] for _ in range(2)]
    output_paths = [path for path in Path("out").rglob("*.*") if "previous" not in path.parts]
    assert output_paths
    for path in {path.suffix: path for path in output_paths}.values():
        path.write_text(USER_TEXT)
        assert run_cli(*arguments)[0] == 2
        assert_intact([path])
        path.unlink()


def test_service_rejects_a_directory_with_user_files_in_uploads():
    """It would delete those files as partial uploads of interrupted submissions."""
    paths = write_user_files("site", ["uploads/photos/1.png", ".gitignore"])
    with pytest.raises(AuditError, match="is neither empty nor a state directory"):
        StateDirectory.create_directory(Path("site"))
    assert_intact(paths)


def test_recognising_outputs_does_not_import_the_renderers_dependencies():
    script = "import sys, ganaudit.report.output_files; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"jinja2", "rich", "numpy", "torch"} & set(module_names)
