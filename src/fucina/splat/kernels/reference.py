"""The step in plain float64 NumPy. It shares no code, and no trick, with the kernels.

It has no tiles, inverts each covariance, runs the backward pass back to front, and differentiates
the projection by complex steps. Splats are tables of [splats, 59]: mean, log scales, quaternion,
opacity logit, then the harmonics by degree and colour.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from fucina.device.buffer import Array
from fucina.splat.camera import Camera


def rotations(quats: Array) -> Array:
    """Return [N, 3, 3] for quaternions of any length."""
    w, x, y, z = (quats / np.sqrt((quats**2).sum(axis=1, keepdims=True))).T
    rows = [
        [w * w + x * x - y * y - z * z, 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), w * w - x * x + y * y - z * z, 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), w * w - x * x - y * y + z * z],
    ]
    return np.array(rows).transpose(2, 0, 1)


def harmonics(directions: Array) -> Array:
    """Return [N, 16], from Legendre's polynomials and with the Condon–Shortley phase."""
    x, y, z = directions.T
    cosines, sines = [np.ones_like(x)], [np.zeros_like(x)]  # The parts of (x + iy)^m.
    for _ in range(3):
        cosine, sine = cosines[-1], sines[-1]
        cosines.append(x * cosine - y * sine)
        sines.append(x * sine + y * cosine)
    columns = []
    for degree in range(4):
        for order in range(-degree, degree + 1):
            m = abs(order)
            ratio = math.factorial(degree - m) / math.factorial(degree + m)
            norm = math.sqrt((2 if m else 1) * (2 * degree + 1) / (4 * math.pi) * ratio)
            legendre = _legendre(degree, m)(z)
            columns.append((-1) ** m * norm * legendre * (sines if order < 0 else cosines)[m])
    return np.stack(columns, axis=1)


@cache
def _legendre(degree: int, derivative: int) -> np.polynomial.Legendre:
    return np.polynomial.Legendre.basis(degree).deriv(derivative)


def project(table: Array, camera: Camera, antialias: bool = False) -> tuple[Array, Array]:
    """Return depths, and [N, 9]: centre, inverse covariance (xx, xy, yy), opacity and colour."""
    linear, focal = camera.world_to_camera[:3, :3], np.array([camera.fx, camera.fy])
    size, principal = np.array([camera.width, camera.height]), np.array([camera.cx, camera.cy])
    local = table[:, :3] @ linear.T + camera.world_to_camera[:3, 3]
    depths = local[:, 2:]
    centres = focal * local[:, :2] / depths + principal
    held = np.where(centres.real < -0.15 * size, -0.15 * size, centres)
    held = np.where(centres.real > 1.15 * size, 1.15 * size, held)
    jacobians = np.zeros((len(table), 2, 3), table.dtype)
    jacobians[:, [0, 1], [0, 1]] = focal / depths
    jacobians[:, :, 2] = (principal - held) / depths
    factors = jacobians @ linear @ rotations(table[:, 6:10]) * np.exp(table[:, None, 3:6])
    covariances = factors @ factors.transpose(0, 2, 1)
    conics = np.linalg.inv(covariances + 0.3 * np.eye(2))

    offsets = table[:, :3] - camera.eye
    basis = harmonics(offsets / np.sqrt((offsets**2).sum(axis=1, keepdims=True)))
    colours = 0.5 + (basis[:, :, None] * table[:, 11:].reshape(-1, 16, 3)).sum(axis=1)
    opacities = 1 / (1 + np.exp(-table[:, 10]))
    if antialias:
        (a, b), (c, d) = (covariances @ conics).transpose(1, 2, 0)
        opacities = opacities * np.sqrt(a * d - b * c)
    flat = [centres, conics[:, [0, 0, 1], [0, 1, 1]], opacities, colours * (colours.real > 0)]
    return depths[:, 0].real, np.column_stack(flat)


class _Layer(NamedTuple):
    splat: int
    alpha: Array
    """[height, width]: zero where the splat is skipped or the pixel has ended."""
    transmittance: Array


