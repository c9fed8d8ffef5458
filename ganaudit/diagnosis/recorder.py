"""`Recorder`, which logs the signals required for a diagnosis from a PyTorch training loop."""

import json
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ganaudit.diagnosis.probes import (
    Batch,
    DiscriminatorProbe,
    NetworkProbe,
    ScoreGradients,
    preserve_training_state,
)
from ganaudit.diagnosis.training_log import RECORDER_FILE
from ganaudit.runtime.errors import ConfigurationError


class Recorder:
    """Append a row to `folder/ganaudit-log.jsonl` every `every` steps.

        recorder = Recorder("runs/seed0", discriminator, [opt_g, opt_d], validation=held_out)
        ...
        recorder.step(loss_g, loss_d, real, fake, labels)  # after both updates

    The recorder synchronizes with the device only when it writes a row, and does not change the
    result of training.

    Args:
        folder: The run directory. It is created if necessary.
        critic: The discriminator.
        optimisers: The generator's and the discriminator's optimizers, in any order.
        validation: Real images excluded from training, preprocessed like the training images.
        families: The training set's class labels, or only the distinct ones, in the form that
            `step` will receive.
        classify: Maps generated images to class labels, for detecting mode hopping.
        boundary: The score threshold between generated and real. The default is 0.5 if the
            discriminator ends in a Sigmoid, and otherwise 0.
        every: The number of steps between rows.
        start: The step from which a resumed run continues.

    Raises:
        ConfigurationError: `every` is below 1, `optimisers` is not one optimizer for each network,
            or `validation` contains no images.
    """

    def __init__(
        self,
        folder: str | Path,
        critic: nn.Module,
        optimisers: Sequence[Optimizer],
        *,
        validation: Batch | None = None,
        families: Iterable[Any] = (),
        classify: Callable[[Tensor], Any] | None = None,
        boundary: float | None = None,
        every: int = 50,
        start: int = 0,
    ) -> None:
        if every < 1:
            raise ConfigurationError(f"every={every} is not a valid interval. Pass 1 or more.")
        self._network_probes = _build_network_probes(critic, optimisers)
        self._discriminator_probe = DiscriminatorProbe(critic, validation, boundary)
        self._score_gradients = ScoreGradients(critic)
        self._classify = classify
        self._interval = every
        self._start_step = start
        self._writer = _LogWriter(Path(folder, RECORDER_FILE), start)
        header = {"recorder": 1, "start": start, "roster": _count_labels([families])}
        self._writer.append_record(header)
        # A finalizer writes the last steps even if training ends with an exception.
        self._finalizer = weakref.finalize(self, self._writer.write_row, {})
        self._score_gradients.attach_hook()

    def step(
        self,
        generator_loss: Tensor | float | None,
        critic_loss: Tensor | float | None,
        real: Batch,
        fake: Batch,
        families: Any = None,
    ) -> None:
        """Record one training step. Call it after both networks have been updated.

        Args:
            generator_loss: The generator loss, or None if there was none in this step.
            critic_loss: The discriminator loss, or None if there was none in this step.
            real: The discriminator's real input: images, or a tuple that starts with them.
            fake: The discriminator's generated input, in the same form.
            families: The class labels of the real images.

        Raises:
            ConfigurationError: An argument has an invalid type or shape at the first step. At
                later steps, any error becomes a warning.
        """
        writer = self._writer
        writer.add_step({"generator_loss": generator_loss, "critic_loss": critic_loss}, families)
        if writer.step % self._interval == 0 or writer.step == self._start_step:
            row: dict[str, Any] = {}
            with self._convert_errors_to_warnings():
                self._measure_signals(real, fake, row)
            with self._convert_errors_to_warnings():
                writer.write_row(row)
        if (writer.step + 1) % self._interval == 0:
            self._score_gradients.attach_hook()

    def close(self) -> None:
        """Remove all hooks and flush the buffered steps, which are also flushed at exit."""
        self._score_gradients.remove_hook()
        for probe in self._network_probes.values():
            probe.remove_hook()
        self._finalizer()

    @contextmanager
    def _convert_errors_to_warnings(self) -> Iterator[None]:
        """Propagate exceptions at the first step, and convert later ones to warnings."""
        try:
            yield
        except Exception as error:
            if self._writer.step == self._start_step:
                raise
            warnings.warn(f"ganaudit failed to record some signals: {error}", stacklevel=4)

    def _measure_signals(self, real: Batch, fake: Batch, row: dict[str, Any]) -> None:
        """Add the measurements of `real` and `fake` to `row` in place, to keep partial results."""
        discriminator_probe = self._discriminator_probe
        real = discriminator_probe.prepare_arguments(real)
        fake = discriminator_probe.prepare_arguments(fake)
        row["contrary_labels"] = self._score_gradients.measure_label_flip_fraction(real, fake)
        with preserve_training_state(discriminator_probe.discriminator):
            for prefix, probe in self._network_probes.items():
                row[f"{prefix}_gradient"], row[f"{prefix}_movement"] = probe.measure_update()
            if self._classify:
                row["generated"] = _count_labels([self._classify(fake[0])])
            row |= discriminator_probe.measure_scores(real, fake)


