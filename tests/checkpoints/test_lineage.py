from pathlib import Path

import pytest

from ganaudit.runtime.errors import CheckpointError
from tests.generators.helpers import create_state_dict, open_runs, write_checkpoint
from tests.generators.training_projects import write_training_options


def write_training(number, initial_seed=None, **fields):
    """Write a run whose weights correlate with `initial_seed`'s, and return its snapshot path."""
    directory = f"0000{number}-faces-auto1"
    state = create_state_dict(number)
    if initial_seed is not None:
        initial_state = create_state_dict(initial_seed)
        state = {key: initial_state[key] + state[key] / 3 for key in state}
    write_checkpoint(f"{directory}/000200.pt", state)
    write_training_options(directory, **{"seed": number} | fields)
    return f"out/{directory}/network-snapshot-000200.pkl"


def get_audited_run_numbers():
    return [int(run.name[:5]) for run in open_runs().runs]


@pytest.mark.parametrize(
    "format_path", [str, "/moved/{}".format, lambda path: "C:\\" + path.replace("/", "\\")]
)
def test_resumed_run_is_not_a_new_seed_even_with_another_seed_value(format_path):
    second_snapshot = write_training(1, initial_seed=0, resume=format_path(write_training(0)))
    write_training(2, initial_seed=0, resume=format_path(second_snapshot))
    write_training(3)
    assert get_audited_run_numbers() == [2, 3]
    assert "00000-faces-auto1 are one training, resumed" in open_runs().notes[0]


def test_resumed_run_is_detected_after_directories_are_renamed():
    write_training(1, initial_seed=0, resume=write_training(0))
    for number, directory in enumerate(sorted(Path("runs").iterdir())):
        directory.rename(f"runs/seed{number}")
    assert [run.name for run in open_runs().runs] == ["seed1"]


def test_forks_of_one_training_count_as_one_seed():
    first_snapshot = write_training(0)
    for number in (1, 2, 3):
        write_training(number, initial_seed=0, resume=first_snapshot)
    assert get_audited_run_numbers() == [3]


@pytest.mark.parametrize("is_in_directory", [False, True])
def test_fine_tunes_of_one_pretrained_network_are_separate_runs(is_in_directory):
    pretrained = (
        write_training(0, data="ffhq.zip")
        if is_in_directory
        else "https://example.org/nets/ffhq.pkl"
    )
    for number in range(1, 6):
        write_training(number, initial_seed=0, resume=pretrained)
    assert get_audited_run_numbers() == [1, 2, 3, 4, 5]


def test_resume_from_copied_snapshot_is_detected_by_correlation():
    write_training(0)
    write_training(1, initial_seed=0, resume="saved/copy.pkl")
    with pytest.raises(CheckpointError, match="correlated"):
        open_runs()


def test_runs_with_equal_recorded_seeds_are_rejected():
    write_training(0)
    write_training(1, seed=0)
    with pytest.raises(CheckpointError, match="both started with seed 0"):
        open_runs()


def test_cyclic_resume_is_rejected():
    write_training(0, resume=write_training(1, resume=write_training(0)))
    with pytest.raises(CheckpointError, match=r"resume_pkl references of .* form a cycle"):
        open_runs()


def test_training_image_count_is_maximum_over_ancestors_and_ignores_xflip():
    write_training(1, initial_seed=0, resume=write_training(0, images=70), images=60)
    write_training(2, images=60)
    write_training(3, images=None)
    assert [run.training_images for run in open_runs().runs] == [70, 60, None]
    [run] = open_runs(target=Path("runs/00002-faces-auto1/000200.pt")).runs
    assert run.training_images == 60


def test_shared_training_options_give_dataset_size_but_no_seed():
    for seed in (0, 1):
        write_checkpoint(f"seed{seed}/G.pt", create_state_dict(seed))
    write_training_options(".", images=70)
    assert [run.training_images for run in open_runs().runs] == [70, 70]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "cannot be read"),
        ("[" * 99_999, "cannot be read"),
        ('{"training_set_kwargs": {"max_size": "many"}}', "max_size"),
        (" " * 2**20 + "{}", "limit of 1 MiB"),
    ],
    ids=["truncated", "nested", "wrong type", "large"],
)
def test_invalid_training_options_raise_checkpoint_error(content, message):
    write_checkpoint("G.pt", create_state_dict())
    Path("runs/training_options.json").write_text(content)
    with pytest.raises(CheckpointError, match=rf"training_options\.json.*{message}"):
        open_runs()