class Picture:
    """A render, with what its backward pass needs. Its cost is splats times pixels."""

    def __init__(self, table: Array, camera: Camera, antialias: bool = False) -> None:
        self._table, self._camera, self._antialias = table.astype(np.float64), camera, antialias
        self.depths, self._flat = project(self._table, camera, antialias)
        self._y, self._x = np.mgrid[: camera.height, : camera.width] + 0.5
        self.image = np.zeros((camera.height, camera.width, 4))
        self._layers = []
        transmittance, going = np.ones_like(self._x), np.ones_like(self._x, bool)
        for splat in np.argsort(self.depths, kind="stable").tolist():
            if self.depths[splat] > 0.01 and going.any():
                alpha = self.alpha(splat)
                going &= transmittance * (1 - alpha) > 1e-4
                if (alpha := alpha * going).any():
                    self._layers.append(_Layer(splat, alpha, transmittance))
                    self.image += (alpha * transmittance)[..., None] * self._rgba(splat)
                    transmittance = transmittance * (1 - alpha)

    def alpha(self, splat: int) -> Array:
        x, y, xx, xy, yy, opacity = self._flat[splat, :6]
        dx, dy = self._x - x, self._y - y
        alpha = opacity * np.exp(-(xx * dx * dx + 2 * xy * dx * dy + yy * dy * dy) / 2)
        return np.where(alpha < 1 / 255, 0, np.minimum(alpha, 0.999))

    def backward(self, grad_image: Array) -> tuple[Array, Array]:
        """Return the table's gradient for sum(image · grad_image), and each splat's score."""
        by_flat, scores = np.zeros_like(self._flat), np.zeros(len(self._flat))
        behind = np.zeros_like(self.image)  # The picture that the farther splats make alone.
        for splat, alpha, transmittance in reversed(self._layers):
            x, y, xx, xy, yy, opacity = self._flat[splat, :6]
            dx, dy = self._x - x, self._y - y
            contrast = self._rgba(splat) - behind
            by_power = transmittance * (contrast * grad_image).sum(axis=2) * alpha * (alpha < 0.999)
            by_x, by_y = by_power * (xx * dx + xy * dy), by_power * (xy * dx + yy * dy)
            factors = (-dx * dx / 2, -dx * dy, -dy * dy / 2, 1 / opacity)
            by_flat[splat, :2] = by_x.sum(), by_y.sum()
            by_flat[splat, 2:6] = [(by_power * factor).sum() for factor in factors]
            by_flat[splat, 6:] = np.tensordot(alpha * transmittance, grad_image[..., :3])
            pull = np.hypot(by_x * self._camera.width, by_y * self._camera.height)
            scores[splat] = (pull / np.maximum(self.image[..., 3], 1e-5)).sum()
            behind += alpha[..., None] * contrast

        gradient = np.zeros_like(self._table)
        for column, nudge in enumerate(1e-30j * np.eye(self._table.shape[1])):
            slopes = project(self._table + nudge, self._camera, self._antialias)[1].imag * 1e30
            gradient[:, column] = (slopes * by_flat).sum(axis=1)
        return gradient, scores

    def _rgba(self, splat: int) -> Array:
        return np.append(self._flat[splat, 6:], 1)


