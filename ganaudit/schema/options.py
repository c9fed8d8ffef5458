"""User options. Each field is a command-line flag, a `ganaudit.toml` key and an API keyword.

A field declares its type, its default and, in a `CliFlag`, its help. Fields are grouped into small
models so that each command can expose only the groups that it uses.
"""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
)

from ganaudit.schema.base import FrozenModel
from ganaudit.schema.evidence import TrainingRecipe
from ganaudit.schema.option_types import (
    ClassOrder,
    Conditioning,
    Crop,
    EvaluatorSpec,
    InputScale,
    Interval,
    LatentShape,
    SampleCount,
    SnapshotStep,
    SplitData,
    SplitSize,
    make_pairs_validator,
    normalize_choice,
    parse_evaluator_specs,
    parse_literal,
    parse_recipe,
)


class CliFlag(NamedTuple):
    """Field metadata that exposes the field as a command-line flag."""

    metavar: str  # empty for a boolean flag
    help: str
    is_repeatable: bool = False


def collect_flags(options: type[FrozenModel]) -> dict[str, CliFlag]:
    """Return the `CliFlag` of each field of `options`, by field name."""
    return {
        name: metadata
        for name, field in options.model_fields.items()
        for metadata in field.metadata
        if isinstance(metadata, CliFlag)
    }


# Option groups. The service hashes the dumped options, so the order of the fields is stored.


class SplitOptions(FrozenModel):
    """The locations of the real-data splits."""

    train: Annotated[
        SplitData,
        CliFlag("DATA", "The images that the generator was trained on. Default: the lock's."),
    ] = None
    tuning: Annotated[
        SplitData,
        CliFlag("DATA", "Unseen images for model selection. Default: the lock's, if any."),
    ] = None
    holdout: Annotated[
        SplitData,
        CliFlag("DATA", "Unseen images that decide the release. Default: the lock's."),
    ] = None
    audit: Annotated[
        SplitData,
        CliFlag(
            "DATA", "Unseen images to calibrate the copy threshold. Default: the lock's, if any."
        ),
    ] = None
    no_holdout: Annotated[
        bool,
        CliFlag(
            "", "Audit a generator that was trained on all the data. It can fail, but not pass."
        ),
    ] = False
    group: Annotated[
        str | None,
        CliFlag("COLUMN", "The column that identifies related images, such as a patient ID."),
    ] = None


class DataOptions(FrozenModel):
    """Options for reading real images and their labels."""

    labels: Annotated[
        Path | None,
        CliFlag("FILE", "A label table stored outside the data. Default: the data's own labels."),
    ] = None
    label_column: Annotated[
        str | None,
        CliFlag("COLUMN", "The column of class labels. Default: label, class or a similar name."),
    ] = None
    no_labels: Annotated[
        bool, CliFlag("", "Ignore the labels, and use k-means clusters as classes.")
    ] = False
    crop: Annotated[
        Crop,
        CliFlag(
            "SHAPE",
            "Centre-crop real images as in training: square, an aspect ratio (4:3), or pixels "
            "(148, 160x120). Default: no crop.",
        ),
    ] = None
    window: Annotated[
        Interval | None,
        CliFlag(
            "LOW:HIGH", "The black and white levels of 16-bit or float data. Default: inferred."
        ),
    ] = None


