"""`Recorder`: what it logs, and that it does not change training."""

import copy
import gc
import json
import pickle
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import relu, softplus

import ganaudit
from ganaudit import AuditError, Recorder
from ganaudit.diagnosis.loading import read_log

LOSS_FUNCTIONS = {
    "logistic": lambda scores: softplus(-scores),
    "smoothed": lambda scores: softplus(-scores) + 0.3 * scores,
    "hinge": lambda scores: relu(0.05 - scores),
    "least squares": lambda scores: (scores - 0.1) ** 2,
    "wasserstein": torch.neg,
}


class RandomNoise(nn.Module):
    """Draws from the Python, NumPy and torch random number generators."""

    def forward(self, x):
        return x + 0.01 * (random.random() + np.random.rand() + torch.randn_like(x))


class PowerIteration(nn.Module):
    """Stores its vector as a frozen parameter, as custom spectral norms do."""

    def __init__(self):
        super().__init__()
        self.vector = nn.Parameter(torch.ones(8), requires_grad=False)

    def forward(self, x):
        self.vector.data = self.vector.data.cos()
        return x + self.vector


class TrainingLoop:
    def __init__(self, *layers, objective="logistic", flipped=0.0, single_pass=False):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        self.generator = nn.Linear(4, 4)
        self.discriminator = nn.Sequential(nn.Linear(4, 8), *layers, nn.Tanh(), nn.Linear(8, 1))
        self.networks = nn.ModuleList([self.generator, self.discriminator])
        self.optimizers = [torch.optim.SGD(network.parameters(), 0.05) for network in self.networks]
        self.loss_function = LOSS_FUNCTIONS[objective]
        self.flip_probability = flipped
        self.single_pass = single_pass
        self.validation = torch.randn(20, 4) + 1

    def make_recorder(self, **options):
        options = {"validation": self.validation, "every": 5} | options
        return Recorder("run", self.discriminator, self.optimizers, **options)

    def compute_penalty(self, real, scores):
        return 0

    def train_step(self):
        real, fake = torch.randn(64, 4) + 1, self.generator(torch.randn(64, 4))
        images, is_real = torch.cat([real, fake.detach()]), torch.arange(128)[:, None] < 64
        scores = (
            self.discriminator(images)
            if self.single_pass
            else torch.cat([*map(self.discriminator, images.chunk(2))])
        )
        signs = 2 * (is_real ^ (torch.rand(128, 1) < self.flip_probability)) - 1
        discriminator_loss = self.loss_function(signs * scores).mean() + self.compute_penalty(
            real, scores[:64]
        )
        self.discriminator.zero_grad()
        discriminator_loss.backward()
        self.gradient_norm = nn.utils.get_total_norm(get_gradients(self.discriminator))
        self.optimizers[1].step()
        generator_loss = self.loss_function(self.discriminator(fake)).mean()
        self.generator.zero_grad()
        generator_loss.backward()
        self.optimizers[0].step()
        return generator_loss, discriminator_loss, real, fake, torch.arange(64) % 4

    def train(self, steps, **options):
        recorder = self.make_recorder(**options)
        for _ in range(steps):
            recorder.step(*self.train_step())
        recorder.close()
        return read_log(Path("run"), {})


def get_gradients(network):
    return [parameter.grad for parameter in network.parameters() if parameter.requires_grad]


def read_rows():
    return [*map(json.loads, Path("run/ganaudit-log.jsonl").read_text().split("\n")[1:-1])]


def test_recorded_training_is_bit_identical_to_unrecorded_training():
    def train_to_final_state(recorded):
        torch.manual_seed(0)
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        loop = TrainingLoop(
            nn.BatchNorm1d(8), nn.Dropout(), RandomNoise(), spectral, PowerIteration()
        )
        if recorded:
            loop.train(11)
        else:
            for _ in range(11):
                loop.train_step()
        gradients = get_gradients(loop.networks)
        draws = torch.tensor([torch.rand(()), random.random(), np.random.rand()])
        return [*loop.networks.state_dict().values(), *gradients, draws]

    final_states = [train_to_final_state(recorded) for recorded in (False, True)]
    assert all(map(torch.equal, *final_states, strict=True)) and len(read_rows()) == 3