def _blur(picture: Array) -> Array:
    """A Gaussian window of 11 taps and σ 1.5 on [height, width, channels], with zeros outside."""
    taps = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))
    padded = np.pad(picture, ((5, 5), (5, 5), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (11, 11), axis=(0, 1))
    blurred: Array = np.einsum("hwcij,ij->hwc", windows, np.outer(taps, taps) / taps.sum() ** 2)
    return blurred


def ssim(x: Array, y: Array) -> tuple[Array, Array]:
    """Return the map of SSIM, and the gradient of its sum by `x`."""
    mean_x, mean_y = _blur(x), _blur(y)
    variances = _blur(x * x) - mean_x**2 + _blur(y * y) - mean_y**2 + 0.03**2
    squares = mean_x**2 + mean_y**2 + 0.01**2
    luminance = (2 * mean_x * mean_y + 0.01**2) / squares
    structure = (2 * (_blur(x * y) - mean_x * mean_y) + 0.03**2) / variances
    by_mean = structure * 2 * (mean_y - luminance * mean_x) / squares
    by_covariance, by_variance = 2 * luminance / variances, -luminance * structure / variances
    gradient = (
        _blur(by_mean - by_covariance * mean_y - 2 * by_variance * mean_x)
        + y * _blur(by_covariance)
        + 2 * x * _blur(by_variance)
    )
    return luminance * structure, gradient


class Loss:
    """Of a premultiplied `image` against a uint8 `target`, with the weights of a `STEP` record."""

    def __init__(self, image: Array, target: Array, step: Array) -> None:
        background, alpha = step["background"].astype(np.float64), target[..., 3:] / 255
        l1, structural, opacity = (float(step[f"{k}_weight"]) for k in ("l1", "ssim", "alpha"))
        x = image[..., :3] + (1 - image[..., 3:].astype(np.float64)) * background
        y = alpha * target[..., :3] / 255 + (1 - alpha) * background
        similarity, by_x = ssim(x, y)
        excess = np.dstack([x - y, image[..., 3:] - alpha])
        absolute = np.abs(excess).sum(axis=(0, 1))
        dissimilarity = np.append((1 - similarity).sum(axis=(0, 1)), 0)
        self.errors = np.column_stack([absolute, dissimilarity])
        """[4, 2], as the kernel has them for each patch."""
        self.value = float(absolute @ (l1, l1, l1, opacity) + structural * dissimilarity.sum())
        self.gradient = np.sign(excess) * (l1, l1, l1, opacity)
        """By the colours over the background, and by alpha apart from them."""
        self.gradient[..., :3] -= structural * by_x
        self.image_gradient = self.gradient.copy()
        self.image_gradient[..., 3] -= self.gradient[..., :3] @ background


class AdjustedLoss:
    """The same with a gain on each colour, and with the target's own pixels where not `kept`."""

    def __init__(
        self, image: Array, target: Array, step: Array, log_gains: Array, kept: Array
    ) -> None:
        factors = kept[..., None] * np.append(np.exp(log_gains.astype(np.float64)), 1)
        premultiplied = target / 255
        premultiplied[..., :3] *= premultiplied[..., 3:]
        self.adjusted = factors * image + ~kept[..., None] * premultiplied
        loss = Loss(self.adjusted, target, step)
        self.value, self.image_gradient = loss.value, factors * loss.image_gradient
        self.by_log_gains = (self.image_gradient * image).sum(axis=(0, 1))[:3]


def fit_exposure(exposure: Array, gradient: Array, visit: Array) -> tuple[Array, Array]:
    """Return the logarithms of the gains and the mean squares after a step of RMSProp."""
    squares = 0.9 * exposure["mean_squares"].astype(np.float64) + 0.1 * gradient**2
    move = float(visit["rate"]) * gradient / (np.sqrt(squares * float(visit["unbias"])) + 1e-15)
    return exposure["log_gains"] - move, squares


def adam(table: Array, moments: Array, gradient: Array, step: Array) -> tuple[Array, Array]:
    """Return the table and its moments after a step. All SH share the mean of their squares."""
    names = ("mean", "scale", "quat", "opacity", "colour", "harmonics")
    rates = np.repeat([float(step[f"{name}_rate"]) for name in names], (3, 3, 4, 1, 3, 45))
    squares = np.column_stack([gradient[:, :11] ** 2, (gradient[:, 11:] ** 2).mean(axis=1)])
    first = 0.9 * moments[:, :59] + 0.1 * gradient
    second = 0.999 * moments[:, 59:] + 0.001 * squares
    spread = np.sqrt(second * float(step["unbias_second"]))[:, np.minimum(np.arange(59), 11)]
    moved = table - rates * first * float(step["unbias_first"]) / (spread + 1e-15)
    return moved, np.column_stack([first, second])


def resample(table: Array, parents: Array, opacity_decay: float) -> Array:
    """Return the table after splitting each parent that is listed twice, and fading all."""
    new = table[parents].astype(np.float64)
    clear = 1 / (1 + np.exp(new[:, 10]))
    for elder in np.flatnonzero(parents[1:] == parents[:-1]).tolist():
        twins = slice(elder, elder + 2)
        sigmas = np.exp(new[elder, 3:6])
        shrunk = sigmas * (1 - (1 - 0.5**0.5) * (sigmas / sigmas.max()) ** 2)
        offset = rotations(new[twins, 6:10])[0] @ np.sqrt(sigmas**2 - shrunk**2)
        new[twins, :3] += np.outer((-1, 1), offset)
        new[twins, 3:6] = np.log(shrunk)
        clear[twins] **= 0.5**0.5
    new[:, 10] = np.log(np.maximum(1 - clear - opacity_decay, 1e-6) / (clear + opacity_decay))
    return new
