"""The matrices of Winograd's algorithm, which computes a square tile of a 3x3 convolution with fewer products.

For a filter g and a patch d, it is `output @ ((weights @ g @ weights.T) * (image @ d @ image.T)) @ output.T`.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from shark.runtime.tensors import Array

# By the tile's side. These points are exact in binary, and round several times less than the usual 1 and 2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
TILES = tuple(_POINTS)


class Transforms(NamedTuple):
    image: Array
    weights: Array
    output: Array


@functools.cache
def transforms(tile: int) -> Transforms:
    """Toom-Cook: evaluate at the points and at infinity, multiply, and interpolate."""
    points = np.array(_POINTS[tile], np.float64)

    def values_at_points(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    bases = [polynomial.polyfromroots(np.delete(points, place)) for place in range(len(points))]
    image = np.vstack([*(np.append(basis, 0) for basis in bases), polynomial.polyfromroots(points)])
    sizes = np.array([*map(polynomial.polyval, points, bases), 1.0])
    return Transforms(image, values_at_points(3) / sizes[:, None], values_at_points(tile).T)


def transform_filters(filters: Array, tile: int) -> Array:
    """From [3 * 3 * channels][n] to a matrix for each place in a patch."""
    both = np.kron(*[transforms(tile).weights] * 2)
    return (both @ filters.reshape(9, -1)).astype(np.float32).reshape(len(both), -1, filters.shape[-1])


def restore_filters(matrices: Array, tile: int) -> Array:
    """Undoes `transform_filters`, to f32's rounding."""
    inverse = np.linalg.pinv(np.kron(*[transforms(tile).weights] * 2))
    return (inverse @ matrices.reshape(len(matrices), -1)).astype(np.float32).reshape(1, -1, matrices.shape[-1])