def test_no_device_synchronization_between_rows():
    """A tensor on the meta device has no values, so reading one raises."""
    loop = TrainingLoop()
    recorder = loop.make_recorder(every=50)
    recorder.step(*loop.train_step())
    loop.networks.to("meta")
    with torch.device("meta"):
        for _ in range(49):
            recorder.step(*loop.train_step())
        with pytest.warns(UserWarning, match="meta"):
            recorder.step(*loop.train_step())
    recorder._finalizer.detach()


def test_row_contains_mean_losses_class_counts_and_the_applied_gradient():
    loop = TrainingLoop()
    recorder = loop.make_recorder(families=range(4), classify=lambda fake: ["x"] * len(fake))
    outputs, gradients = [], []
    for _ in range(6):
        outputs.append(loop.train_step())
        gradients.append(loop.gradient_norm.item())
        recorder.step(*outputs[-1])
    row, real = read_rows()[1], outputs[-1][2]
    assert row["critic_loss"] == pytest.approx(
        np.mean([output[1].item() for output in outputs[1:]])
    )
    assert row["critic_gradient"] == pytest.approx(gradients[1])
    assert row["real_score"] == pytest.approx(loop.discriminator(real).mean().item())
    assert row["real_accuracy"] == (loop.discriminator(real) > 0).float().mean().item()
    assert (row["families"], row["generated"]) == (dict.fromkeys("0123", 80), {"x": 64})
    assert ganaudit.diagnose("run").unseen == []


@pytest.mark.parametrize("single_pass", [False, True])
@pytest.mark.parametrize("objective", LOSS_FUNCTIONS)
def test_flipped_label_share_is_measured_under_every_objective(objective, single_pass):
    assert [
        *TrainingLoop(objective=objective, single_pass=single_pass)
        .train(21)["contrary_labels"]
        .values
    ] == [0] * 5
    log = TrainingLoop(objective=objective, single_pass=single_pass, flipped=0.2).train(21)
    assert 0.05 < log["contrary_labels"].values.mean() < 0.25


def test_consistency_penalty_is_not_reported_as_flipped_labels():
    loop = TrainingLoop(objective="hinge")
    loop.compute_penalty = lambda real, scores: (
        10 * (scores - loop.discriminator(real.roll(1, 1))).square().mean()
    )
    loop.train(51)
    diagnosis = ganaudit.diagnose("run")
    assert not diagnosis.causes and "corrupted labels" in " ".join(diagnosis.unseen)


def test_pickled_discriminator_loads_without_ganaudit():
    loop = TrainingLoop()
    recorder = loop.make_recorder()
    saved = pickle.dumps(loop.discriminator)
    assert b"ganaudit.diagnosis" not in saved
    for clone in (pickle.loads(saved), copy.deepcopy(loop.discriminator)):
        assert torch.equal(clone(loop.validation), loop.discriminator(loop.validation))
    recorder.close()
    assert not loop.discriminator._forward_hooks


def test_last_steps_are_written_without_close():
    loop = TrainingLoop()
    recorder = loop.make_recorder(every=50)
    recorder.step(*loop.train_step())
    recorder.step(float("nan"), *loop.train_step()[1:])
    del recorder
    gc.collect()
    assert ganaudit.diagnose("run").summary == "The training is non-finite, from step 1."


def test_resumed_run_appends_to_the_same_log():
    TrainingLoop().train(21)
    with Path("run/ganaudit-log.jsonl").open("a") as file:
        file.write('{"step": 25, "gen')
    log = TrainingLoop().train(10, start=11)
    assert ([*log["critic_loss"].steps], log.resume_steps) == ([0, 5, 10, 11, 15, 20], [11])


def test_conditional_sigmoid_discriminator_is_scored_with_half_precision_samples():
    class Conditional(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())

        def forward(self, images, labels):
            return self.head(images * 0 + labels[:, None] * 100 * self.head[0].weight), labels

    discriminator, images, ones = Conditional(), torch.zeros(8, 4), torch.ones(8, dtype=torch.long)
    optimizers = [
        torch.optim.SGD(network.parameters()) for network in (discriminator, nn.Linear(1, 1))
    ]
    recorder = Recorder("run", discriminator, optimizers, validation=(images[:3], -ones[:3]))
    recorder.step(1.0, None, (images, ones), (images.half(), -ones), torch.eye(2)[ones])
    [row] = read_rows()
    assert [row[f"{image_set}_accuracy"] for image_set in ("real", "fake", "validation")] == [
        1,
        1,
        0,
    ]
    assert row["families"] == {"1": 8}


