"""The experiments that need only NumPy: two-parameter games, and GANs over a finite sample space.

This module must not import torch, so that `ganaudit lab` runs these parts in seconds.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ganaudit.lab.results import (
    Columns,
    ExperimentOutput,
    check_expected_value,
    check_lower_bound,
    check_upper_bound,
    plot_columns,
)
from ganaudit.runtime.arrays import Array
from ganaudit.schema.results import ControlResult, ExperimentResult

# Two-parameter games. The state is (θ, φ), and a vector field gives each player's update direction.

VectorField = Callable[[float, float], tuple[float, float]]
UpdateRule = Callable[[VectorField, Array, float], Array]

_GAME_STEPS = 200


def run_game_experiment() -> ExperimentOutput:
    """Run gradient descent, and each update rule on the bilinear and Dirac games."""
    bilinear = make_bilinear_field()
    paths = {
        "descent": simulate_game(apply_simultaneous_update, lambda x, _: (-x, 0), start=(1, 0)),
        "simultaneous": simulate_game(apply_simultaneous_update, bilinear),
        "alternating": simulate_game(apply_alternating_update, bilinear),
        "extragradient": simulate_game(apply_extragradient_update, bilinear),
        "damped": simulate_game(
            apply_simultaneous_update, make_bilinear_field(0.5), learning_rate=0.1
        ),
        "Dirac": simulate_game(apply_alternating_update, make_dirac_field()),
        "Dirac with R1": simulate_game(apply_alternating_update, make_dirac_field(r1_weight=0.5)),
    }
    steps: dict[str, Array] = {"step": np.arange(_GAME_STEPS + 1)}
    radii = steps | {name: np.hypot(*path.T) for name, path in paths.items()}
    thetas = steps | {name: path[:, 0] for name, path in paths.items()}
    phis = steps | {name: path[:, 1] for name, path in paths.items()}
    revolutions = np.ptp(np.unwrap(np.arctan2(*paths["Dirac"].T))) / (2 * np.pi)
    bilinear_names = ("simultaneous", "alternating", "extragradient", "damped")
    result = ExperimentResult(
        title="A fixed loss against a game",
        about="Gradient descent on one loss converges. The same updates in a game spiral outwards, "
        "and converge only with another update rule or a damped discriminator.",
        controls=[
            check_expected_value("descent on x²/2", radii["descent"][-1], 4.149515568880998e-20),
            check_expected_value(
                "radius, simultaneous", radii["simultaneous"][-1], 71.42478268914421
            ),
            check_expected_value(
                "radius, alternating", radii["alternating"][-1], 1.3499711881066832
            ),
            check_expected_value(
                "radius, extragradient", radii["extragradient"][-1], 0.028181263694835625
            ),
            check_expected_value("radius, damped", radii["damped"][-1], 0.020474794254512194),
            check_lower_bound("Dirac-GAN: revolutions", revolutions, 2),
            check_lower_bound("Dirac-GAN: minimum radius", radii["Dirac"].min(), 1),
            check_upper_bound("Dirac-GAN with R1: radius", radii["Dirac with R1"][-1], 0.001),
        ],
        plots=[
            plot_columns("A fixed loss: distance from the minimum", radii, "descent"),
            plot_columns("The game θφ: distance from the equilibrium", radii, *bilinear_names),
            plot_columns("The Dirac-GAN: θ", thetas, "Dirac", "Dirac with R1"),
        ],
    )
    return ExperimentOutput(result, trajectories={"radius": radii, "theta": thetas, "phi": phis})


def simulate_game(
    update: UpdateRule,
    field: VectorField,
    learning_rate: float = 0.2,
    start: tuple[float, float] = (1, 1),
) -> Array:
    """Apply `update` to `field` from `start`, and return the states: (_GAME_STEPS + 1, 2)."""
    states = [np.array(start, float)]
    for _ in range(_GAME_STEPS):
        states.append(update(field, states[-1], learning_rate))
    return np.array(states)


def apply_simultaneous_update(field: VectorField, state: Array, learning_rate: float) -> Array:
    return np.asarray(state + learning_rate * np.array(field(*state)))


def apply_alternating_update(field: VectorField, state: Array, learning_rate: float) -> Array:
    theta = state[0] + learning_rate * field(*state)[0]
    return np.array([theta, state[1] + learning_rate * field(theta, state[1])[1]])


def apply_extragradient_update(field: VectorField, state: Array, learning_rate: float) -> Array:
    lookahead = apply_simultaneous_update(field, state, learning_rate)
    return np.asarray(state + learning_rate * np.array(field(*lookahead)))


def make_bilinear_field(damping: float = 0) -> VectorField:
    """Return the vector field of the minimax game θφ, with weight decay `damping` on φ."""
    return lambda theta, phi: (-phi, theta - damping * phi)


def make_dirac_field(r1_weight: float = 0) -> VectorField:
    """Return the vector field of the logistic Dirac-GAN (Mescheder et al., 2018).

    The data is a point mass at 0, the generator a point mass at θ, and the discriminator is φx. Its
    input gradient is φ, so the R1 penalty is weight decay of `r1_weight` on φ.
    """

    def evaluate_field(theta: float, phi: float) -> tuple[float, float]:
        probability_real = 1 / (1 + np.exp(-theta * phi))
        return phi * probability_real, -theta * probability_real - r1_weight * phi

    return evaluate_field


# A tabular GAN: the generator is a softmax over outcomes, and the discriminator a score for each.

ArrayFunction = Callable[[Array], Array]
# Maps the real and the generated distribution to the generator's loss for each outcome.
Discriminator = Callable[[Array, Array], Array]


class TabularObjective(NamedTuple):
    """A GAN objective, as elementwise functions of the discriminator's scores."""

    real_gradient: ArrayFunction  # the rate at which a real sample raises its score
    fake_gradient: ArrayFunction  # the rate at which a generated sample lowers its score
    generator_loss: ArrayFunction