class _LogWriter:
    """Buffer losses and labels on their device, and append their aggregates to the log file."""

    def __init__(self, path: Path, start_step: int) -> None:
        self.step = start_step - 1
        self._path = path.absolute()
        self._losses: dict[str, list[Any]] = defaultdict(list)
        self._label_batches: list[Any] = []
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():  # a killed run may have left a partial line
            with path.open("a") as file:
                file.write("\n")

    def add_step(self, losses: dict[str, Tensor | float | None], labels: Any) -> None:
        self.step += 1
        for name, loss in losses.items():
            if loss is not None:
                self._losses[name].append(torch.as_tensor(loss).detach().mean(dtype=torch.float32))
        if isinstance(labels, Tensor):
            self._label_batches.append(labels.detach().clone())
        elif labels is not None:
            self._label_batches.append(list(labels))

    def write_row(self, measurements: dict[str, Any]) -> None:
        """Write the buffered mean losses and class counts with `measurements`, and clear them."""
        # Not torch.stack: a loss may be a Python 0 until its network's first update, then on a GPU.
        means = {name: float(sum(values) / len(values)) for name, values in self._losses.items()}
        row = means | measurements | {"families": _count_labels(self._label_batches) or None}
        self._losses.clear()
        self._label_batches.clear()
        row = {name: value for name, value in row.items() if value is not None}
        if row:
            self.append_record({"step": self.step} | row)

    def append_record(self, record: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")


def _build_network_probes(
    discriminator: nn.Module, optimizers: Sequence[Optimizer]
) -> dict[str, NetworkProbe]:
    """Return a probe for each of `optimizers`, by log key prefix: "generator" or "critic"."""
    discriminator_parameters = set(discriminator.parameters())
    generator_optimizers = []
    discriminator_optimizers = []
    for optimizer in optimizers:
        parameters = (item for group in optimizer.param_groups for item in group["params"])
        if discriminator_parameters.isdisjoint(parameters):
            generator_optimizers.append(optimizer)
        else:
            discriminator_optimizers.append(optimizer)
    if len(generator_optimizers) != 1 or len(discriminator_optimizers) != 1:
        raise ConfigurationError(
            f"`optimisers` contains {len(discriminator_optimizers)} discriminator and "
            f"{len(generator_optimizers)} generator optimizers. Pass exactly one of each."
        )
    return {
        "generator": NetworkProbe(generator_optimizers[0]),
        "critic": NetworkProbe(discriminator_optimizers[0]),
    }


def _count_labels(batches: Iterable[Any]) -> dict[str, int]:
    """Return the count of each class in `batches` of numbers, names or probability vectors."""
    counts = Counter[Any]()
    for batch in batches:
        labels = batch.tolist() if hasattr(batch, "tolist") else batch
        counts.update(labels if getattr(batch, "ndim", 0) == 1 else map(_normalize_label, labels))
    return {str(_normalize_label(label)): count for label, count in counts.items()}


def _normalize_label(label: Any) -> Any:
    """Return `label`, with a vector converted to its argmax and an integral float to an int."""
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, list):
        return label.index(max(label)) if len(label) > 1 else _normalize_label(label[0])
    return int(label) if isinstance(label, float) and label.is_integer() else label
