import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_fid.fid_score import compute_statistics_of_path
from safetensors.torch import load_file
from scipy.linalg import sqrtm

from ganaudit import AuditError, score
from ganaudit.measurement import scoring
from tests.evaluators.networks import build_tiny_network, export_onnx, stub_pretrained_evaluators
from tests.samples import (
    FIXTURES,
    GENERATOR,
    load_fashion_mnist,
    save_image,
    save_image_directory,
    save_npz,
)

CHECKPOINT = FIXTURES / "good" / "seed0.safetensors"
REAL, LABELS = load_fashion_mnist("holdout", slice(150))
SAMPLES = load_fashion_mnist("train", slice(100))[0] // 2


def compute_moments(images):
    features = images.reshape(-1, 4, 7, 4, 7).mean((2, 4)).reshape(-1, 16) / 255
    return {"mu": features.mean(axis=0), "sigma": np.cov(features, rowvar=False)}


def compute_reference_fid(real, samples):
    real_mu, real_sigma = compute_moments(real).values()
    sample_mu, sample_sigma = compute_moments(samples).values()
    root = sqrtm(real_sigma @ sample_sigma).real
    distance = np.sum((real_mu - sample_mu) ** 2) + np.trace(real_sigma + sample_sigma - 2 * root)
    return pytest.approx(distance, rel=1e-5)


def get_fid(result):
    [metrics] = result.metrics.values()
    return metrics["fid"]


@pytest.fixture(autouse=True)
def input_files(monkeypatch):
    stub_pretrained_evaluators(monkeypatch)
    save_npz("real.npz", REAL, LABELS)
    save_npz("samples.npz", SAMPLES)
    np.savez_compressed("external.npz", **compute_moments(REAL))


@pytest.fixture
def small_fid50k(monkeypatch):
    monkeypatch.setattr(scoring, "FID50K_SAMPLE_COUNT", len(SAMPLES))


def test_statistics_on_either_side_give_only_fid():
    full_result = score("real.npz", "samples.npz", save_real="r.npz", save_generated="new/s.npz")
    assert get_fid(full_result).value == compute_reference_fid(REAL, SAMPLES)
    standard_errors = []
    for real, samples, sides in [
        ("r.npz", "samples.npz", ["real"]),
        ("real.npz", "new/s.npz", ["generated"]),
        ("r.npz", "new/s.npz", ["real", "generated"]),
    ]:
        result = score(real, samples)
        assert get_fid(result).value == compute_reference_fid(REAL, SAMPLES)
        assert list(result.metrics["inception-tv"]) == ["fid"]
        protocol = result.protocol
        assert (protocol.statistics, protocol.holdout, protocol.compared) == (sides, 150, 100)
        standard_errors.append(get_fid(result).se)
    assert np.hypot(*standard_errors[:2]) == pytest.approx(get_fid(full_result).se)
    assert standard_errors[2] == 0 < min(standard_errors[:2])