class GeneratorOptions(FrozenModel):
    """Options for constructing and calling the generator."""

    generator: Annotated[
        str | None,
        CliFlag(
            "SPEC",
            "The architecture to load weights into: file.py:Name, module:Name, dcgan or "
            "rosinality. Default: detected from the checkpoint, where possible.",
        ),
    ] = None
    generator_args: Annotated[
        dict[str, JsonValue],
        make_pairs_validator("NAME=VALUE", parse_literal),
        CliFlag(
            "NAME=VALUE",
            "An argument of the generator's constructor. Repeatable.",
            is_repeatable=True,
        ),
    ] = {}
    code: Annotated[
        Path | None,
        CliFlag("DIR", "A checkout of the training code to import from, such as StyleGAN's."),
    ] = None
    snapshot: Annotated[
        SnapshotStep | None,
        CliFlag("STEP", "The snapshot to use in each run: a step, or best. Default: the last."),
    ] = None
    latent: Annotated[
        LatentShape | None,
        CliFlag("SHAPE", "The latent shape, such as 100 or 100x1x1. Default: inferred."),
    ] = None
    output_range: Annotated[
        Interval | None,
        CliFlag("LOW:HIGH", "The black and white levels of the samples. Default: inferred."),
    ] = None
    channel_order: Annotated[
        Literal["rgb", "bgr"],
        BeforeValidator(normalize_choice),
        CliFlag("ORDER", "The generator's channel order: rgb or bgr. Default: rgb."),
    ] = "rgb"
    conditioning: Annotated[
        Conditioning | None,
        BeforeValidator(normalize_choice),
        CliFlag(
            "FORMAT",
            "How class labels are passed to the generator: integer, one-hot or none. Default: "
            "integer, if it requires labels.",
        ),
    ] = None
    class_order: Annotated[
        ClassOrder | None,
        CliFlag(
            "ORDER",
            "How the generator indexes classes: listed, numeric, or the class names from index "
            "0 (a,b,c). Default: as the data lists them.",
        ),
    ] = None
    truncation: Annotated[
        float,
        Field(gt=0, le=1),
        CliFlag("PSI", "The truncation psi, in (0, 1]. Default: 1, which is no truncation."),
    ] = 1.0
    batch_statistics: Annotated[
        bool, CliFlag("", "Keep batch normalisation in training mode while sampling.")
    ] = False
    trust_code: Annotated[
        bool, CliFlag("", "Load checkpoints that execute code when unpickled.")
    ] = False


class EvaluatorOptions(FrozenModel):
    """Options that select the feature extractors and their device or scheduler."""

    evaluator: Annotated[
        list[EvaluatorSpec],
        BeforeValidator(parse_evaluator_specs),
        CliFlag(
            "NAME",
            "The feature extractor, such as inception-tv, inception-2015, dinov2-s, dinov2-b, "
            "dinov2-l, classifier, pytorch-fid, clean-fid, timm:NAME or FILE.onnx. Repeatable. "
            "Default: the lock's, or inception-tv.",
            is_repeatable=True,
        ),
    ] = []
    evaluator_input: Annotated[
        InputScale | None,
        CliFlag(
            "SCALE",
            "The input scale of a custom evaluator: 0:1, -1:1, 0:255 or imagenet. Default: 0:1.",
        ),
    ] = None
    weights: Annotated[
        dict[str, Path],
        make_pairs_validator("NAME=FILE"),
        CliFlag(
            "NAME=FILE",
            "A local weights file for an evaluator. Repeatable. Default: downloaded.",
            is_repeatable=True,
        ),
    ] = {}
    device: Annotated[
        str | None,
        CliFlag("NAME", "The torch device: cpu, cuda or cuda:N. Default: CUDA if available."),
    ] = None
    scheduler: Annotated[
        str | None,
        CliFlag("ADDRESS", "A Dask scheduler whose workers extract the features. Default: local."),
    ] = None


class SamplingOptions(FrozenModel):
    """Options for the sample count and the random seed of the latents."""

    samples: Annotated[
        SampleCount | None,
        CliFlag(
            "N",
            "The number of samples per run. Default: the number of real images that they are "
            "compared with, clamped to between 2,000 and 10,000.",
        ),
    ] = None
    sampling_seed: Annotated[
        NonNegativeInt, CliFlag("N", "The random seed for the latents. Default: 0.")
    ] = 0


class LockOptions(FrozenModel):
    lock: Annotated[Path | None, CliFlag("DIR", "The lock directory. Default: ./ganaudit.lock")] = (
        None
    )


