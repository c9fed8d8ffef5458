"""Image registration: the residual that remains after fitting an original to a query.

The transform has six parameters: x and y shifts, a zoom, a Gaussian blur, and a gain and an offset
with clipping. They are fitted by Gauss-Newton steps (the Lucas-Kanade method). Both images are
sampled with a grid of Gaussian kernels, which suppresses noise and JPEG artifacts. Translating and
widening the kernels then shifts, zooms and blurs an image without interpolation error.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ganaudit.copy_detection.descriptors import PIXEL_COORDINATES, POSES

RESIDUAL_FLOOR = 0.3  # quantization error in pixel levels; a smaller residual is no more evidence

_KERNEL_CENTERS = torch.linspace(-10.2, 10.2, 13)
_KERNEL_VARIANCE = 0.9**2
_INTERIOR = slice(2, -2)  # a shift fills the query's border with arbitrary pixels
_STEP_COUNT = 2

# In the order of the parameter vector. Gain and offset are nearly unconstrained, as in retrieval.
# Otherwise a chance match of the right brightness would fit much better than the other candidates,
# which were retrieved regardless of brightness.
_PARAMETER_BOUNDS = {
    "x": (-2.5, 2.5),
    "y": (-2.5, 2.5),
    "zoom": (0.82, 1.05),
    "blur": (-0.2, 2.5),  # a variance, in square pixels
    "gain": (0.05, 5.0),
    "offset": (-255.0, 255.0),
}


class AlignmentResult(NamedTuple):
    """The residuals and the fitted blur of each alignment. All shapes are (pair_count,).

    Attributes:
        residual: The root-mean-square error, in pixel levels.
        blank_residual: The residual that a uniform original would give: the query's contrast.
        blur_factor: The factor by which the fitted blur widens the kernels; at least 1.
    """

    residual: Tensor
    blank_residual: Tensor
    blur_factor: Tensor


class _DeviceConstants(NamedTuple):
    """The constant tensors of the fit, on one device."""

    kernel_centers: Tensor
    pixel_coordinates: Tensor
    bounds: Tensor  # shape (2, 6): lower and upper
    query_weights: Tensor
    initial_parameters: Tensor  # shape (pose_count, 6)
    initial_weights: Tensor


def sample_queries(queries: Tensor) -> Tensor:
    """Sample the gray `queries` with the fixed kernel grid: (..., 28, 28) to (..., 169)."""
    weights = _get_device_constants(queries.device).query_weights
    return (weights @ queries[..., _INTERIOR, _INTERIOR] @ weights.T).flatten(-2)


def align_originals(targets: Tensor, originals: Tensor, pose_indices: Tensor) -> AlignmentResult:
    """Fit the transform from each of `originals` to its query, and return the residuals.

    Args:
        targets: The queries after `sample_queries`, shape (pair_count, 169).
        originals: Gray images, shape (pair_count, 28, 28).
        pose_indices: For each pair, the index in `POSES` at which the fit starts.
    """
    constants = _get_device_constants(originals.device)
    centers = constants.kernel_centers
    lower_bounds, upper_bounds = constants.bounds
    parameters = constants.initial_parameters[pose_indices]
    weights = constants.initial_weights.index_select(1, pose_indices)
    means = originals.mean((1, 2), keepdim=True)
    images = originals
    for remaining_steps in reversed(range(_STEP_COUNT)):
        gain, offset = parameters[:, 4:].T[..., None, None]
        predictions, jacobian = _compute_values_and_jacobian(
            images, weights, centers, means + offset, gain
        )
        errors = targets - predictions
        step = _solve_least_squares(jacobian, errors)
        step = step.clamp(lower_bounds - parameters, upper_bounds - parameters)
        parameters = parameters + step
        if remaining_steps:
            weights = _compute_kernel_weights(parameters, centers, constants.pixel_coordinates)
            images = _apply_gain_and_offset(originals, means, parameters)
    # The last step is small, so its effect is predicted linearly instead of by sampling again.
    errors -= (step.contiguous()[:, None] @ jacobian)[:, 0]
    centered_targets = targets - targets.mean(1, keepdim=True)
    return AlignmentResult(
        residual=(errors.square().mean(1) + RESIDUAL_FLOOR**2).sqrt(),
        blank_residual=(centered_targets.square().mean(1) + RESIDUAL_FLOOR**2).sqrt(),
        blur_factor=(1 + parameters[:, 3].clamp(min=0) / _KERNEL_VARIANCE).sqrt(),
    )


@cache
def _get_device_constants(device: torch.device) -> _DeviceConstants:
    query_offsets = PIXEL_COORDINATES[_INTERIOR] - _KERNEL_CENTERS[:, None]
    query_weights = _compute_gaussian_weights(query_offsets, torch.tensor(_KERNEL_VARIANCE))
    blur_gain_offset = torch.tensor([0, 1, 0]).expand(len(POSES), 3)
    parameters = torch.cat([POSES, blur_gain_offset], 1)
    weights = _compute_kernel_weights(parameters, _KERNEL_CENTERS, PIXEL_COORDINATES)
    return _DeviceConstants(
        kernel_centers=_KERNEL_CENTERS.to(device),
        pixel_coordinates=PIXEL_COORDINATES.to(device),
        bounds=torch.tensor(list(_PARAMETER_BOUNDS.values())).T.to(device),
        query_weights=query_weights.to(device),
        initial_parameters=parameters.to(device),
        initial_weights=weights.to(device),
    )


def _apply_gain_and_offset(images: Tensor, means: Tensor, parameters: Tensor) -> Tensor:
    # The gain is applied about the mean. Otherwise it is collinear with the offset at low contrast.
    gain, offset = parameters[:, 4:].T[..., None, None]
    return torch.mul(gain, images).add_(means + offset - gain * means).clamp_(0, 255)


def _compute_kernel_weights(parameters: Tensor, centers: Tensor, coordinates: Tensor) -> Tensor:
    """Return the separable kernel weights, and their derivatives by center and by variance.

    The three are concatenated, with shape (2, pair_count, 3 * 13, 28). The first axis is x, then y.

    Args:
        parameters: The transform parameters, shape (pair_count, 6).
        centers: The kernel centers in the query.
        coordinates: The pixel coordinates along one axis.
    """
    shift = parameters[:, :2].T.contiguous()[..., None]
    zoom = parameters[:, 2:3]
    blur = parameters[:, 3:4]
    variance = (zoom**2 * _KERNEL_VARIANCE + blur)[..., None]
    offsets = coordinates - (zoom * centers + shift)[..., None]
    weights = _compute_gaussian_weights(offsets, variance)
    log_derivative = offsets.sub_((weights * offsets).sum(-1, keepdim=True)).div_(variance)
    by_center = weights * log_derivative
    curvature = log_derivative.mul_(by_center)
    by_variance = curvature.addcmul_(weights, curvature.sum(-1, keepdim=True), value=-1).mul_(0.5)
    return torch.cat([weights, by_center, by_variance], 2)


def _compute_gaussian_weights(offsets: Tensor, variance: Tensor) -> Tensor:
    """Return Gaussian weights with `variance` at `offsets`, normalized over the last axis."""
    # The clamp keeps the tails out of the denormal range, where arithmetic is many times slower.
    weights = offsets.square().mul_(-0.5 / variance).clamp_(min=-25).exp_()
    return weights.div_(weights.sum(-1, keepdim=True))


def _compute_values_and_jacobian(
    images: Tensor, weights: Tensor, centers: Tensor, means: Tensor, gain: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample `images` with the kernel `weights`.

    Args:
        images: The originals, with `gain` and the offset applied.
        weights: The result of `_compute_kernel_weights`.
        centers: The kernel centers in the query.
        means: Each original's mean plus its offset.
        gain: Each original's current gain.

    Returns:
        The values, shape (pair_count, 169), and their derivatives by the six parameters, shape
        (pair_count, 6, 169).
    """
    x_weights, y_weights = weights
    count = len(centers)
    rows = y_weights @ images
    values, by_y, by_y_variance = (rows @ x_weights[:, :count].mT).split(count, 1)
    by_x, by_x_variance = (rows[:, :count] @ x_weights[:, count:].mT).split(count, 2)
    by_zoom = (centers * by_x).addcmul_(centers[:, None], by_y)
    by_blur = by_x_variance + by_y_variance
    by_gain = (values - means).div_(gain)
    jacobian = torch.stack([by_x, by_y, by_zoom, by_blur, by_gain, torch.ones_like(values)], 1)
    return values.flatten(1), jacobian.flatten(2)


def _solve_least_squares(jacobian: Tensor, errors: Tensor) -> Tensor:
    """Return the damped Gauss-Newton step for `jacobian` and `errors`.

    Without damping, the system is underdetermined for a uniform or striped image.
    """
    normal_matrix = jacobian @ jacobian.mT
    normal_matrix.diagonal(dim1=1, dim2=2).mul_(1 + 1e-4).add_(1e-2)
    step: Tensor = torch.linalg.solve_ex(normal_matrix, (jacobian * errors[:, None]).sum(2)).result
    return step
