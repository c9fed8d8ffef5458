"""The format-independent model of a training log: its signals and their header patterns."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ganaudit.runtime.arrays import Array
from ganaudit.runtime.errors import ConfigurationError, DataError
from ganaudit.runtime.formatting import format_list, format_number

RECORDER_FILE = "ganaudit-log.jsonl"
LOSS_SIGNALS = ("generator_loss", "critic_loss")
# The recorder's keys whose values are counts by class: of the real minibatches, of the generated
# samples, and of the training set as the user declared it.
CLASS_COUNT_KEYS = ("families", "generated", "roster")

ColumnMap = Mapping[str, str]  # signal name -> header, from --column
Row = dict[str, Any]  # header -> value

_MAX_MAGNITUDE = 1e100  # values are clipped to this, so that their squares stay finite
_MAX_HEADER_LENGTH = 100


@dataclass
class TrainingLog:
    """The signals of one training run.

    Attributes:
        signals: Time series by signal name, including non-finite values.
        unit: What the steps count: "step", "epoch", "kimg", "row" or "snapshot".
        first_step: The first step at which a signal was logged.
        last_step: The last step of the log.
        counts: Class counts of the real minibatches ("families") and the samples ("generated").
        declared_counts: The class counts of the training set, if the recorder was given them.
        resume_steps: The steps from which training was resumed.
        sources: The names of the log formats that were read.
        notes: Messages about skipped or merged input, for the report.
    """

    signals: dict[str, TimeSeries]
    unit: str
    first_step: float
    last_step: float
    counts: dict[str, ClassCounts] = field(default_factory=dict)
    declared_counts: dict[str, float] = field(default_factory=dict)
    resume_steps: list[float] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> TimeSeries:
        """Return the finite values of the signal `name`, or an empty series if it is absent."""
        series = self.signals.get(name, TimeSeries()).finite
        return TimeSeries(series.steps, series.values.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE))

    @property
    def has_losses(self) -> bool:
        return not self.signals.keys().isdisjoint(LOSS_SIGNALS)

    @property
    def losses(self) -> dict[str, TimeSeries]:
        """The non-empty finite losses, keyed by "generator" and "discriminator"."""
        losses = {"generator": self["generator_loss"], "discriminator": self["critic_loss"]}
        return {network: loss for network, loss in losses.items() if loss}

    def format_step(self, step: float) -> str:
        """Format `step` with the log's unit, such as "step 1,200"."""
        return f"{self.unit} {step:,.0f}"

    def format_range(self, series: TimeSeries | ClassCounts) -> str:
        """Format the step range of `series`, such as "over steps 0 to 1,200" or "at step 0"."""
        first_step = series.steps[0]
        last_step = series.steps[-1]
        if first_step == last_step:
            return f"at {self.format_step(first_step)}"
        plural_unit = self.unit if self.unit == "kimg" else f"{self.unit}s"
        return f"over {plural_unit} {first_step:,.0f} to {last_step:,.0f}"

    def get_remaining_step_fraction(self, step: float) -> float:
        """Return the fraction of the log's step range that follows `step`."""
        return (self.last_step - step) / (self.last_step - self.first_step or 1)


