"""Affine registration of pairs of thumbnails, and their similarity once registered.

Points are (row, column) offsets from the centre of a thumbnail. A transform of shape (2, 3) maps points of the first
thumbnail of a pair to points of the second.
"""

from functools import cache

import numpy as np

from tfmel.imaging.perceptual_hash import THUMBNAIL_SIZE

CENTRE = (THUMBNAIL_SIZE - 1) / 2
# Only the inscribed disc is compared, since a rotation fills the corners with an arbitrary colour.
DISC_RADIUS = 14.5
PIXEL_GRID = (
    np.stack([*np.indices((THUMBNAIL_SIZE,) * 2) - CENTRE, np.ones((THUMBNAIL_SIZE,) * 2)])
    .reshape(3, -1)
    .astype("float32")
)
IN_DISC = np.hypot(*PIXEL_GRID[:2]) <= DISC_RADIUS
COARSE_INDICES = np.flatnonzero(IN_DISC & ((PIXEL_GRID[:2] + CENTRE) % 2 == 0).all(axis=0))
COARSE_GRID = PIXEL_GRID[:, COARSE_INDICES]
DETAIL_SCALE = 40  # int8 steps for each unit of normalised amplitude
# Pairs below these correlations are dropped before each Gauss-Newton step. Most candidates fail the first.
MIN_COARSE_CORRELATIONS = (0.45, 0.6, 0.7, 0.75, 0.75)
MIN_OVERLAP, MAX_SCALE = 0.45, 1.5
MAX_PADDING_LEVEL, MIN_PADDING_RADIUS = 40, 12


@cache
def build_blur_matrix(sigma: float) -> np.ndarray:
    """Return the matrix M such that M @ image @ M.T is a Gaussian blur of standard deviation `sigma`."""
    weights = np.exp(-0.5 * (np.subtract.outer(*[np.arange(THUMBNAIL_SIZE)] * 2) / sigma) ** 2)
    return (weights / weights.sum(axis=1, keepdims=True)).astype("float32")


def blur_images(images: np.ndarray, sigma: float) -> np.ndarray:
    """Blur a batch of `images` with a Gaussian of standard deviation `sigma`."""
    matrix = build_blur_matrix(sigma)
    return matrix @ (images.reshape(-1, THUMBNAIL_SIZE) @ matrix.T).reshape(images.shape)


def normalize_contrast(images: np.ndarray, sigma: float, noise_floor: float) -> np.ndarray:
    """Divide `images` by their RMS amplitude within `sigma` pixels, which is at least `noise_floor`."""
    return images / np.sqrt(blur_images(images * images, sigma) + noise_floor**2)


def compute_coarse_detail(thumbnails: np.ndarray) -> np.ndarray:
    """Return the band of `thumbnails` that descriptors and registration use, as int8."""
    images = thumbnails.astype("float32")
    detail = normalize_contrast(blur_images(images, 0.85) - blur_images(images, 1.36), 2.2, 0.2)
    return np.rint((DETAIL_SCALE * detail).clip(-127, 127)).astype("int8")


def compute_fine_detail(images: np.ndarray) -> np.ndarray:
    """Return the finest band of `images`. It holds skin texture, and little of the outline that many lesions share."""
    band = blur_images(images, 0.6)
    for _ in range(2):
        band -= blur_images(band, 0.75)
    return normalize_contrast(band, 1, 0.03)


