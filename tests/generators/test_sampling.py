import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ganaudit.data.dataset import compute_pixel_digest
from ganaudit.generators.calling import ClassEncoding
from ganaudit.generators.sampling import GeneratedImages
from ganaudit.runtime.errors import CheckpointError
from ganaudit.schema.options import AuditOptions
from tests.generators import networks
from tests.generators.helpers import create_state_dict, get_only_stream, open_runs, write_checkpoint
from tests.samples import load_dataset, load_fashion_mnist, read_all_pixels, save_image_directory


def open_stream(class_name, **options):
    write_checkpoint("G.pt", create_state_dict(network_class=getattr(networks, class_name)))
    run_set = open_runs(class_name, **options)
    return run_set.streams["G"], run_set.runs[0].notes


def test_flat_output_is_read_as_a_square_image():
    assert read_all_pixels(open_stream("Flat")[0]).shape == (400, 8, 8, 3)


@pytest.mark.parametrize("options", [{}, {"batch_statistics": True}])
@pytest.mark.parametrize("class_name", ["Noisy", "WithBatchNorm"])
def test_sample_depends_only_on_its_index(class_name, options):
    indices = np.array([399, 5, 70])
    baseline = read_all_pixels(open_stream(class_name, **options)[0])
    assert np.array_equal(
        open_stream(class_name, **options)[0].read_images(indices), baseline[indices]
    )
    assert len(np.unique(baseline, axis=0)) == 400


def test_different_sampling_seed_gives_different_samples():
    assert (
        read_all_pixels(open_stream("Flat")[0])
        != read_all_pixels(open_stream("Flat", sampling_seed=1)[0])
    ).mean() > 0.9


def test_sampling_preserves_the_global_rng_state():
    stream, rng_state = open_stream("Noisy")[0], torch.get_rng_state()
    read_all_pixels(stream)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_eval_mode_is_used_unless_batch_statistics_are_requested():
    eval_stream, notes = open_stream("WithBatchNorm")
    batch_stream, _ = open_stream("WithBatchNorm", batch_statistics=True)
    assert "eval mode" in notes
    # Dropout would make half of the pixels mid-grey.
    assert (read_all_pixels(eval_stream) == 128).mean() < 0.05
    assert read_all_pixels(batch_stream).std() > 1.2 * read_all_pixels(eval_stream).std()


@pytest.mark.parametrize(
    ("class_name", "value_range"), [("SigmoidOutput", "[0, 1]"), ("Flat", "[-1, 1]")]
)
def test_output_range_is_inferred_and_noted(class_name, value_range):
    stream, notes = open_stream(class_name)
    assert f"output read as {value_range}" in notes
    assert read_all_pixels(stream).min() < 40


def test_ambiguous_output_range_requires_the_option():
    with pytest.raises(CheckpointError, match="--output-range=LOW:HIGH"):
        open_stream("ScaledOutput")
    images = read_all_pixels(open_stream("ScaledOutput", output_range="-3:3")[0])
    assert np.abs(images.astype(int) - read_all_pixels(open_stream("Flat")[0])).max() <= 1