@dataclass(frozen=True)
class TimeSeries:
    """A scalar time series. `steps` is increasing, and both arrays have shape (N,)."""

    steps: Array = field(default_factory=lambda: np.empty(0))
    values: Array = field(default_factory=lambda: np.empty(0))

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, rows: slice | Array) -> Self:
        return type(self)(self.steps[rows], self.values[rows])

    @property
    def median(self) -> float:
        return float(np.median(self.values))

    @property
    def finite(self) -> Self:
        return self[np.isfinite(self.values)]

    def slice_fraction(self, start: float, end: float = 1) -> Self:
        """Return the slice from fraction `start` to `end`, with at least one point."""
        start_index = min(int(start * len(self)), len(self) - 1)
        return self[start_index : max(int(end * len(self)), start_index + 1)]

    def slice_from_step(self, step: float) -> Self:
        return self[self.steps >= step]

    def slice_before_step(self, step: float) -> Self:
        return self[self.steps < step]

    def select_suffix_by_mask(self, mask: Array) -> Self:
        """Return the longest suffix in which the boolean `mask`, of shape (N,), is all true."""
        false_indices = np.flatnonzero(~mask)
        return self[false_indices[-1] + 1 if len(false_indices) else 0 :]

    def interpolate_values(self, steps: Array) -> Array:
        return np.asarray(np.interp(steps, self.steps, self.values))

    def split_blocks(self, max_blocks: int, min_size: int = 1) -> list[Self]:
        """Return at most `max_blocks` equal-sized blocks of at least `min_size` points each."""
        block_count = min(max_blocks, len(self) // min_size)
        edges = np.linspace(0, len(self), block_count + 1).astype(int)
        return [self[edges[index] : edges[index + 1]] for index in range(block_count)]

    def compute_block_medians(self, max_blocks: int = 50, min_size: int = 3) -> Self:
        """Return the median of each block of `split_blocks`, indexed by the block's first step."""
        blocks = self.split_blocks(max_blocks, min_size)
        return type(self)(
            steps=np.array([block.steps[0] for block in blocks]),
            values=np.array([block.median for block in blocks]),
        )


@dataclass(frozen=True)
class ClassCounts:
    """Image counts by class, in consecutive windows of training steps."""

    steps: Array  # (windows,): the last step of each window
    names: list[str]
    table: Array  # (windows, classes)

    def slice_from_window(self, index: int) -> ClassCounts:
        return ClassCounts(steps=self.steps[index:], names=self.names, table=self.table[index:])


def format_value(value: float) -> str:
    """Format `value`, in scientific notation if its magnitude is outside [1e-4, 1e7)."""
    return format_number(value) if not value or 1e-4 <= abs(value) < 1e7 else f"{value:.2g}"


def format_signal_names(names: Iterable[str]) -> str:
    """Format `names` for a message: "critic_loss" becomes "the discriminator loss"."""
    phrases = (name.replace("critic", "discriminator").replace("_", " ") for name in names)
    return format_list(f"the {phrase}" for phrase in phrases)


# Header patterns. Each is matched against the result of `normalize_header`.

_GENERATOR = "(g|gen|generator|net_?g)"
_DISCRIMINATOR = "(d|dis|disc|discr|discrim|discriminator|critic|net_?d)"
_LOSS = "(loss|losses|err|cost)"
_GRADIENT_NORM = "(grad|gradient)_?(2_)?(norm)?"
_SCORE = "(scores?|logits?)"
_ACCURACY = "acc(uracy)?"
_FAKE = "(fake|generated)"
_VALIDATION = "(val|valid|validation)"


def _build_unordered_pair_pattern(first: str, second: str) -> str:
    return f"{first}_?{second}|{second}_?{first}"


def _build_loss_pattern(network: str) -> str:
    return f"({_LOSS}_)?({_build_unordered_pair_pattern(network, _LOSS)}|{network}_total_{_LOSS})"


def _build_output_pattern(quantity: str, image_set: str) -> str:
    return f"(loss_|{_DISCRIMINATOR}_)?({_build_unordered_pair_pattern(quantity, image_set)})"


def _build_metric_pattern(name: str) -> str:
    return f"((metrics?|results|eval|test|{_VALIDATION})_)?({name})"


STEP_COUNTER_PATTERNS = {
    "step": "(trainer_)?(global_?)?(steps?|iters?|iterations?|itr?)|batch(_idx)?|batches_done",
    "kimg": "(progress_)?kimg",
    "epoch": "epochs?",
}
# The keys are the recorder's log keys and the signal names of --column. In them, "critic" means
# the discriminator; docs/diagnosis.md defines each.
SIGNAL_PATTERNS = {
    "generator_loss": _build_loss_pattern(_GENERATOR),
    "critic_loss": _build_loss_pattern(_DISCRIMINATOR),
    "generator_gradient": _build_unordered_pair_pattern(_GENERATOR, _GRADIENT_NORM),
    "critic_gradient": _build_unordered_pair_pattern(_DISCRIMINATOR, _GRADIENT_NORM),
    "generator_movement": "generator_movement",
    "critic_movement": "critic_movement",
    "real_score": _build_output_pattern(_SCORE, "real") + "|d_x",
    "fake_score": _build_output_pattern(_SCORE, _FAKE) + "|d_g_z1?",
    "validation_score": _build_output_pattern(_SCORE, _VALIDATION),
    "real_accuracy": _build_output_pattern(_ACCURACY, "real"),
    "fake_accuracy": _build_output_pattern(_ACCURACY, _FAKE),
    "validation_accuracy": "validation_accuracy",  # `val_acc` often includes generated images
    "real_sign": "loss_signs_real",
    "fake_sign": "loss_signs_fake",
    "separation": "separation",
    "familiarity": "familiarity",
    "contrary_labels": "contrary_labels",
    "augmentation": "progress_augment|ada_p|aa_p",
    "fid": _build_metric_pattern(r"fid(_?\d+k(_full)?|_score)?"),
    "precision": _build_metric_pattern(r"(improved_|pr50k3_(full_)?)?precision|f_1_8_score"),
    "recall": _build_metric_pattern(r"(improved_|pr50k3_(full_)?)?recall|f_8_score"),
}
_COMPILED_PATTERNS = {
    name: re.compile(pattern) for name, pattern in (STEP_COUNTER_PATTERNS | SIGNAL_PATTERNS).items()
}
_IGNORED_AFFIX = re.compile(r"^(train|training)_|(?<=.)_(train|total|mean|step|epoch)$")


def select_headers(headers: Iterable[str], columns: ColumnMap) -> dict[str, str]:
    """Return the selected item of `headers` for each signal or step counter, by name.

    Lightning's per-step values take precedence over its epoch means, and a global step counter
    over other counters.

    Raises:
        DataError: Several headers match the same signal.
    """
    headers_by_name: dict[str, list[str]] = {}
    for header in headers:
        if name := match_header(header, columns):
            headers_by_name.setdefault(name, []).append(header)

    selected = {}
    for name, matches in headers_by_name.items():
        per_step = [header for header in matches if not normalize_header(header).endswith("_epoch")]
        candidates = per_step or matches
        if name in STEP_COUNTER_PATTERNS:
            global_counters = [
                header for header in candidates if "global" in normalize_header(header)
            ]
            candidates = global_counters or candidates
        elif len(candidates) > 1:
            raise DataError(
                f"columns {format_list(map(repr, candidates))} each match the signal {name}. "
                f"Select one with --column {name}=HEADING, or rename the other columns."
            )
        selected[name] = candidates[0]
    return selected


def match_header(header: str, columns: ColumnMap) -> str | None:
    """Return the name of the signal or step counter that matches `header`, or None.

    The mapping `columns` overrides the built-in patterns.
    """
    normalized = normalize_header(header)
    for name, mapped_header in columns.items():
        if normalized == normalize_header(mapped_header):
            return name
    for variant in (normalized, _IGNORED_AFFIX.sub("", normalized)):
        for name, pattern in _COMPILED_PATTERNS.items():
            if name not in columns and pattern.fullmatch(variant):
                return name
    return None


def normalize_header(header: str) -> str:
    """Convert `header` to snake case: "Loss/D" becomes "loss_d", and "errD" becomes "err_d"."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", header[:_MAX_HEADER_LENGTH])
    return "_".join(re.findall(r"[^\W_]+", spaced)).casefold()


def validate_column_map(columns: ColumnMap) -> None:
    """Raise `ConfigurationError` if a key of `columns` is not a signal or step counter."""
    if unknown := sorted(columns.keys() - _COMPILED_PATTERNS.keys()):
        raise ConfigurationError(
            f"--column: {unknown[0]!r} is not a signal. Pass SIGNAL=HEADING, where SIGNAL is one "
            f"of {', '.join(_COMPILED_PATTERNS)}."
        )