def test_pytorch_fid_loads_saved_statistics(run_cli):
    status, out, _ = run_cli("score", "--real", "real.npz", "--save-real", "r.npz")
    assert (status, out) == (0, "Saved r.npz: statistics of 150 images under inception-tv.\n")
    loaded = compute_statistics_of_path("r.npz", None, 50, 16, "cpu")
    for actual, expected in zip(loaded, compute_moments(REAL).values(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_saved_statistics_select_their_evaluator_and_reject_others():
    score("real.npz", save_real="r.npz", evaluator="inception-2015")
    assert list(score("r.npz", "samples.npz").metrics) == ["inception-2015"]
    for other in ("inception-tv", "pytorch-fid", ["inception-2015", "dinov2-s"]):
        with pytest.raises(AuditError, match=r"r\.npz was computed with inception-2015, but"):
            score("r.npz", "samples.npz", evaluator=other)
    score("samples.npz", save_real="s.npz")
    with pytest.raises(AuditError, match=r"s\.npz was computed with inception-tv"):
        score("r.npz", "s.npz")


def test_saved_statistics_reject_another_evaluator_with_the_same_name():
    score("real.npz", save_real="r.npz", evaluator=build_tiny_network())
    assert get_fid(score("r.npz", "real.npz", evaluator=build_tiny_network())).value < 1e-9
    for other in (
        {"evaluator": build_tiny_network(1)},
        {"evaluator": build_tiny_network(), "evaluator_input": "-1:1"},
    ):
        with pytest.raises(
            AuditError, match=r"computed with python:Sequential \(weights .* not with"
        ):
            score("r.npz", "real.npz", **other)


def test_saved_statistics_retain_the_sampling_notes():
    def generator(z, truncation=1):
        return (truncation * z).view(-1, 1, 28, 28).tanh()

    score("real.npz", generator, latent=784, samples=32, truncation=0.7, save_generated="s.npz")
    assert "truncation 0.7" in score("real.npz", "s.npz").notes[0]


def test_saved_statistics_reject_samples_of_another_size():
    score("real.npz", save_real="r.npz")
    with pytest.raises(AuditError, match="of 28 x 28 pixels, but the samples are 14 x 14"):
        score("r.npz", save_npz("small.npz", SAMPLES[:, ::2, ::2]))


def test_external_statistics_require_statistics_by():
    for options in ({}, {"evaluator": "inception-2015"}):
        with pytest.raises(AuditError, match=r"external\.npz does not record.*--statistics-by"):
            score("external.npz", "samples.npz", **options)
    with pytest.raises(AuditError, match="computed with clean-fid, but inception-tv was req"):
        score("external.npz", "samples.npz", statistics_by="clean-fid", evaluator="inception-tv")
    result = score("external.npz", "samples.npz", statistics_by="clean-fid")
    assert result.metrics["clean-fid"]["fid"].value == compute_reference_fid(REAL, SAMPLES)
    assert result.protocol.holdout is None
    assert "that clean-fid computed it" in result.notes[0]


@pytest.mark.parametrize(
    "evaluator", ["pytorch-fid", build_tiny_network()], ids=["pretrained", "custom"]
)
def test_statistics_with_another_feature_count_are_rejected(evaluator):
    np.savez("wide.npz", mu=np.zeros(64), sigma=np.eye(64))
    with pytest.raises(AuditError, match=r"64 features, but .* outputs"):
        score("wide.npz", "samples.npz", statistics_by=evaluator)


def test_uncorrelated_mean_features_give_a_warning():
    def has_warning(features):
        np.savez("wide.npz", mu=features.mean(axis=0), sigma=np.cov(features, rowvar=False))
        result = score("wide.npz", "samples.npz", statistics_by=lambda x: x[:, 0].flatten(1))
        return any("are uncorrelated" in note for note in result.notes)

    pixels = REAL.reshape(len(REAL), -1) / 255
    assert not has_warning(pixels)
    assert has_warning(np.random.default_rng(0).permutation(pixels, axis=1))


def test_notes_say_whether_adm_images_or_statistics_were_used(small_fid50k):
    np.savez("adm.npz", REAL[:20], **compute_moments(REAL), mu_s=np.zeros(2), sigma_s=np.eye(2))
    result = score("adm.npz", "samples.npz")
    assert result.protocol.holdout == 20
    assert "not its mu and sigma" in result.notes[0]
    with pytest.raises(AuditError, match="--statistics-by"):
        score("adm.npz", "samples.npz", protocol="fid50k")
    result = score("adm.npz", "samples.npz", protocol="fid50k", statistics_by="inception-2015")
    assert get_fid(result).value == compute_reference_fid(REAL, SAMPLES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"save_real": "real.npz"}, "not a statistics file that ganaudit wrote"),
        ({"save_real": "external.npz"}, "not a statistics file that ganaudit wrote"),
        ({"save_real": "stats"}, "must end in .npz"),
        ({"save_real": "a.npz", "save_generated": "./a.npz"}, "are the same file"),
        ({"save_real": "a.npz", "evaluator": ["dinov2-s", "dinov2-b"]}, "of one evaluator"),
        ({"statistics_by": "clean-fid"}, "no input is such a file"),
    ],
)
def test_invalid_save_options_modify_no_file(options, message):
    initial_contents = {file: file.read_bytes() for file in Path().iterdir()}
    with pytest.raises(AuditError, match=message):
        score("real.npz", "samples.npz", **options)
    assert {file: file.read_bytes() for file in Path().iterdir()} == initial_contents


