"""The experiments on the ring GAN: diagnosing injected failures, and comparing remedies."""

import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from torch.utils.flop_counter import FlopCounterMode

from ganaudit.diagnosis.analysis import diagnose_log
from ganaudit.diagnosis.loading import read_log
from ganaudit.diagnosis.training_log import TrainingLog
from ganaudit.lab.results import (
    Columns,
    ExperimentOutput,
    check_expected_value,
    check_lower_bound,
    check_upper_bound,
    plot_columns,
)
from ganaudit.lab.ring_gan import CLASS_COUNT, FaultConfig, RingConfig, RingGan
from ganaudit.runtime.arrays import Array
from ganaudit.schema.results import ControlResult, ExperimentResult

logger = logging.getLogger(__name__)


class _FailureScenario(NamedTuple):
    title: str
    config: RingConfig
    expected_cause: str


_FREEZE_STEP = 100  # not 0: an untrained discriminator is too flat for the generator to exploit

# The keys are the names of the CSV files and columns.
_FAILURE_SCENARIOS = {
    "healthy": _FailureScenario(title="healthy", config=RingConfig(), expected_cause="none"),
    "family removed": _FailureScenario(
        title="class removed",
        config=RingConfig(fault=FaultConfig("missing_family", onset=500, class_index=3)),
        expected_cause="missing_family",
    ),
    "labels flipped": _FailureScenario(
        title="labels flipped",
        config=RingConfig(fault=FaultConfig("corrupted_labels", onset=400, strength=0.2)),
        expected_cause="corrupted_labels",
    ),
    "frozen late": _FailureScenario(
        title="frozen late",
        config=RingConfig(fault=FaultConfig("frozen_critic", onset=800)),
        expected_cause="frozen_critic",
    ),
    "fixed critic": _FailureScenario(
        title="fixed discriminator",
        config=RingConfig(steps=600, fault=FaultConfig("frozen_critic", onset=_FREEZE_STEP)),
        expected_cause="frozen_critic",
    ),
    "slow generator": _FailureScenario(
        title="slow generator",
        config=RingConfig(r1_weight=0, noise_dimensions=14, generator_lr=2e-5),
        expected_cause="overpowering_critic",
    ),
    "64 images": _FailureScenario(
        title="64 images",
        config=RingConfig(r1_weight=0, train_size=64, noise_dimensions=8),
        expected_cause="overfitted_critic",
    ),
    "slow critic": _FailureScenario(
        title="slow discriminator",
        config=RingConfig(r1_weight=0, generator_lr=1e-2, discriminator_lr=1e-3),
        expected_cause="mode_hopping",
    ),
}
_PLOTTED_SCENARIOS = ("healthy", "family removed", "labels flipped", "frozen late")

REMEDY_SEED_COUNT = 3
_HOPPING = RingConfig(r1_weight=0, generator_lr=4e-3, discriminator_lr=4e-4)
_OVERFITTING = RingConfig(r1_weight=0, train_size=64, noise_dimensions=8)

# The FLOPs of each failure's "no remedy" run are the budget for its remedies.
REMEDIES_BY_FAILURE = {
    "hopping": {
        "no remedy": _HOPPING,
        "R1": replace(_HOPPING, r1_weight=1),
        "WGAN-GP": replace(
            _HOPPING, objective="wasserstein", gradient_penalty_weight=0.1, discriminator_steps=5
        ),
        "two time scales": replace(_HOPPING, generator_lr=4e-4, discriminator_lr=4e-3),
        "extragradient": replace(_HOPPING, extragradient=True),
        "unrolling": replace(_HOPPING, unrolled_steps=2),
        "packing": replace(_HOPPING, pack_size=4),
    },
    "overfitting": {
        "no remedy": _OVERFITTING,
        "R1": replace(_OVERFITTING, r1_weight=1),
        "augmentation": replace(_OVERFITTING, augmentation=True),
    },
}