def compute_sigmoid(scores: Array) -> Array:
    return np.asarray((1 + np.tanh(scores / 2)) / 2)


LOGISTIC = TabularObjective(
    real_gradient=lambda scores: compute_sigmoid(-scores),
    fake_gradient=compute_sigmoid,
    generator_loss=lambda scores: np.logaddexp(0, -scores),
)
LEAST_SQUARES = TabularObjective(
    real_gradient=lambda scores: 1 - scores,
    fake_gradient=lambda scores: scores,
    generator_loss=lambda scores: (1 - scores) ** 2,
)
HINGE = TabularObjective(
    real_gradient=lambda scores: scores < 1,
    fake_gradient=lambda scores: scores > -1,
    generator_loss=np.negative,
)
KL = TabularObjective(
    real_gradient=np.ones_like,
    fake_gradient=lambda scores: np.exp(scores - 1),
    generator_loss=np.negative,
)


def train_tabular_gan(
    logits: Array, target: Array, discriminator: Discriminator, learning_rate: float, steps: int
) -> Array:
    """Train the generator's `logits`, of shape (..., outcomes), with the exact gradient.

    Returns:
        The generated distribution at each step, with shape (steps + 1, ..., outcomes).
    """
    history = [logits]
    for _ in range(steps):
        generated = _compute_softmax(logits)
        losses = discriminator(np.broadcast_to(target, generated.shape), generated)
        mean_loss = (generated * losses).sum(axis=-1, keepdims=True)
        logits = logits - learning_rate * generated * (losses - mean_loss)
        history.append(logits)
    return _compute_softmax(np.array(history))


