"""What the quantiser's kernels must give, in plain float64."""

import numpy as np

from fucina.device.buffer import Array


def moments(inputs: Array, factors: Array) -> Array:
    scaled = inputs.astype(np.float64) * factors[:, None]
    products: Array = scaled.T @ scaled
    return products


def triangle(matrix: Array, order: Array) -> Array:
    """Return D on the diagonal and R above it, where RᵀDR is the reordered matrix."""
    upper = np.linalg.cholesky(matrix.astype(np.float64)[np.ix_(order, order)]).T
    roots = upper.diagonal()
    factored: Array = np.triu(upper / roots[:, None], 1) + np.diag(roots**2)
    return factored


def losses(weights: Array, rounded: Array, matrix: Array) -> Array:
    """Return each row's squared error in its product with inputs of these second moments."""
    errors = weights.astype(np.float64) - rounded
    totals: Array = ((errors @ matrix) * errors).sum(axis=1)
    return totals


def aims(weights: Array, rounded: Array, matrix: Array, order: Array) -> Array:
    """Return the value that each weight should be nearest to, after those later in `order`."""
    errors = (weights.astype(np.float64) - rounded)[:, order]
    aimed = weights.astype(np.float64)
    aimed[:, order] += errors @ np.triu(triangle(matrix, order), 1).T
    return aimed
