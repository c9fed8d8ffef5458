"""The metrics of `score` as a torchmetrics `Metric`, for use in a training loop."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ganaudit.data.pixels import to_channels_last, to_rgb
from ganaudit.evaluators.base import Evaluator
from ganaudit.evaluators.registry import validate_evaluator_specs
from ganaudit.lock.store import AuditLock
from ganaudit.metrics.feature_set import MIN_IMAGE_COUNT, FeatureSet
from ganaudit.metrics.fid import compute_fid
from ganaudit.metrics.pairwise import PairwiseStatistics
from ganaudit.metrics.registry import compute_pairwise_metrics
from ganaudit.project.config import merge_options
from ganaudit.project.evaluators import list_requested_evaluators, open_evaluators
from ganaudit.runtime.errors import ConfigurationError, DataError, require_extra
from ganaudit.runtime.progress import ProgressReporter

with require_extra("torchmetrics", "GanMetrics"):
    from torchmetrics import Metric
    from torchmetrics.utilities import dim_zero_cat

_SIDE_NAMES = {True: "real", False: "generated"}  # by the value of the argument `real`
_METRIC_NAMES = ("fid", "kid", "precision", "recall", "density", "coverage", "concentration")
_OPTION_NAMES = {"evaluator", "evaluator_input", "weights", "lock", "output_range"}


class GanMetrics(Metric):
    """FID, KID, precision, recall, density, coverage and concentration, across all processes.

    Args:
        reset_real_features: If False, `reset` keeps the real images' features.
        **options: ganaudit's options `evaluator`, `evaluator_input`, `weights`, `lock` and
            `output_range`. Any other keyword is passed to `torchmetrics.Metric`.

    Raises:
        ConfigurationError: If an option is invalid, or `evaluator` lists more than one.
    """

    is_differentiable = False
    full_state_update = False

    def __init__(self, *, reset_real_features: bool = True, **options: Any) -> None:
        super().__init__(**{key: options[key] for key in options.keys() - _OPTION_NAMES})
        overrides = {key: options[key] for key in options.keys() & _OPTION_NAMES}
        self._options = merge_options({}, overrides)
        self._retained_states = () if reset_real_features else ("real_features", "real_sizes")
        self._cached_real_set: FeatureSet | None = None
        validate_evaluator_specs(self._options.evaluator)
        if len(self._options.evaluator) > 1:
            raise ConfigurationError(
                f"GanMetrics accepts one evaluator, got {len(self._options.evaluator)}. Create one "
                "instance for each evaluator."
            )
        # States are one-dimensional, like the empty tensor that a process without images gathers.
        for side in _SIDE_NAMES.values():
            self.add_state(f"{side}_features", [], dist_reduce_fx="cat")
            self.add_state(f"{side}_sizes", [], dist_reduce_fx="cat")  # height and width per image

    def update(self, images: Tensor, real: bool) -> None:
        """Embed `images` and append their features to the real or the generated state.

        Args:
            images: uint8 images, or floats in `output_range`, with channels first or last.
            real: Whether the images are real or generated.

        Raises:
            ConfigurationError: If `images` are not uint8 and `output_range` is not set.
        """
        output_range = self._options.output_range
        if images.dtype != torch.uint8 and output_range is None:
            raise ConfigurationError(
                f"The images have dtype {images.dtype}, but output_range is not set. Pass uint8 "
                "images, or specify the range, as in GanMetrics(output_range=(-1, 1))."
            )
        if not len(images):
            return
        finite_images = images if images.dtype == torch.uint8 else images.float().nan_to_num()
        batch = to_channels_last(finite_images.detach().cpu().numpy(), "The batch")
        with torch.autocast(self.device.type, enabled=False):
            features = torch.tensor(
                self._evaluator.embed_images(to_rgb(batch, output_range or (0, 255)))
            )
        if not images.isfinite().all():
            features.fill_(torch.nan)
        sizes = torch.tensor(batch.shape[1:3] * len(batch), dtype=torch.float32)
        getattr(self, f"{_SIDE_NAMES[real]}_features").append(features.flatten().to(self.device))
        getattr(self, f"{_SIDE_NAMES[real]}_sizes").append(sizes.to(self.device))

    def forward(self, images: Tensor, real: bool) -> dict[str, Tensor]:
        """Call `update(images, real)`, and return the metrics of `images` against the other set.

        The metrics are NaN while either set has fewer than `MIN_IMAGE_COUNT` images.

        The inherited `forward` calls `reset` and merges the states afterwards. That would clear the
        other set during the computation, and duplicate the real features that `reset` retains.
        """
        if self._is_synced:
            raise ConfigurationError("GanMetrics is synced across processes. Call unsync() first.")
        state_names = [f"{_SIDE_NAMES[real]}_{state}" for state in ("features", "sizes")]
        previous_states = {name: getattr(self, name) for name in state_names}
        vars(self).update({name: [] for name in state_names})
        try:
            self.update(images, real)
            with self.sync_context(self.dist_sync_fn, should_sync=self.dist_sync_on_step):
                image_counts = [len(self._get_image_sizes(side)) for side in _SIDE_NAMES.values()]
                is_computable = min(image_counts) >= MIN_IMAGE_COUNT
                values = self._compute_metrics() if is_computable else self._create_nan_metrics()
        finally:
            for name, previous_state in previous_states.items():
                setattr(self, name, [*previous_state, *getattr(self, name)])
        self._forward_cache: Any = values  # Lightning's `log` reads a step's value from here
        return values

    def compute(self) -> dict[str, Tensor]:
        """Return the metrics of all accumulated images, by name.

        All are NaN if any image was not finite, so a diverged generator is not scored as black.

        Raises:
            DataError: If either set has under `MIN_IMAGE_COUNT` images, or image sizes differ.
        """
        return self._compute_metrics()

    def reset(self) -> None:
        """Clear the states. The real features are retained if `reset_real_features` is False."""
        retained_states = {name: [*getattr(self, name)] for name in self._retained_states}
        super().reset()
        vars(self).update(retained_states)

    def _compute_metrics(self) -> dict[str, Tensor]:
        real = self._get_features("real")
        generated = self._get_features("generated")
        all_sizes = torch.cat([self._get_image_sizes(side) for side in _SIDE_NAMES.values()])
        if len(sizes := all_sizes.unique(dim=0).int().tolist()) > 1:
            raise DataError(
                f"The images have several sizes, such as {sizes[0]} and {sizes[1]}, which would "
                "dominate the metrics. Resize the real images to the generator's output size."
            )
        if real.isnan().any() or generated.isnan().any():
            return self._create_nan_metrics()
        with torch.autocast(self.device.type, enabled=False):
            real_set = self._get_real_feature_set(real)
            generated_set = self._build_feature_set(generated)
            metrics = {"fid": compute_fid(real_set.gaussian, generated_set.gaussian)}
            metrics |= compute_pairwise_metrics(PairwiseStatistics(real_set, generated_set))
        return {
            name: torch.tensor(metrics[name].value, device=self.device) for name in _METRIC_NAMES
        }

    def _create_nan_metrics(self) -> dict[str, Tensor]:
        return {name: torch.tensor(torch.nan, device=self.device) for name in _METRIC_NAMES}

    def _build_feature_set(self, features: Tensor) -> FeatureSet:
        return FeatureSet(features.cpu().numpy(), device=self.device)

    def _get_real_feature_set(self, features: Tensor) -> FeatureSet:
        """Return the `FeatureSet` of the real `features`, from the cache if they are unchanged."""
        cached = self._cached_real_set
        if cached and cached.features.device == features.device and cached.features.equal(features):
            return cached
        feature_set = self._build_feature_set(features)
        self._cached_real_set = feature_set if self._retained_states else None
        return feature_set

    def _get_image_sizes(self, side: str) -> Tensor:
        """Return the height and width of each accumulated image of `side`, of shape (count, 2)."""
        state = getattr(self, f"{side}_sizes")
        return dim_zero_cat(state if len(state) else torch.empty(0)).view(-1, 2)

    def _get_features(self, side: str) -> Tensor:
        """Return the accumulated features of `side`, of shape (count, feature_count)."""
        image_count = len(self._get_image_sizes(side))
        if image_count < MIN_IMAGE_COUNT:
            raise DataError(
                f"Expected at least {MIN_IMAGE_COUNT} {side} images, got {image_count}. Call "
                "update(images, real=True) and update(images, real=False), then compute()."
            )
        return dim_zero_cat(getattr(self, f"{side}_features")).view(image_count, -1)

    @cached_property
    def _evaluator(self) -> Evaluator:
        """The evaluator, created on first use on the metric's device. It is not a submodule."""
        lock = AuditLock.from_directory(self._options.lock) if self._options.lock else None
        specs = list_requested_evaluators(self._options, lock)[:1]
        with torch.random.fork_rng([]):
            evaluators = open_evaluators(
                specs, lock, None, self._options, self.device, ProgressReporter()
            )
        return next(iter(evaluators.values()))

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in super().__getstate__().items() if key != "_evaluator"}
        return state | {"_cached_real_set": None}
