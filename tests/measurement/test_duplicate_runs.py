"""Runs whose samples largely coincide count as one seed."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

import ganaudit
from tests.evidence import make_evidence, make_five_runs, write_card
from tests.samples import GENERATOR, load_fashion_mnist, load_generator, save_npz

IMAGES = load_fashion_mnist("train", slice(1000, 2000))[0]


def get_finding(card, criterion="seeds"):
    return next(finding for finding in card.findings if finding.criterion == criterion)


def count_distinct_runs(card):
    return get_finding(card).reading.estimate.value


def add_weight_noise(generator, seed):
    torch.manual_seed(seed)
    for parameter in generator.parameters():
        parameter.data *= 1 + 0.001 * torch.randn_like(parameter)
    return generator


def fine_tune(generator, seed, step_count=25):
    """Train `generator` further against a new discriminator."""
    torch.manual_seed(seed)
    real = torch.tensor(IMAGES)[:, None] / 127.5 - 1
    discriminator = torch.nn.Sequential(
        torch.nn.Flatten(),
        torch.nn.Linear(784, 64),
        torch.nn.LeakyReLU(0.2),
        torch.nn.Linear(64, 1),
    )
    optimizers = [
        torch.optim.Adam(network.parameters(), 1e-3) for network in (discriminator, generator)
    ]
    for _ in range(step_count):
        fake, batch = generator(torch.randn(16, 48)), real[torch.randint(len(real), (16,))]
        losses = (
            lambda: F.softplus(-discriminator(batch)) + F.softplus(discriminator(fake.detach())),  # noqa: B023
            lambda: F.softplus(-discriminator(fake)),  # noqa: B023
        )
        for optimizer, compute_loss in zip(optimizers, losses, strict=True):
            optimizer.zero_grad()
            compute_loss().mean().backward()
            optimizer.step()
    return generator


def save_generators(generators):
    Path("runs").mkdir()
    for seed, generator in enumerate(generators):
        save_file(generator.state_dict(), f"runs/seed{seed}.safetensors")


def test_one_network_with_weight_noise_is_one_run_but_every_file_is_audited(small_audit_options):
    save_generators(add_weight_noise(load_generator(), seed) for seed in range(5))
    card = ganaudit.evaluate("runs", generator=GENERATOR, out="card", **small_audit_options)
    assert count_distinct_runs(card) == 1
    for criterion in ("seeds", "seed_variance"):
        assert get_finding(card, criterion).outcome == "inconclusive"
    assert len(card.evidence.measured_runs) == 5
    assert card.evidence.across_seeds["classifier"]["fid"].low is None
    assert "count as one run" in Path("card/card.md").read_text(encoding="utf-8")
    dry_run_result = ganaudit.dry_run("runs", generator=GENERATOR, **small_audit_options)
    assert "seeds" in dry_run_result.undecidable


def test_functions_that_call_one_network_are_one_run(small_audit_options):
    generators = [add_weight_noise(load_generator(), seed) for seed in range(2)]
    functions = [lambda z, generator=generator: generator(z) for generator in generators]
    assert count_distinct_runs(ganaudit.evaluate(functions, latent=48, **small_audit_options)) == 1


def test_fine_tunes_of_one_network_and_independent_runs_count_separately(small_audit_options):
    fine_tunes = [fine_tune(load_generator(), seed) for seed in range(2)]
    save_generators([*fine_tunes, load_generator(1), add_weight_noise(load_generator(1), 0)])
    card = ganaudit.evaluate("runs", generator=GENERATOR, **small_audit_options)
    assert count_distinct_runs(card) == 3


def add_pixel_noise(images, seed):
    noise = np.random.default_rng(seed).integers(-4, 5, images.shape)
    return (images + noise).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("create_set", "expected_count"),
    [
        (lambda seed: np.concatenate([IMAGES[:199], IMAGES[[500 + seed]]]), 1),
        (lambda seed: add_pixel_noise(IMAGES[:200], seed), 1),
        (lambda seed: np.random.default_rng(seed).permutation(IMAGES[:250])[:200], 1),
        (lambda seed: IMAGES[: 200 * (seed + 1)], 1),
        (lambda seed: IMAGES[200 * seed : 200 * (seed + 1)], 5),
        (lambda seed: IMAGES[180 * seed : 180 * seed + 200], 5),
    ],
    ids=["one changed", "noised", "resampled", "nested", "disjoint", "a tenth shared"],
)
def test_sample_sets_count_once_if_they_largely_coincide(
    small_audit_options, create_set, expected_count
):
    for seed in range(5):
        save_npz(f"runs/seed{seed}.npz", create_set(seed))
    assert count_distinct_runs(ganaudit.evaluate("runs", **small_audit_options)) == expected_count


@pytest.mark.parametrize(("kind", "expected"), [("samples", "inconclusive"), ("weights", "pass")])
def test_stored_card_whose_declared_seeds_were_never_compared_is_inconclusive(kind, expected):
    card = ganaudit.judge(make_evidence(*make_five_runs(kind=kind)))
    stored = card.evidence.model_copy(update={"measurement_version": 1})
    decision = ganaudit.gate(write_card(card.model_copy(update={"evidence": stored})))
    assert (card.verdict, decision.verdict, decision.objections) == ("pass", expected, [])