def test_conditional_generator_is_sampled_in_the_saved_class_proportions():
    def generator(z, labels):
        return (z.view(-1, 1, 28, 28) + labels.view(-1, 1, 1, 1) - 1).tanh()

    save_npz("uneven.npz", REAL, np.repeat([0, 1, 2], [120, 20, 10]))
    options = {"latent": 784, "samples": 64}
    direct = score("uneven.npz", generator, save_real="r.npz", **options)
    assert get_fid(score("r.npz", generator, **options)).value == pytest.approx(
        get_fid(direct).value
    )


def test_saved_statistics_retain_the_class_order():
    def generator(z, labels):
        return (z.view(-1, 1, 28, 28) + labels.view(-1, 1, 1, 1)).tanh()

    labels = torch.tensor([0] * 140 + [1] * 10)
    real = torch.utils.data.TensorDataset(torch.from_numpy(REAL)[:, None], labels)
    real.classes = ["shirt", "bag"]
    options = {"latent": 784, "samples": 64}
    direct = score(real, generator, save_real="r.npz", **options)
    assert get_fid(score("r.npz", generator, **options)).value == pytest.approx(
        get_fid(direct).value
    )


@pytest.mark.parametrize(
    "directory_names", [["seed0", "seed1"], ["real", "fake"], ["hinge", "wgan"]]
)
def test_separate_sample_sets_are_rejected(directory_names):
    with pytest.raises(AuditError, match="separate sets of images, or shards of one run"):
        score("real.npz", save_image_directory("out", SAMPLES[:12], directory_names * 6))


def test_class_directories_are_one_sample_set_without_real_labels():
    assert (
        score("real.npz", save_image_directory("named", REAL[:20], LABELS)).protocol.compared == 20
    )
    numbered = save_image_directory("numbered", REAL[:102], list(map(str, range(102))))
    assert score("external.npz", numbered, statistics_by="clean-fid").protocol.compared == 102


def test_in_memory_inputs_score_like_their_files():
    tensor = torch.from_numpy(SAMPLES)[:, None] / 127.5 - 1
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(REAL)[:, None])
    assert get_fid(score(dataset, tensor)).value == compute_reference_fid(REAL, SAMPLES)
    network = runpy.run_path(FIXTURES / "model.py")["Generator"]()
    network.load_state_dict(load_file(CHECKPOINT))
    file_result = score("real.npz", CHECKPOINT, generator=GENERATOR, samples=32)
    assert get_fid(score((REAL, LABELS), network, samples=32)) == get_fid(file_result)


def test_onnx_evaluator_name_excludes_its_directory(run_cli, tmp_path):
    file = export_onnx(build_tiny_network(), tmp_path / "nets" / "skin.onnx")
    flags = ["--real", "real.npz", "--generated", "samples.npz", "--evaluator", file, "--json"]
    status, out, _ = run_cli("score", *flags)
    expected = get_fid(score("real.npz", "samples.npz", evaluator=build_tiny_network())).value
    assert (status, "nets" in out) == (0, False)
    assert json.loads(out)["metrics"]["skin.onnx"]["fid"]["value"] == pytest.approx(expected, 1e-4)