def test_invalid_arguments_raise_at_the_first_step():
    loop = TrainingLoop()
    with pytest.raises(AuditError, match="exactly one of each"):
        Recorder("run", loop.discriminator, loop.optimizers[:1])
    with pytest.raises(AuditError, match="contains no tensor"):
        loop.make_recorder(validation=np.zeros((3, 4)))
    with pytest.raises(
        AuditError, match=r"integers of shape \(N, 4\), but the discriminator receives floats"
    ):
        loop.train(1, validation=torch.zeros(3, 4, dtype=torch.uint8))


def record_one_step(discriminator, compute_loss, real, fake):
    """Record one discriminator step, and return its log row."""
    optimizers = [
        torch.optim.SGD(network.parameters()) for network in (discriminator, nn.Linear(1, 1))
    ]
    recorder = Recorder("run", discriminator, optimizers)
    compute_loss().backward()
    recorder.step(0, 0, real, fake)
    return read_rows()[0]


@pytest.mark.parametrize("flipped", [0, 16])
def test_mismatched_conditions_are_not_reported_as_flipped_labels(flipped):
    torch.manual_seed(0)
    discriminator, (real, fake) = nn.Bilinear(4, 3, 1), torch.randn(2, 64, 4)
    labels = torch.eye(3)[torch.arange(64) % 3]
    images, conditions = (
        torch.cat([real, real, fake]),
        torch.cat([labels, labels.roll(1, 1), labels]),
    )
    signs = 2 * (torch.arange(192)[:, None] < 64 - flipped) - 1

    def compute_loss():
        return softplus(-signs * discriminator(images, input2=conditions)).mean()

    assert (
        record_one_step(discriminator, compute_loss, (real, labels), (fake, labels))[
            "contrary_labels"
        ]
        > 0
    ) == bool(flipped)


def test_class_logits_are_not_reported_as_flipped_labels():
    discriminator, images = nn.Linear(4, 3), torch.randn(64, 4)
    signs = torch.tensor([[1, 1, -1], [1, -1, 1]]).repeat(32, 1)
    row = record_one_step(
        discriminator, lambda: softplus(-signs * discriminator(images)).mean(), images, -images
    )
    assert "contrary_labels" not in row


@pytest.mark.parametrize(
    "layers",
    [
        pytest.param([nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 1, 1)], id="patches"),
        pytest.param([nn.Unflatten(0, (-1, 4)), nn.Flatten(), nn.Linear(16, 1)], id="packs"),
    ],
)
def test_patch_and_packed_discriminators_are_scored(layers):
    discriminator, images = nn.Sequential(*layers), torch.randn(64, 4)
    row = record_one_step(discriminator, lambda: discriminator(images).mean(), images, -images)
    assert row["real_score"] == pytest.approx(discriminator(images).mean().item(), abs=1e-6)


@pytest.mark.parametrize("pass_wrapper", [False, True])
def test_fully_compiled_discriminator_is_recorded(pass_wrapper):
    loop = TrainingLoop()
    compiled = torch.compile(loop.discriminator, backend="eager", fullgraph=True)
    recorder = Recorder("run", compiled if pass_wrapper else loop.discriminator, loop.optimizers)
    loop.discriminator = compiled
    recorder.step(*loop.train_step())
    assert "real_score" in read_rows()[0] and ("contrary_labels" in read_rows()[0]) == pass_wrapper


@pytest.mark.skipif(torch.cuda.is_available(), reason="would move the discriminator to a GPU")
def test_wrapped_networks_and_optimizers_are_recorded():
    loop = TrainingLoop()
    loop.discriminator = nn.DataParallel(loop.discriminator)
    wrapped = [
        SimpleNamespace(optimizer=optimizer, param_groups=optimizer.param_groups)
        for optimizer in loop.optimizers
    ]
    Recorder("run", loop.discriminator, wrapped).step(*loop.train_step())
    assert read_rows()[0]["critic_gradient"] == pytest.approx(loop.gradient_norm.item())
    assert read_rows()[0]["contrary_labels"] == 0


def test_later_measurement_error_only_warns():
    loop = TrainingLoop()
    recorder = loop.make_recorder(every=1)
    recorder.step(*loop.train_step())
    *losses, real, fake, _ = loop.train_step()
    with pytest.warns(UserWarning, match="failed to record some signals: validation contains"):
        recorder.step(*losses, real[:, None], fake[:, None])  # as in progressive growing
    assert read_rows()[1].keys() >= {"critic_loss", "critic_movement"}
