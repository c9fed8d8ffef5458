"""Select the images that an audit shows: sample grids for the card, and copies for review."""

import numpy as np

from ganaudit.copy_detection.index import CopyMatches
from ganaudit.data.dataset import ImageStream
from ganaudit.data.pixels import resize_images
from ganaudit.report.review import encode_png_base64
from ganaudit.runtime.arrays import Array, Images, IndexArray
from ganaudit.runtime.cache import get_or_compute_arrays
from ganaudit.schema.results import SuspectedCopy

GRID_IMAGE_COUNT = 32
_OVER_PRODUCED_IMAGE_COUNT = 8
_GRID_COLUMN_COUNT = 8
_MAX_GRID_IMAGE_SIDE = 96  # pixels
_MAX_DISPLAYED_PAIRS = 24  # for each run
_MAX_PAIR_IMAGE_SIDE = 256  # pixels


def render_sample_grids(
    samples: ImageStream, is_copy: Array, over_production: Array
) -> dict[str, str]:
    """Render grids of the first and the most over-produced `samples`, omitting copies.

    Args:
        samples: The run's samples.
        is_copy: For each sample, whether it is flagged as a copy of a real image.
        over_production: For the first samples, the log ratio of generated to real density.

    Returns:
        The `RunEvidence` fields `grid` and `over_produced`, or no field if every sample is flagged.
    """
    if is_copy.all():
        return {}
    first_rows = np.flatnonzero(~is_copy)[:GRID_IMAGE_COUNT]
    ranked_rows = np.argsort(-over_production, kind="stable")
    over_produced_rows = ranked_rows[~is_copy[ranked_rows]][:_OVER_PRODUCED_IMAGE_COUNT]
    return {
        "grid": _render_cached_grid(samples, first_rows),
        "over_produced": _render_cached_grid(samples, over_produced_rows),
    }


def _render_cached_grid(stream: ImageStream, rows: IndexArray) -> str:
    """Return the base64 PNG grid of `rows` of `stream`.

    The result is cached, because a generator samples a whole block for each row.
    """
    shard = stream.get_shard(rows)
    arrays = get_or_compute_arrays(
        "grids", shard.key, lambda: {"png": np.array(render_grid(shard.load_images(None)))}
    )
    return str(arrays["png"])


def render_grid(images: Images) -> str:
    """Tile `images` of shape (N, H, W, C) in rows, pad with white, and return a base64 PNG."""
    images = _downscale_images(images, _MAX_GRID_IMAGE_SIDE)
    image_shape = images.shape[1:]
    padding = np.full((-len(images) % _GRID_COLUMN_COUNT, *image_shape), 255, np.uint8)
    grid_rows = np.concatenate([images, padding]).reshape(-1, _GRID_COLUMN_COUNT, *image_shape)
    return encode_png_base64(np.vstack([np.hstack(list(row)) for row in grid_rows]))


def list_suspected_copies(
    run_name: str,
    samples: ImageStream,
    train: ImageStream,
    matches: CopyMatches,
    is_train_copy: Array,
    resembles_holdout: Array,
) -> list[SuspectedCopy]:
    """List the samples that are flagged as copies of training images, closest first.

    Up to `_MAX_DISPLAYED_PAIRS` of them include an image pair, at most one per training image.

    Args:
        run_name: The name of the run.
        samples: The run's samples.
        train: The training images.
        matches: The closest training image of each sample.
        is_train_copy: For each sample, whether it is flagged.
        resembles_holdout: For each sample, whether showing it could reveal a holdout image. Such a
            sample is listed without images.
    """
    rows = np.flatnonzero(is_train_copy)
    rows = rows[np.argsort(matches.score[rows], kind="stable")]
    displayable_rows = rows[~resembles_holdout[rows]]
    _, first_indices = np.unique(matches.original[displayable_rows], return_index=True)
    displayed_rows = displayable_rows[np.sort(first_indices)][:_MAX_DISPLAYED_PAIRS]

    image_pairs = {}
    if len(displayed_rows):
        copies = _downscale_images(samples.read_images(displayed_rows), _MAX_PAIR_IMAGE_SIDE)
        originals = train.read_images(matches.original[displayed_rows])
        originals = _downscale_images(originals, _MAX_PAIR_IMAGE_SIDE)
        for row, copy, original in zip(displayed_rows, copies, originals, strict=True):
            image_pairs[row] = (copy, original)
    return [
        SuspectedCopy(
            run=run_name,
            sample=samples.get_image_name(row),
            original=train.get_image_name(matches.original[row]),
            score=float(matches.score[row]),
            near_exact=bool(matches.near_exact[row]),
            pictures=image_pairs.get(row),
        )
        for row in rows.tolist()
    ]


def _downscale_images(images: Images, max_side: int) -> Images:
    """Resize `images` so that neither side exceeds `max_side`, keeping the aspect ratio."""
    scale = min(1, max_side / max(images.shape[1:3]))
    height, width = (max(1, round(scale * length)) for length in images.shape[1:3])
    return resize_images(images, (height, width))
