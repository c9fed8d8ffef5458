"""Measure the generator and discriminator for `Recorder`, without modifying either network."""

import random
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ganaudit.runtime.errors import ConfigurationError

Batch = Tensor | Sequence[Any]  # images, or all the discriminator's arguments with the images first

_SAMPLED_WEIGHTS_PER_TENSOR = 256  # evenly spaced; a full copy would cost memory
_PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_MIN_SCORE_COUNT = 8  # with fewer scores, any loss looks monotonic by chance
_MAX_STORED_PASSES = 32


@contextmanager
def preserve_training_state(network: nn.Module) -> Iterator[None]:
    """Disable gradients, and restore the RNG states and the buffers of `network` on exit.

    The network stays in training mode: with batch norm, eval mode computes a different function.
    """
    buffers = [
        (module, name, buffer)
        for module in network.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    # Custom spectral norms store their power-iteration vectors as frozen parameters.
    frozen_vectors = [
        (parameter, parameter.data)
        for parameter in network.parameters()
        if parameter.ndim == 1 and not parameter.requires_grad
    ]
    # In training mode these would block on the other processes, which are not recording.
    sync_batch_norms = [
        module
        for module in network.modules()
        if isinstance(module, nn.SyncBatchNorm) and module.training
    ]
    device = next(network.parameters()).device
    devices = [] if device.type == "cpu" else [device]
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        for module, name, buffer in buffers:
            setattr(module, name, buffer.clone())
        for parameter, data in frozen_vectors:
            parameter.data = data.clone()
        for module in sync_batch_norms:
            module.eval()
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type):
            yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        for parameter, data in frozen_vectors:
            parameter.data = data
        for module in sync_batch_norms:
            module.train()
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class NetworkProbe:
    """Measure a network's gradient norm and weight updates through its optimizer.

    The gradient is read in a step pre-hook: by the end of the training step it has been cleared,
    or accumulated with that of the other network's loss.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        optimizer = getattr(optimizer, "optimizer", optimizer)  # Accelerate's wrapper has no hooks
        self._weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self._gradient_norm: Tensor | None = None
        self._previous_sample: Tensor | None = None
        self._hook = optimizer.register_step_pre_hook(self._record_gradient_norm)

    def measure_update(self) -> tuple[float | None, float | None]:
        """Return the first gradient norm, and the relative weight change, since the last call.

        The norm is None if the optimizer has not stepped, and the change is None on the first call.
        """
        samples = []
        for weight in self._weights:
            flat = weight.detach().flatten()
            samples.append(flat[:: len(flat) // _SAMPLED_WEIGHTS_PER_TENSOR + 1].float().cpu())
        sample = torch.cat(samples)
        gradient_norm = self._gradient_norm
        previous = self._previous_sample
        self._gradient_norm = None
        self._previous_sample = sample
        change = None if previous is None else ((sample - previous).norm() / sample.norm()).item()
        return None if gradient_norm is None else gradient_norm.item(), change

    def remove_hook(self) -> None:
        self._hook.remove()

    def _record_gradient_norm(self, optimizer: Optimizer, *_: Any) -> None:
        if self._gradient_norm is not None:
            return
        gradients = [weight.grad.detach() for weight in self._weights if weight.grad is not None]
        norm = nn.utils.get_total_norm([gradient.to_dense() for gradient in gradients])
        scale = getattr(optimizer, "grad_scale", None)  # fused optimizers unscale inside the step
        self._gradient_norm = norm if scale is None else norm / scale


class DiscriminatorProbe:
    """Score training, generated and validation images with the same discriminator weights."""

    def __init__(
        self, discriminator: nn.Module, validation: Batch | None, threshold: float | None
    ) -> None:
        self.discriminator = _unwrap_module(discriminator)
        if threshold is None:
            has_sigmoid = isinstance(list(self.discriminator.modules())[-1], nn.Sigmoid)
            threshold = 0.5 if has_sigmoid else 0.0
        self._threshold = threshold
        self._validation = None if validation is None else _to_argument_tuple(validation)
        self._rng = torch.Generator().manual_seed(0)

    def prepare_arguments(self, batch: Batch) -> tuple[Any, ...]:
        """Return `batch` with its tensors copied to the discriminator's device and dtype."""
        weight = next(self.discriminator.parameters())
        arguments = []
        for argument in _to_argument_tuple(batch):
            if isinstance(argument, Tensor):
                dtype = weight.dtype if argument.is_floating_point() else None
                argument = argument.detach().to(weight.device, dtype, copy=True)
            arguments.append(argument)
        return tuple(arguments)

    def measure_scores(self, real: Sequence[Any], fake: Sequence[Any]) -> dict[str, float]:
        """Return the mean scores, accuracies and AUCs of the batches `real` and `fake`, by key.

        Raises:
            ConfigurationError: The validation images differ from `real` in shape or dtype.
        """
        batches = {"real": real, "fake": fake}
        if self._validation:
            batches["validation"] = self._sample_validation_batch(self._validation, real)
        scores = {name: self._score_batch(batch) for name, batch in batches.items()}
        row = {"separation": compute_auc(scores["real"], scores["fake"])}
        if self._validation:
            row["familiarity"] = compute_auc(scores["real"], scores["validation"])
        for name, values in scores.items():
            is_correct = values < self._threshold if name == "fake" else values > self._threshold
            row[f"{name}_score"] = values.mean()
            row[f"{name}_accuracy"] = is_correct.float().mean()
        return {name: value.item() for name, value in row.items()}

    def _score_batch(self, batch: Sequence[Any]) -> Tensor:
        """Return one score per image of `batch`, averaged over patches, or per PacGAN pack."""
        scores = _extract_scores(self.discriminator(*batch)).float()
        return scores.reshape(min(len(batch[0]), scores.numel()), -1).mean(dim=1)

    def _sample_validation_batch(
        self, validation: tuple[Any, ...], real: Sequence[Any]
    ) -> tuple[Any, ...]:
        """Sample a batch from `validation` with the size of `real`, for equal batch statistics."""
        if _describe_arguments(validation) != _describe_arguments(real):
            raise ConfigurationError(
                f"validation contains {_describe_arguments(validation)}, but the discriminator "
                f"receives {_describe_arguments(real)}. Preprocess the validation images like the "
                "training images."
            )
        image_count = len(validation[0])
        batch_size = len(real[0])
        permutation = torch.randperm(image_count, generator=self._rng)
        indices = permutation.repeat(-(-batch_size // image_count))[:batch_size]
        # An argument that is not per image, such as a fade-in weight, takes its current value.
        arguments = [
            stored[indices] if _is_per_image(stored, image_count) else current
            for stored, current in zip(validation, real, strict=True)
        ]
        return self.prepare_arguments(arguments)


def compute_auc(positive: Tensor, negative: Tensor) -> Tensor:
    """Return the ROC AUC of the 1-D score tensors `positive` and `negative`."""
    return ((positive[:, None] - negative).sign().mean() + 1) / 2


class _DiscriminatorPass(NamedTuple):
    """One forward and backward pass of the discriminator. Each tensor has a row per image."""

    input_hashes: Tensor
    scores: Tensor
    gradients: Tensor  # of the loss with respect to the scores


class ScoreGradients:
    """A forward hook that detects flipped real/fake labels from the gradient of the loss.

    For images of one label, a loss that is convex in the score has a negative gradient below some
    score and a positive gradient above it. This holds for the logistic, hinge, least-squares and
    Wasserstein losses, with or without label smoothing. Images that violate this order have a
    flipped label. The hook is attached only during a step that writes a log row.
    """

    def __init__(self, discriminator: nn.Module) -> None:
        self._discriminator = discriminator
        self._hook: RemovableHandle | None = None
        self._passes: deque[_DiscriminatorPass] = deque(maxlen=_MAX_STORED_PASSES)

    def attach_hook(self) -> None:
        if not self._hook and not isinstance(self._discriminator, torch.jit.ScriptModule):
            self._hook = self._discriminator.register_forward_hook(self, with_kwargs=True)

    def remove_hook(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None
        self._passes.clear()

    def measure_label_flip_fraction(self, real: Sequence[Any], fake: Sequence[Any]) -> float | None:
        """Remove the hook, and return the mean fraction of flipped labels in `real` and `fake`.

        Return None if the discriminator did not receive exactly these images, or if its loss
        depends on more than score and label.
        """
        passes = list(self._passes)
        self.remove_hook()
        batch_shares = []
        for arguments in (real, fake):
            batch_hashes = _hash_inputs(arguments).cpu()
            pass_shares = []
            for input_hashes, scores, gradients in passes:
                mask = torch.isin(input_hashes.cpu(), batch_hashes)
                if scores[mask].numel() < _MIN_SCORE_COUNT:
                    continue
                share = _compute_sign_flip_fraction(
                    scores[mask].flatten(), gradients[mask].flatten()
                )
                if share is None:
                    return None
                pass_shares.append(share)
            if pass_shares:
                batch_shares.append(max(pass_shares))
        return sum(batch_shares) / len(batch_shares) if batch_shares else None

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if torch.compiler.is_compiling():  # a tensor hook would cause a graph break
            return
        scores = _extract_scores(output)
        arguments = [*args, *kwargs.values()]
        has_class_logits = scores.ndim == 2 and scores.shape[1] > 1  # gradients of either sign
        if has_class_logits or not (scores.requires_grad and scores.ndim):
            return
        if _is_per_image(arguments[0], len(scores)):
            hook = partial(self._store_pass, _hash_inputs(arguments), scores.detach().clone())
            scores.register_hook(hook)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle or copy as a no-op hook, so that a saved discriminator loads without ganaudit."""
        return partial, (sys.audit, "ganaudit.recorder")

    def _store_pass(self, input_hashes: Tensor, scores: Tensor, gradients: Tensor | None) -> None:
        if gradients is not None:
            gradients = gradients.detach().clone()
            self._passes.append(
                _DiscriminatorPass(input_hashes=input_hashes, scores=scores, gradients=gradients)
            )


def _hash_inputs(arguments: Sequence[Any]) -> Tensor:
    """Return an integer hash of each image in `arguments` and its condition, with shape (N,).

    The condition is included because a real image with a mismatched condition is labelled fake.
    """
    image_count = len(arguments[0])
    image_bits, *condition_bits = [
        argument.detach().reshape(image_count, -1).float().contiguous().view(torch.int32)
        for argument in arguments
        if _is_per_image(argument, image_count)
    ]
    hashes: Tensor = image_bits.sum(dim=1)
    for bits in condition_bits:
        # Weighted by position, or all one-hot conditions would have the same sum.
        positions = torch.arange(1, bits.shape[1] + 1, device=bits.device)
        hashes = hashes + (bits * positions).sum(dim=1).to(hashes.device)
    return hashes


def _compute_sign_flip_fraction(scores: Tensor, gradients: Tensor) -> float | None:
    """Return the minimum fraction of `gradients` to negate for signs monotonic in `scores`.

    Both arguments have shape (N,). Return None if the gradients are not finite, or cannot have
    come from two labels under a convex loss.
    """
    by_gradient = gradients.argsort()
    gradients = gradients[by_gradient[scores[by_gradient].argsort(stable=True)]].float()
    tolerance = 0.01 * gradients.abs().max()  # for rounding in half precision
    is_negative = gradients < -tolerance
    is_positive = gradients > tolerance
    if not tolerance.isfinite():
        return None
    if not (is_negative.any() and is_positive.any()):
        return 0.0
    # Two labels give two increasing curves, which contain no decreasing subsequence of three.
    max_before = gradients.cummax(0).values
    min_after = gradients.flip(0).cummin(0).values.flip(0)
    if ((max_before > gradients + tolerance) & (min_after < gradients - tolerance)).any():
        return None
    best_split_gain = (is_positive.cumsum(0) - is_negative.cumsum(0)).min().clamp(max=0)
    return (is_negative.sum() + best_split_gain).item() / len(gradients)


def _extract_scores(output: Any) -> Tensor:
    """Return the real/fake scores in `output`: the first item if it contains several tensors."""
    if isinstance(output, dict):
        output = output.get("adv_output", list(output.values()))  # StudioGAN's key
    if isinstance(output, tuple | list):
        return _extract_scores(output[0])
    if not isinstance(output, Tensor):
        raise ConfigurationError(
            f"The discriminator returned a {type(output).__name__}. Expected a tensor of scores, "
            "or a tuple whose first item is that tensor."
        )
    return output


def _is_per_image(argument: Any, image_count: int) -> bool:
    return isinstance(argument, Tensor) and argument.shape[:1] == (image_count,)


def _unwrap_module(module: nn.Module) -> nn.Module:
    """Return `module` without parallel wrappers, or `torch.compile`, which would recompile."""
    if isinstance(module, _PARALLEL_WRAPPERS):
        return _unwrap_module(module.module)
    inner = getattr(module, "_orig_mod", module)
    return module if inner is module else _unwrap_module(inner)


def _to_argument_tuple(batch: Batch) -> tuple[Any, ...]:
    arguments = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    if not (arguments and isinstance(arguments[0], Tensor) and len(arguments[0])):
        raise ConfigurationError(
            f"The recorder received a {type(batch).__name__} that contains no tensor of images. "
            "Pass a tensor, or a tuple of the discriminator's arguments that starts with one."
        )
    return arguments


def _describe_arguments(arguments: Sequence[Any]) -> str:
    """Return the dtype and shape of `arguments`, such as "floats of shape (N, 3, 32, 32)"."""
    images = arguments[0]
    kind = "floats" if images.is_floating_point() else "integers"
    others = f" and {len(arguments) - 1} more arguments" if len(arguments) > 1 else ""
    return f"{kind} of shape {('N', *images.shape[1:])}{others}".replace("'", "")