def make_tabular_discriminator(
    objective: TabularObjective,
    learning_rate: float,
    steps: int,
    weight_decay: float,
    sample_batch: ArrayFunction = lambda distribution: distribution,
) -> Discriminator:
    """Return a stateful discriminator that takes `steps` gradient steps on each call.

    `sample_batch` maps a distribution to a minibatch's frequencies. The default is exact.
    """
    scores = None

    def train_discriminator(real: Array, fake: Array) -> Array:
        nonlocal scores
        scores = np.zeros_like(fake) if scores is None else scores
        for _ in range(steps):
            real_batch = sample_batch(real)
            fake_batch = sample_batch(fake)
            _update_scores(scores, objective, real_batch, fake_batch, learning_rate, weight_decay)
        return objective.generator_loss(scores)

    return train_discriminator


def _update_scores(
    scores: Array,
    objective: TabularObjective,
    real: Array,
    fake: Array,
    learning_rate: Array | float,
    weight_decay: float = 0,
) -> None:
    gradient = real * objective.real_gradient(scores) - fake * objective.fake_gradient(scores)
    scores += learning_rate * (gradient - weight_decay * scores)


def compute_entropy(distribution: Array) -> Array:
    """Return the entropy of `distribution` in nats, along the last axis."""
    return np.asarray(-(distribution * np.log(distribution.clip(min=1e-300))).sum(axis=-1))


def compute_js_divergence(p: Array, q: Array) -> Array:
    """Return the Jensen-Shannon divergence H((p + q) / 2) - (H(p) + H(q)) / 2, in nats."""
    return np.asarray(compute_entropy((p + q) / 2) - (compute_entropy(p) + compute_entropy(q)) / 2)


def _compute_softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


# Mode collapse in a categorical GAN

_MODE_COUNT = 8
_SEED_COUNT = 10
_UNIFORM_TARGET = np.full(_MODE_COUNT, 1 / _MODE_COUNT)


def run_categorical_experiment() -> ExperimentOutput:
    """Train an eight-mode categorical GAN with stable and with mode-collapsing hyperparameters."""
    bounded = _train_categorical_gan(
        steps=2000, batch_size=16, learning_rates=(0.1, 0.5), discriminator_steps=2, decay=0.1
    )
    stress = _train_categorical_gan(
        steps=1000, batch_size=2, learning_rates=(10, 10), discriminator_steps=1, decay=0
    )
    bounded_js = compute_js_divergence(bounded, _UNIFORM_TARGET)
    stress_js = compute_js_divergence(stress, _UNIFORM_TARGET)
    bounded_modes = np.exp(compute_entropy(bounded[-1])).mean()
    stress_modes = np.exp(compute_entropy(stress[-1])).mean()
    trajectories = {
        "bounded-js": _split_columns("seed", bounded_js),
        "stress-js": _split_columns("seed", stress_js),
        "bounded-seed0": _split_columns("mode", bounded[:, 0]),
        "stress-seed0": _split_columns("mode", stress[:, 0]),
    }
    early_stress = _split_columns("mode", stress[:60, 0])
    mean_js = {
        "step": np.arange(1001),
        "bounded": bounded_js[:1001].mean(1),
        "stress": stress_js.mean(1),
    }
    result = ExperimentResult(
        title="An eight-mode categorical GAN",
        about="With small steps and a regularized discriminator, all ten seeds keep all eight "
        "modes. With large steps and batches of two, the same GAN collapses.",
        controls=[
            check_upper_bound("bounded: worst JS", bounded_js[-1].max(), 0.002),
            check_lower_bound("bounded: minimum mass", bounded[-1].min(), 0.10),
            check_expected_value("bounded: effective modes", bounded_modes, 8, 0.02),
            check_lower_bound("stress: mean JS", stress_js[-1].mean(), 0.40),
            check_lower_bound(
                "stress: largest mode, in every seed", stress[-1].max(axis=1).min(), 0.99
            ),
            check_expected_value("stress: effective modes", stress_modes, 1, 0.02),
        ],
        plots=[
            plot_columns("Bounded: modes of seed 0", trajectories["bounded-seed0"], linear=True),
            plot_columns("Stress: modes of seed 0, first steps", early_stress, linear=True),
            plot_columns("Mean JS divergence", mean_js),
        ],
    )
    return ExperimentOutput(result, trajectories)


