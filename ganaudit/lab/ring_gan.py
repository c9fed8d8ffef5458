"""A small MLP GAN on a ring of eight Gaussians, with injectable faults and optional remedies."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from math import pi
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import relu, softplus

from ganaudit.diagnosis.probes import compute_auc
from ganaudit.diagnosis.recorder import Recorder

CLASS_COUNT = 8
_CLASS_STD = 0.15
_ANGLES = torch.arange(CLASS_COUNT) * 2 * pi / CLASS_COUNT
_CLASS_MEANS = 2 * torch.stack([_ANGLES.cos(), _ANGLES.sin()], dim=1)
_LATENT_SIZE = 8
_HIDDEN_SIZE = 48

TensorFunction = Callable[[Tensor], Tensor]


class _GanObjective(NamedTuple):
    real_loss: TensorFunction  # the discriminator's; for a generated point it is real_loss(-score)
    generator_loss: TensorFunction


_OBJECTIVES = {
    "logistic": _GanObjective(
        real_loss=lambda score: softplus(-score), generator_loss=lambda score: softplus(-score)
    ),
    "hinge": _GanObjective(real_loss=lambda score: relu(1 - score), generator_loss=torch.neg),
    "least squares": _GanObjective(
        real_loss=lambda score: (score - 1) ** 2 / 2,
        generator_loss=lambda score: (score - 1) ** 2 / 2,
    ),
    "wasserstein": _GanObjective(real_loss=torch.neg, generator_loss=torch.neg),
}


@dataclass(frozen=True)
class FaultConfig:
    """A fault to inject from step `onset` on.

    `strength` is the fraction of class `class_index` that is dropped, of the labels that are
    flipped, or of the discriminator's learning rate that is removed.
    """

    kind: Literal["missing_family", "corrupted_labels", "frozen_critic"]
    onset: int
    strength: float = 1
    class_index: int = 0


@dataclass(frozen=True)
class RingConfig:
    """Hyperparameters of a `RingGan`. The defaults train successfully."""

    steps: int = 1200
    batch_size: int = 96
    train_size: int = 8000
    noise_dimensions: int = 0  # added to the ring's two, so that there is something to memorise
    objective: str = "logistic"
    generator_lr: float = 2e-3
    discriminator_lr: float = 2e-3
    discriminator_steps: int = 1
    r1_weight: float = 0.1
    gradient_penalty_weight: float = 0
    extragradient: bool = False
    unrolled_steps: int = 0
    pack_size: int = 1
    augmentation: bool = False
    fault: FaultConfig | None = None


class StepOutput(NamedTuple):
    """The results of a training step, in the order of `Recorder.step`'s arguments."""

    generator_loss: Tensor
    discriminator_loss: Tensor
    real: Tensor
    fake: Tensor
    labels: Tensor


class ClassCoverageResult(NamedTuple):
    """The class coverage and fidelity of samples.

    A sample is assigned to a class if it is within three standard deviations of the class mean.
    """

    class_count: int  # classes that have at least a quarter of their share of the samples
    fidelity: float  # the share of samples that are on a class