class BudgetOptions(FrozenModel):
    budget: Annotated[
        PositiveInt | None,
        CliFlag("N", "The number of holdout trials that a new lock allows. Default: 10."),
    ] = None


class TrialOptions(FrozenModel):
    split: Annotated[
        Literal["holdout", "tuning"],
        CliFlag(
            "NAME",
            "The split to compare with: holdout, or tuning, which spends no trial and is never "
            "accepted by the gate. Default: holdout.",
        ),
    ] = "holdout"


class RecipeOptions(FrozenModel):
    recipe: Annotated[
        TrainingRecipe | Path | None,
        BeforeValidator(parse_recipe),
        CliFlag("FILE", "The training recipe, in TOML. The card shows it as declared."),
    ] = None


class PolicyOptions(FrozenModel):
    """Options that select the policy and the baseline card."""

    policy: Annotated[
        str,
        CliFlag(
            "NAME|FILE",
            "The policy: release, checkpoint, privacy, augmentation or a TOML file. Default: "
            "release.",
        ),
    ] = "release"
    baseline: Annotated[
        Path | None, CliFlag("CARD", "The card of an earlier release, to check for regressions.")
    ] = None


class CardOptions(FrozenModel):
    """Options for the card's output directory, sample images and signature."""

    out: Annotated[
        Path | None, CliFlag("DIR", "The output directory. Default: ./ganaudit-card")
    ] = None
    no_images: Annotated[bool, CliFlag("", "Omit sample images from the card.")] = False
    sign: Annotated[
        Path | None,
        CliFlag("KEY", "A private key in PEM to sign the card with. Default: unsigned."),
    ] = None


class GateOptions(FrozenModel):
    """Options that select the lock and the public key for verifying a card."""

    lock: Annotated[
        Path | None,
        CliFlag("DIR", "The lock whose ledger must record the card. Default: ./ganaudit.lock"),
    ] = None
    key: Annotated[
        Path | None, CliFlag("PUBLIC_KEY", "Require the card's signature to match this public key.")
    ] = None


class AuditOptions(
    RecipeOptions,
    CardOptions,
    PolicyOptions,
    TrialOptions,
    SamplingOptions,
    EvaluatorOptions,
    GeneratorOptions,
    BudgetOptions,
    LockOptions,
    GateOptions,
    DataOptions,
    SplitOptions,
):
    """All the options of an audit."""


FLAGS = collect_flags(AuditOptions)


# An audit never reads the following groups, so they are not keys of `ganaudit.toml`.


class SplitSizeOptions(FrozenModel):
    """Options for the split sizes, grouping and random seed of `ganaudit split`."""

    holdout_size: Annotated[
        SplitSize, CliFlag("N|N%", "The size of the holdout split. Default: 20%, at most 10,000.")
    ] = None
    tuning_size: Annotated[
        SplitSize,
        CliFlag("N|N%", "The size of the tuning split; 0 omits it. Default: 10%, at most 5,000."),
    ] = None
    audit_size: Annotated[
        SplitSize,
        CliFlag(
            "N|N%", "The size of the audit split; 0 omits it. Default: about 5%, at most 5,000."
        ),
    ] = None
    group: Annotated[
        str | None,
        CliFlag("COLUMN", "Keep images with the same value, such as a patient ID, in one split."),
    ] = None
    seed: Annotated[
        int, Field(ge=0, lt=2**32), CliFlag("N", "The random seed for the split. Default: 0.")
    ] = 0


class LogOptions(FrozenModel):
    """Options that map training log columns to signals for `ganaudit diagnose`."""

    column: Annotated[
        dict[str, Annotated[str, Field(min_length=1)]],
        make_pairs_validator("SIGNAL=HEADING, such as critic_loss=errD"),
        CliFlag(
            "SIGNAL=HEADING",
            "Map a signal to a column of the log. Repeatable. Default: detected by heading.",
            is_repeatable=True,
        ),
    ] = {}