def _train_categorical_gan(
    steps: int,
    batch_size: int,
    learning_rates: tuple[float, float],
    discriminator_steps: int,
    decay: float,
) -> Array:
    """Train all seeds in one vectorized run, each with a separate random stream.

    `learning_rates` is (generator, discriminator), and `decay` the discriminator's weight decay.

    Returns:
        The generated distributions, with shape (steps + 1, seeds, modes).
    """
    generator_rate, discriminator_rate = learning_rates
    rngs = [np.random.default_rng(seed) for seed in range(_SEED_COUNT)]
    logits = np.array([rng.uniform(-0.03, 0.03, _MODE_COUNT) for rng in rngs])
    batch_count = 2 * steps * discriminator_steps
    uniform_batches = iter(np.stack([rng.random((batch_count, batch_size)) for rng in rngs], 1))

    def sample_batch(distribution: Array) -> Array:
        cdf = distribution.cumsum(axis=1)
        modes = (next(uniform_batches)[..., None] > cdf[:, None, :-1]).sum(axis=2)
        return np.asarray(np.eye(_MODE_COUNT)[modes].mean(axis=1))

    discriminator = make_tabular_discriminator(
        LOGISTIC, discriminator_rate, discriminator_steps, decay, sample_batch
    )
    return train_tabular_gan(logits, _UNIFORM_TARGET, discriminator, generator_rate, steps)


def _split_columns(prefix: str, history: Array) -> Columns:
    """Convert `history`, shape (steps, N), to a "step" column and N columns named by `prefix`."""
    columns = {f"{prefix} {index}": column for index, column in enumerate(history.T)}
    return {"step": np.arange(len(history))} | columns


# GAN objectives


def run_objective_experiment() -> ExperimentOutput:
    """Compare the GAN objectives by distance, generator fit and optimal discriminator scores."""
    distances, distance_controls = _compare_distances()
    generated, training_controls = _train_generator_per_objective()
    scores, discriminator_controls = _fit_optimal_discriminators()
    result = ExperimentResult(
        title="Objectives",
        about="JS and MMD saturate as two distributions move apart, and W1 does not. Yet each "
        "objective recovers a three-mode target, and each discriminator learns a function of the "
        "same density ratio.",
        controls=[*distance_controls, *training_controls, *discriminator_controls],
        plots=[
            plot_columns("Unit Gaussians, d apart", distances, linear=True),
            plot_columns("A three-mode target, and each objective's fit", generated, linear=True),
            plot_columns("Scores of trained discriminators", scores),
        ],
    )
    trajectories = {"distances": distances, "training": generated, "critics": scores}
    return ExperimentOutput(result, trajectories)


def _compare_distances() -> tuple[Columns, list[ControlResult]]:
    """Return JS, W1 and MMD² between unit Gaussians by mean offset d, and their controls."""
    grid, spacing = np.linspace(-10, 20, 601, retstep=True)
    offsets = np.linspace(0, 10, 41)
    real = _discretize_gaussian(grid, 0)
    shifted = np.array([_discretize_gaussian(grid, offset) for offset in offsets])
    differences = real - shifted
    js = compute_js_divergence(real, shifted)
    w1 = np.abs(differences.cumsum(axis=1)).sum(axis=1) * spacing
    mmd = (differences @ _compute_rbf_kernel(grid, 1) * differences).sum(axis=1)
    index = np.searchsorted(offsets, 8)
    controls = [
        check_expected_value("JS at d = 8", js[index], 0.693054, 5e-7),
        check_upper_bound("W1: maximum error from d", np.abs(w1 - offsets).max(), 1e-6),
        check_expected_value("MMD² at d = 8, kernel length 1", mmd[index], 2 / np.sqrt(3), 1e-4),
        check_upper_bound("MMD²: increase from d = 8 to 10", mmd[-1] - mmd[index], 1e-4),
    ]
    return {"d": offsets, "JS": js, "W1": w1, "MMD²": mmd}, controls