def run_failure_experiment() -> ExperimentOutput:
    """Train each failure scenario, and compare the diagnosed cause with `expected_cause`."""
    controls = []
    logs = {}
    class_counts = {}  # scenario -> step -> number of classes covered
    trajectories = {}
    for name, (title, config, expected) in _FAILURE_SCENARIOS.items():
        logger.debug("Training the scenario %r", title)
        with TemporaryDirectory() as directory:
            history = RingGan(config, seed=0).train_networks(Path(directory))
            logs[name] = read_log(Path(directory), {})
        causes = diagnose_log(logs[name]).causes
        cause = causes[0].mechanism if causes else "none"
        controls.append(
            ControlResult(name=title, value=cause, expected=expected, passed=cause == expected)
        )
        class_counts[name] = {step: coverage.class_count for step, coverage in history.items()}
        trajectories[name.replace(" ", "-")] = _tabulate_signals(logs[name])

    final_counts = {name: counts[max(counts)] for name, counts in class_counts.items()}
    generator_loss = logs["fixed critic"]["generator_loss"].slice_from_step(_FREEZE_STEP).values
    loss_decrease = generator_loss[0] - generator_loss[-1]
    controls += [
        check_expected_value("healthy: classes covered", final_counts["healthy"], CLASS_COUNT),
        check_upper_bound(
            "class removed: classes covered", final_counts["family removed"], CLASS_COUNT
        ),
        check_lower_bound("fixed discriminator: drop in generator loss", loss_decrease, 0.1),
        check_upper_bound("fixed discriminator: classes covered", final_counts["fixed critic"], 2),
    ]

    coverage_table = {"step": list(class_counts["healthy"])}
    coverage_lines = dict(coverage_table)
    loss_lines = {"step": logs["healthy"]["critic_loss"].steps}
    for name in _PLOTTED_SCENARIOS:
        title = _FAILURE_SCENARIOS[name].title
        coverage_table[name] = list(class_counts[name].values())
        coverage_lines[title] = coverage_table[name]
        loss_lines[title] = logs[name]["critic_loss"].values
    result = ExperimentResult(
        title="Injected failures",
        about="The losses barely show these faults; the recorder's other signals do. Against a "
        "fixed discriminator, the generator loss falls while the samples leave the data.",
        controls=controls,
        plots=[
            plot_columns("Classes covered", coverage_lines),
            plot_columns("Discriminator loss", loss_lines),
            plot_columns(
                "A fixed discriminator",
                trajectories["fixed-critic"],
                "generator_loss",
                "critic_loss",
            ),
        ],
    )
    return ExperimentOutput(result, trajectories | {"families-kept": coverage_table})


def _tabulate_signals(log: TrainingLog) -> Columns:
    """Return every signal of `log`, interpolated to common steps."""
    steps = log["critic_movement"].steps
    columns = {name: log[name].interpolate_values(steps) for name in log.signals if log[name]}
    return {"step": steps} | columns


def run_remedy_experiment() -> ExperimentOutput:
    """Train each configuration in `REMEDIES_BY_FAILURE` with an equal FLOP budget."""
    table = [["Failure", "Remedy", "Steps", "Classes", "Fidelity", "Train AUC"]]
    trajectories: dict[str, Columns] = {}
    unused_fractions = []
    controls = []
    for failure, configs in REMEDIES_BY_FAILURE.items():
        budget = configs["no remedy"].steps * count_step_flops(configs["no remedy"])
        curves = {"% of the compute": np.linspace(5, 100, 20)}
        for remedy, config in configs.items():
            steps, unused_flops = divmod(budget, count_step_flops(config))
            unused_fractions.append(unused_flops / budget)
            logger.debug("Training %r against %s for %d steps", remedy, failure, steps)
            gans = [
                RingGan(replace(config, steps=steps), seed) for seed in range(REMEDY_SEED_COUNT)
            ]
            history = np.array(
                [list(gan.train_networks().values()) for gan in gans]
            )  # (seeds, 20, 2)
            class_counts, fidelities = history[:, -4:].mean(axis=1).T  # over the last fifth
            aucs = np.array([gan.measure_overfitting() for gan in gans])
            curves[remedy] = history[..., 0].mean(axis=0)
            ranges = [
                _format_range(class_counts, decimals=1),
                _format_range(fidelities, decimals=2),
                _format_range(aucs, decimals=2),
            ]
            table.append([failure, remedy, f"{steps:,}", *ranges])
            if remedy == "no remedy" and failure == "hopping":
                name = "hopping, no remedy: classes covered"
                controls.append(check_upper_bound(name, class_counts.max(), 4))
            elif remedy == "no remedy":
                controls.append(
                    check_lower_bound("overfitting, no remedy: train AUC", aucs.min(), 0.75)
                )
        trajectories[failure] = curves
    controls.append(
        check_upper_bound("maximum unused share of compute", max(unused_fractions), 0.01)
    )
    result = ExperimentResult(
        title="Remedies at equal compute",
        about=f"The minimum and maximum over {REMEDY_SEED_COUNT} seeds. Classes are those covered, "
        "of eight; fidelity is the share of samples on a class; train AUC is how often a training "
        "image outscores a validation image. No remedy was tuned, so this is not a ranking.",
        controls=controls,
        table=table,
        plots=[
            plot_columns(f"Classes covered: {failure}", columns, linear=True)
            for failure, columns in trajectories.items()
        ],
    )
    return ExperimentOutput(result, trajectories)


def count_step_flops(config: RingConfig) -> int:
    """Return the FLOP count of the matrix products in one training step with `config`."""
    gan = RingGan(config, seed=0)
    with FlopCounterMode(display=False) as counter:
        gan.train_step()
    return int(counter.get_total_flops())


def _format_range(values: Array, decimals: int) -> str:
    return f"{values.min():.{decimals}f}-{values.max():.{decimals}f}"