class RingGan:
    """The networks, optimizers and data of one run. Results depend only on `config` and `seed`."""

    def __init__(self, config: RingConfig, seed: int) -> None:
        torch.manual_seed(seed)
        self.config = config
        data_size = 2 + config.noise_dimensions
        self.generator = _build_mlp(_LATENT_SIZE + config.noise_dimensions, data_size)
        self.discriminator = _build_mlp(data_size * config.pack_size, 1)
        self.generator_optimizer = _build_optimizer(self.generator, config.generator_lr)
        self.discriminator_optimizer = _build_optimizer(self.discriminator, config.discriminator_lr)
        self.optimizers = [self.generator_optimizer, self.discriminator_optimizer]
        self.labels = torch.arange(config.train_size) % CLASS_COUNT
        self.train_data = self._sample_real_points(self.labels)
        self.validation = self._sample_real_points(torch.arange(512) % CLASS_COUNT)
        self._sampling_weights = torch.ones(config.train_size)
        self._flip_probability = 0.0
        self._augment_probability = 0.0
        self._rng_state = torch.get_rng_state()

    def train_networks(self, log_directory: Path | None = None) -> dict[int, ClassCoverageResult]:
        """Train for `config.steps` steps, and return the coverage at 20 evenly spaced steps.

        If `log_directory` is given, a `Recorder` writes its log there.
        """
        config = self.config
        torch.set_rng_state(self._rng_state)  # undo any random draws since construction
        recorder = None
        if log_directory:
            recorder = Recorder(
                log_directory,
                self.discriminator,
                self.optimizers,
                validation=self.validation,
                families=self.labels,
                classify=classify_points,
                every=20,
            )
        coverage_by_step = {}
        for step in range(config.steps):
            if config.fault and step == config.fault.onset:
                self._inject_fault(config.fault)
            output = self.train_step()
            if recorder:
                recorder.step(*output)
            if (step + 1) * 20 % config.steps < 20:
                coverage_by_step[step] = self.measure_coverage()
        if recorder:
            recorder.close()
        return coverage_by_step

    def train_step(self) -> StepOutput:
        if not self.config.extragradient:
            output = self._backpropagate_losses(alternating=True)
            self.generator_optimizer.step()
            return output
        networks = nn.ModuleList([self.generator, self.discriminator])
        initial_state = deepcopy(networks.state_dict())
        # Take a lookahead step, then apply the gradients found there to the initial weights.
        for _ in range(2):
            output = self._backpropagate_losses(alternating=False)
            networks.load_state_dict(initial_state)
            for optimizer in self.optimizers:
                optimizer.step()
        return output

    def generate_samples(self, count: int) -> Tensor:
        latents = torch.randn(count, _LATENT_SIZE + self.config.noise_dimensions)
        samples: Tensor = self.generator(latents)
        return samples

    @torch.no_grad()
    def measure_coverage(self) -> ClassCoverageResult:
        points = self.generate_samples(2000)[:, :2]
        distances, classes = torch.cdist(points, _CLASS_MEANS).min(dim=1)
        is_near = distances < 3 * _CLASS_STD
        shares = classes[is_near].bincount(minlength=CLASS_COUNT) / len(is_near)
        return ClassCoverageResult(
            class_count=int((shares >= 0.25 / CLASS_COUNT).sum()),
            fidelity=is_near.float().mean().item(),
        )

    @torch.no_grad()
    def measure_overfitting(self) -> float:
        """Return the AUC of the discriminator's scores for training against validation points."""
        train_scores = self._score_points(self.discriminator, self.train_data[:512])
        validation_scores = self._score_points(self.discriminator, self.validation[:512])
        return compute_auc(train_scores.flatten(), validation_scores.flatten()).item()

    def _backpropagate_losses(self, alternating: bool) -> StepOutput:
        """Compute both networks' gradients. If `alternating`, update the discriminator first."""
        batch_size = self.config.batch_size
        for _ in range(self.config.discriminator_steps):
            indices = torch.multinomial(self._sampling_weights, batch_size, replacement=True)
            real = self.train_data[indices]
            fake = self.generate_samples(batch_size)
            loss = self._compute_discriminator_loss(self.discriminator, real, fake.detach())
            _compute_gradients(loss, self.discriminator)
            if alternating:
                self.discriminator_optimizer.step()
        generator_loss = self._compute_generator_loss(real, fake)
        _compute_gradients(generator_loss, self.generator)
        return StepOutput(
            generator_loss=generator_loss,
            discriminator_loss=loss,
            real=real,
            fake=fake,
            labels=self.labels[indices],
        )

    def _compute_discriminator_loss(
        self, discriminator: TensorFunction, real: Tensor, fake: Tensor
    ) -> Tensor:
        config = self.config
        real_loss = _OBJECTIVES[config.objective].real_loss
        real = real.detach().requires_grad_(config.r1_weight > 0)
        real_scores = self._score_points(discriminator, real)
        fake_scores = self._score_points(discriminator, fake)
        signs = 1 - 2 * (torch.rand(2, *real_scores.shape) < self._flip_probability)
        loss = real_loss(signs[0] * real_scores).mean() + real_loss(-signs[1] * fake_scores).mean()
        if config.r1_weight:
            norms = _compute_input_gradient_norm(real_scores, real)
            loss = loss + config.r1_weight / 2 * norms.square().mean()
        if config.gradient_penalty_weight:
            mixed = torch.lerp(real, fake, torch.rand(len(real), 1)).detach().requires_grad_()
            norms = _compute_input_gradient_norm(self._score_points(discriminator, mixed), mixed)
            loss = loss + config.gradient_penalty_weight * (norms - 1).square().mean()
        if config.augmentation:  # ADA's controller: hold the mean sign of real scores at 0.6
            excess = real_scores.sign().mean().item() - 0.6
            self._augment_probability = min(max(self._augment_probability + 0.02 * excess, 0), 0.9)
        return loss

    def _compute_generator_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        """Return the generator loss on `fake` after `unrolled_steps` discriminator steps."""
        discriminator: TensorFunction = self.discriminator
        weights: dict[str, Tensor] = dict(self.discriminator.named_parameters())
        for _ in range(self.config.unrolled_steps):
            loss = self._compute_discriminator_loss(discriminator, real, fake)
            gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            weights = {
                name: weight - 0.1 * gradient
                for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
            }
            discriminator = partial(functional_call, self.discriminator, weights)
        scores = self._score_points(discriminator, fake)
        return _OBJECTIVES[self.config.objective].generator_loss(scores).mean()

    def _score_points(self, discriminator: TensorFunction, points: Tensor) -> Tensor:
        """Augment and pack `points`, and return scores of shape (N / pack_size, 1)."""
        if self._augment_probability:  # negating a noise dimension preserves the real distribution
            is_negated = torch.rand_like(points) < self._augment_probability / 2
            is_negated[:, :2] = False
            points = torch.where(is_negated, -points, points)
        return discriminator(points.reshape(len(points) // self.config.pack_size, -1))

    def _sample_real_points(self, labels: Tensor) -> Tensor:
        points = _CLASS_MEANS[labels] + _CLASS_STD * torch.randn(len(labels), 2)
        return torch.cat([points, torch.randn(len(labels), self.config.noise_dimensions)], dim=1)

    def _inject_fault(self, fault: FaultConfig) -> None:
        if fault.kind == "missing_family":
            self._sampling_weights[self.labels == fault.class_index] = 1 - fault.strength
        elif fault.kind == "corrupted_labels":
            self._flip_probability = fault.strength
        else:
            self.discriminator_optimizer.param_groups[0]["lr"] *= 1 - fault.strength


def classify_points(points: Tensor) -> Tensor:
    """Return the index of the nearest class mean for each of `points`, with shape (N,)."""
    return torch.cdist(points[:, :2], _CLASS_MEANS).argmin(dim=1)


def _build_mlp(input_size: int, output_size: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(input_size, _HIDDEN_SIZE),
        nn.LeakyReLU(0.2),
        nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE),
        nn.LeakyReLU(0.2),
        nn.Linear(_HIDDEN_SIZE, output_size),
    )


def _build_optimizer(network: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
    return torch.optim.Adam(network.parameters(), learning_rate, betas=(0.5, 0.99), fused=True)


def _compute_gradients(loss: Tensor, network: nn.Module) -> None:
    network.zero_grad()
    loss.backward(inputs=list(network.parameters()))


def _compute_input_gradient_norm(scores: Tensor, inputs: Tensor) -> Tensor:
    norms: Tensor = torch.autograd.grad(scores.sum(), inputs, create_graph=True)[0].norm(dim=1)
    return norms