def test_unit_range_is_not_inferred_for_bright_real_images():
    with pytest.raises(CheckpointError, match="upper half"):
        open_stream("SigmoidOutput", images=130 + load_fashion_mnist("train", slice(40))[0] // 3)


def test_generated_samples_equal_the_pngs_of_a_training_script():
    stream = open_stream("Flat")[0]
    floats = torch.from_numpy(stream.sampler.generate_block(0)[..., 0])
    quantized = ((floats + 1) / 2).mul(255).add(0.5).clamp(0, 255).to(torch.uint8).numpy()
    generated = stream.read_images(np.arange(len(quantized)))
    assert (
        load_dataset(save_image_directory("saved", quantized)).digest
        == load_dataset(save_image_directory("generated", generated)).digest
    )


def test_ambiguous_latent_shape_requires_the_option():
    with pytest.raises(CheckpointError, match="--latent"):
        open_stream("Padded")
    assert open_stream("Padded", latent="8x4x4", output_range="-1:1")[0].size == (8, 8)


def test_classes_are_drawn_in_the_real_proportions_and_recorded():
    stream, notes = open_stream("Conditional")
    assert np.array_equal(
        read_all_pixels(stream).mean(axis=(1, 2, 3)) > 128, stream.labels == "dog"
    )
    assert (stream.labels == "dog").mean() == pytest.approx(0.25, abs=0.07)
    assert any("shape 8," in note for note in notes)


def test_class_ids_follow_the_datasets_class_list():
    labels = np.array(["shirt", "bag", "shirt"])
    encoding = ClassEncoding.from_labels(labels, ["shirt", "coat", "bag", "boot"], is_one_hot=True)
    assert encoding.encode_classes(np.arange(2)).tolist() == [[0, 0, 1, 0], [1, 0, 0, 0]]
    sorted_encoding = ClassEncoding.from_labels(labels, None, is_one_hot=False)
    assert sorted_encoding.encode_classes(np.arange(2)).tolist() == [0, 1]


def test_ambiguous_numeric_class_names_require_class_order():
    def get_class_ids(class_count, class_order=None):
        names = list(map(str, range(class_count)))
        real_data = load_dataset(
            save_image_directory(
                f"to{class_count}", load_fashion_mnist("train", slice(class_count))[0], names
            )
        )
        classes = ClassEncoding.from_labels(
            real_data.labels, real_data.source.class_names, False, class_order
        )
        return dict(zip(classes.names, classes.class_ids, strict=True))

    assert get_class_ids(10)["2"] == 2
    with pytest.raises(CheckpointError, match=r"named 10 could have ID 10.*or ID 2"):
        get_class_ids(12)
    assert (get_class_ids(12, "numeric")["2"], get_class_ids(12, "listed")["2"]) == (2, 4)


def test_class_ids_follow_the_class_order_option():
    stream, notes = open_stream("Conditional", class_order="dog, cat")
    assert np.array_equal(
        read_all_pixels(stream).mean(axis=(1, 2, 3)) > 128, stream.labels == "cat"
    )
    assert "class order: dog and cat" in notes
    with pytest.raises(CheckpointError, match="assigns no ID to cat"):
        open_stream("Conditional", class_order=["dog", "bird"])


def test_one_hot_conditioning_requires_the_option():
    with pytest.raises(CheckpointError, match="--conditioning one-hot"):
        open_stream("OneHot")
    assert set(open_stream("OneHot", conditioning="one-hot")[0].labels) == {"cat", "dog"}


def test_optional_or_unused_class_input_follows_the_conditioning_option():
    assert open_stream("OptionalLabels", latent=8, output_range="-1:1")[0].labels is None
    assert set(open_stream("OptionalLabels", conditioning="integer")[0].labels) == {"cat", "dog"}
    assert open_stream("UnusedLabels", conditioning="none", labels=None)[0].labels is None


@pytest.mark.parametrize("generator_args", [["side=6", "channels = 3"], {"side": 6, "channels": 3}])
def test_generator_args_are_passed_and_noted(generator_args):
    write_checkpoint("G.pt", networks.Configurable(6, 3).state_dict())
    with pytest.raises(CheckpointError, match="--generator-args NAME=VALUE"):
        open_runs("Configurable")
    assert (
        "Configurable(side=6, channels=3)"
        in open_runs("Configurable", generator_args=generator_args).runs[0].notes
    )


@given(st.integers() | st.booleans() | st.lists(st.floats(-9, 9)) | st.text("ab1/. "))
def test_generator_args_parse_python_literals(value):
    assert AuditOptions(generator_args=f"key={value!r}").generator_args == {"key": value}


def test_bgr_output_is_converted_to_rgb():
    write_checkpoint("G.pt", networks.Configurable(6, 3).state_dict())
    rgb, bgr = (
        open_runs("Configurable", generator_args=["side=6", "channels=3"], channel_order=order)
        for order in ("rgb", "bgr")
    )
    assert np.array_equal(
        read_all_pixels(get_only_stream(bgr)), read_all_pixels(get_only_stream(rgb))[..., ::-1]
    )
    assert "channels read as BGR" in bgr.runs[0].notes


def test_truncation_is_opt_in_even_if_the_network_enables_it_by_default():
    baseline, baseline_notes = open_stream("Truncated")
    truncated, notes = open_stream("Truncated", truncation=0.7)
    assert np.array_equal(read_all_pixels(baseline), read_all_pixels(open_stream("Flat")[0]))
    assert (
        read_all_pixels(truncated).std(axis=0).mean()
        < 0.8 * read_all_pixels(baseline).std(axis=0).mean()
    )
    assert set(notes) - set(baseline_notes) == {"truncation 0.7"}
    with pytest.raises(CheckpointError, match="--truncation is not supported"):
        open_stream("Flat", truncation=0.7)


def test_first_output_is_used_unless_a_larger_image_follows():
    assert np.array_equal(
        read_all_pixels(open_stream("WithStyles")[0]), read_all_pixels(open_stream("Flat")[0])
    )
    with pytest.raises(CheckpointError, match="not the largest image"):
        open_stream("MultiScale")


def test_cached_digests_depend_on_the_output_range():
    sampler = open_stream("SigmoidOutput")[0].sampler
    for value_range in [(0, 1), (-1, 1)]:
        samples = GeneratedImages(
            sampler, 32, value_range, sampling_digest="the same weights and options"
        )
        assert next(samples.iter_shards()).digests == [
            *map(compute_pixel_digest, read_all_pixels(samples))
        ]