def test_fid50k_overrides_the_config_and_is_reported(run_cli, small_fid50k):
    Path("ganaudit.toml").write_text('evaluator = "classifier"\nsamples = 10\ntruncation = 0.5')
    flags = ["score", "--protocol", "fid50k", "--real", "real.npz", "--generated", "samples.npz"]
    document = json.loads(run_cli(*flags, "--json")[1])
    assert document["protocol"]["name"] == "fid50k"
    assert list(document["metrics"]["inception-2015"]) == ["fid"]
    assert document["metrics"]["inception-2015"]["fid"]["value"] == compute_reference_fid(
        REAL, SAMPLES
    )
    text = " ".join(run_cli(*flags)[1].split())
    assert text.startswith("Protocol: fid50k")
    assert "only if real.npz covers the whole training set" in text


def test_fid50k_takes_its_sample_count_from_a_checkpoint_or_a_larger_set(small_fid50k):
    for generated in (CHECKPOINT, "real.npz"):
        protocol = score("real.npz", generated, protocol="fid50k", generator=GENERATOR).protocol
        assert (protocol.compared, protocol.holdout) == (100, 150)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "requires 50,000 samples, but samples.npz has 100"),
        ({"samples": "10000"}, "requires 50,000 samples, not 10,000"),
        ({"truncation": 0.7}, "requires truncation 1, not 0.7"),
        ({"evaluator": "inception-tv"}, "requires inception-2015, not inception-tv"),
        ({"evaluator": build_tiny_network()}, "requires inception-2015, not python:Sequential"),
        ({"real": "external.npz", "statistics_by": "clean-fid"}, "not clean-fid"),
        (
            {"generated": "external.npz", "statistics_by": "inception-2015"},
            "does not record its sample count",
        ),
        ({"protocol": "fid10k"}, "Unknown protocol fid10k"),
    ],
)
def test_fid50k_rejects_deviations_from_the_protocol(options, message):
    with pytest.raises(AuditError, match=message):
        score(**{"real": "real.npz", "generated": "samples.npz", "protocol": "fid50k", **options})


def test_fid50k_rejects_other_weights(small_fid50k):
    with pytest.raises(AuditError, match="does not contain the weights of inception-2015"):
        score("real.npz", "samples.npz", protocol="fid50k", weights="inception-2015=real.npz")


def test_fid50k_rejects_resized_real_images_and_their_statistics(small_fid50k):
    large = REAL.repeat(2, axis=1).repeat(2, axis=2)
    save_npz("large.npz", large)
    save_image(save_image_directory("mixed", REAL[:20]) / "odd.png", large[30])
    score("large.npz", "samples.npz", evaluator="inception-2015", save_real="shrunk.npz")
    for real in ("large.npz", "mixed", "shrunk.npz"):
        with pytest.raises(AuditError, match=f"in {real} are not all of 28 x 28 pixels"):
            score(real, "samples.npz", protocol="fid50k")
    cropped = score("large.npz", "samples.npz", protocol="fid50k", crop=28)
    assert "Real images were centre-cropped to 28 x 28 pixels." in cropped.notes


def test_onnx_path_in_a_config_is_relative_to_the_config():
    export_onnx(build_tiny_network(), "project/nets/skin.onnx")
    Path("project/audit.toml").write_text('evaluator = "nets/skin.onnx"')
    result = score("real.npz", "samples.npz", config="project/audit.toml")
    assert list(result.metrics) == ["skin.onnx"]


def test_callable_evaluator_is_not_cached():
    def embed_scaled(x):
        return x.mean(3)[:, 0] * float(Path("gain").read_text())

    values = []
    for gain in "12":
        Path("gain").write_text(gain)
        values.append(get_fid(score("real.npz", "samples.npz", evaluator=embed_scaled)).value)
    assert values[1] == pytest.approx(4 * values[0])


def test_changed_onnx_weights_invalidate_cached_features():
    for seed in range(2):
        file_result = score(
            "real.npz",
            "samples.npz",
            evaluator=export_onnx(build_tiny_network(seed), "retrained.onnx"),
        )
        callable_result = score("real.npz", "samples.npz", evaluator=build_tiny_network(seed))
        assert get_fid(file_result).value == pytest.approx(get_fid(callable_result).value, rel=1e-3)