def _train_generator_per_objective() -> tuple[Columns, list[ControlResult]]:
    """Return each objective's fit to a three-mode target, and its total variation control."""
    grid = np.linspace(-3, 3, 25)
    mass_by_mean = {-2: 0.2, 0: 0.5, 2: 0.3}
    modes = [mass * _discretize_gaussian(grid, mean, 0.35) for mean, mass in mass_by_mean.items()]
    target = np.sum(modes, axis=0)
    kernel = _compute_rbf_kernel(grid, 0.3)
    discriminators: dict[str, Discriminator] = {
        "logistic": make_tabular_discriminator(LOGISTIC, 4, steps=2, weight_decay=0.02),
        "least squares": make_tabular_discriminator(LEAST_SQUARES, 2, steps=2, weight_decay=0),
        "hinge": make_tabular_discriminator(HINGE, 4, steps=2, weight_decay=0.05),
        "MMD": lambda real, fake: 25 * kernel @ (fake - real),  # the optimum has a closed form
    }
    columns = {"x": grid, "target": target}
    controls = []
    for name, discriminator in discriminators.items():
        logits = np.zeros_like(grid)
        history = train_tabular_gan(logits, target, discriminator, learning_rate=2, steps=5000)
        columns[name] = history[-1]
        distance = np.abs(history[-1] - target).sum() / 2
        controls.append(check_upper_bound(f"{name}: total variation", distance, 0.02))
    return columns, controls


def _fit_optimal_discriminators() -> tuple[Columns, list[ControlResult]]:
    """Return discriminator scores fitted to two Gaussians, and controls against each optimum."""
    grid = np.linspace(-2.5, 2.5, 40)
    real = _discretize_gaussian(grid, 0.5)
    fake = _discretize_gaussian(grid, -0.5)
    log_ratio = np.log(real / fake)
    optima = {
        "logistic": (LOGISTIC, log_ratio, "log(p/q)"),
        "least squares": (LEAST_SQUARES, compute_sigmoid(log_ratio), "p/(p+q)"),
        "hinge": (HINGE, np.sign(log_ratio), "sign(p-q)"),
        "KL": (KL, 1 + log_ratio, "1 + log(p/q)"),
    }
    columns = {"log(p/q)": log_ratio}
    controls = []
    kl_bounds = []
    for name, (objective, optimum, formula) in optima.items():
        scores = np.zeros_like(grid)
        for learning_rate in np.geomspace(1, 0.002, 2000):
            # Dividing by the density gives rare outcomes larger steps.
            _update_scores(scores, objective, real, fake, learning_rate / (real + fake))
            if objective is KL:
                kl_bounds.append(real @ scores - fake @ np.exp(scores - 1))
        columns[name] = scores
        error = np.abs(scores - optimum).max()
        controls.append(check_upper_bound(f"{name} scores: error from {formula}", error, 0.01))
    divergence = float(real @ log_ratio)
    controls += [
        check_upper_bound("KL bound: maximum excess over KL", max(kl_bounds) - divergence, 1e-12),
        check_expected_value("KL bound: final value", kl_bounds[-1], divergence, 1e-4),
    ]
    return columns, controls


def _discretize_gaussian(grid: Array, mean: float, std: float = 1) -> Array:
    density = np.exp(-(((grid - mean) / std) ** 2) / 2)
    return np.asarray(density / density.sum())


def _compute_rbf_kernel(grid: Array, length_scale: float) -> Array:
    return np.asarray(np.exp(-(((grid[:, None] - grid) / length_scale) ** 2) / 2))