def sample_bilinear(images: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Sample each of `images` at its `points`, of shape (images, 2, count). Points outside take the border's value."""
    positions = np.clip(points + CENTRE, 0, THUMBNAIL_SIZE - 1.001)
    corners = np.floor(positions)
    fractions = positions - corners
    indices = (corners[:, 0] * THUMBNAIL_SIZE + corners[:, 1]).astype(np.intp)
    indices += np.arange(len(images))[:, None] * THUMBNAIL_SIZE**2
    pixels = images.astype("float32", copy=False).ravel()
    top_left, top_right, bottom_left, bottom_right = (
        pixels[offset:].take(indices) for offset in (0, 1, THUMBNAIL_SIZE, THUMBNAIL_SIZE + 1)
    )
    top = top_left + fractions[:, 1] * (top_right - top_left)
    bottom = bottom_left + fractions[:, 1] * (bottom_right - bottom_left)
    return top + fractions[:, 0] * (bottom - top)


def compute_cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the cosine similarity of each row of `first` with that row of `second`; 0 if either is zero."""
    return np.vecdot(first, second) / np.maximum(np.sqrt(np.vecdot(first, first) * np.vecdot(second, second)), 1e-6)


def is_in_disc(points: np.ndarray) -> np.ndarray:
    """Return whether each of `points`, of shape (images, 2, count), is within DISC_RADIUS of the centre."""
    return points[:, 0] ** 2 + points[:, 1] ** 2 <= DISC_RADIUS**2


def refine_transforms(first: np.ndarray, second: np.ndarray, transforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Register pairs by the inverse compositional Lucas-Kanade method.

    Args:
        first: The coarse detail of the first thumbnail of each pair.
        second: That of the second.
        transforms: The initial transform of each pair.

    Returns:
        The indices of the pairs that registered, and their transforms.
    """
    pairs, pixels = np.arange(len(first)), first.reshape(len(first), THUMBNAIL_SIZE**2)
    templates = pixels.take(COARSE_INDICES, axis=1).astype("float32")
    neighbour_indices = COARSE_INDICES + np.array([[[THUMBNAIL_SIZE], [1]], [[-THUMBNAIL_SIZE], [-1]]])
    for min_correlation in MIN_COARSE_CORRELATIONS:
        points = transforms @ COARSE_GRID
        mask = is_in_disc(points)
        warped, template = sample_bilinear(second[pairs], points) * mask, templates[pairs] * mask
        residuals = warped - template
        is_kept = (compute_cosines(warped, template) >= min_correlation) & (mask.mean(axis=1) >= MIN_OVERLAP)
        pairs, transforms, mask, residuals = pairs[is_kept], transforms[is_kept], mask[is_kept], residuals[is_kept]
        after, before = pixels[pairs].take(neighbour_indices, axis=1).astype("float32").swapaxes(0, 1)
        gradients = (after - before) / 2 * mask[:, None]
        jacobians = (gradients[:, :, None] * COARSE_GRID).reshape(len(pairs), 6, len(COARSE_INDICES))
        hessians = jacobians @ jacobians.mT + DETAIL_SCALE**2 * np.eye(6, dtype="float32")
        steps = np.linalg.solve(hessians, jacobians @ residuals[..., None]).reshape(-1, 2, 3)
        transforms = transforms - transforms[..., :2] @ steps
    scales = np.linalg.svd(transforms[..., :2], compute_uv=False)
    is_plausible = (scales[:, 0] <= MAX_SCALE) & (scales[:, 1] >= 1 / MAX_SCALE)
    return pairs[is_plausible], transforms[is_plausible]


def compute_aligned_similarity(first: np.ndarray, second: np.ndarray, transforms: np.ndarray) -> np.ndarray:
    """Return the correlation of fine detail between the thumbnails `first` and `second` under `transforms`."""
    # Resample the more magnified thumbnail onto the other, which lacks its finest detail.
    is_swapped = (np.abs(np.linalg.det(transforms[..., :2])) < 1)[:, None, None]
    first, second = np.where(is_swapped, second, first), np.where(is_swapped, first, second)
    inverses = np.linalg.inv(transforms[..., :2])
    inverses = np.concatenate([inverses, -inverses @ transforms[..., 2:]], axis=2)
    points = np.where(is_swapped, inverses, transforms) @ PIXEL_GRID
    mask = is_in_disc(points) & IN_DISC & ~find_padding(first).reshape(-1, len(IN_DISC))
    mask &= sample_bilinear(find_padding(second), points) < 0.5
    warped = sample_bilinear(inpaint_padding(second), points).reshape(first.shape)
    images = inpaint_padding(first).astype("float32"), warped
    return compute_cosines(*(compute_fine_detail(image).reshape(mask.shape) * mask for image in images))


def compute_coarse_similarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the correlation of coarse detail between the registered thumbnails `first` and `second`."""
    details = (compute_coarse_detail(inpaint_padding(images)).reshape(-1, len(IN_DISC)) for images in (first, second))
    return compute_cosines(*(detail[:, IN_DISC].astype("float32") for detail in details))


def find_padding(thumbnails: np.ndarray) -> np.ndarray:
    """Return a mask of the black regions near the border of `thumbnails`, dilated by about two pixels."""
    is_outer = np.hypot(*PIXEL_GRID[:2]).reshape(thumbnails.shape[1:]) > MIN_PADDING_RADIUS
    is_padding = (thumbnails < MAX_PADDING_LEVEL) & is_outer
    # Padding narrower than a pixel only darkens the outermost pixels, here by over a third.
    inner_neighbours = np.pad(thumbnails[:, 1:-1, 1:-1], [(0, 0), (1, 1), (1, 1)], "edge")
    is_padding |= thumbnails < inner_neighbours - inner_neighbours // 3
    padded = np.flatnonzero(is_padding.any(axis=(1, 2)))
    is_padding[padded] = blur_images(is_padding[padded].astype("float32"), 1) > 0.02
    return is_padding


def inpaint_padding(thumbnails: np.ndarray) -> np.ndarray:
    """Return `thumbnails` with their padding replaced by an extrapolation of its surroundings.

    The edge of a rotation's fill or of a dermatoscope's vignette would otherwise outweigh the detail near it.
    """
    is_padding, inpainted = find_padding(thumbnails), thumbnails.copy()
    padded = np.flatnonzero(is_padding.any(axis=(1, 2)))
    images, weights = thumbnails[padded], ~is_padding[padded] + np.float32(1e-6)
    extrapolated = np.rint(blur_images(images * weights, 1.5) / blur_images(weights, 1.5))
    inpainted[padded] = np.where(is_padding[padded], extrapolated, images)
    return inpainted
