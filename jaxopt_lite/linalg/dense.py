"""Dense linear algebra that is quick on the few parameters of a typical fit."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lite.compiler.platform import on_cpu

# Below these sizes XLA's own loops beat a library call, and let it compile the whole solver as one kernel.
_SMALL_MATRIX = 16
_SMALL_PRODUCT = 8192


def identity(n: int, dtype: Any) -> Any:
    """A small one is a constant, which is one kernel fewer to compile."""
    return np.eye(n, dtype=dtype) if n <= _SMALL_MATRIX + 1 else jnp.eye(n, dtype=dtype)


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b` at full precision. A GPU would otherwise round float32 inputs to TF32."""
    # Asking for it where it changes nothing makes a CPU's matrix-vector product up to ten times as slow.
    if jnp.result_type(a, b) == jnp.float64:
        return a @ b
    return lax.platform_dependent(a, b, cpu=jnp.matmul, default=partial(jnp.matmul, precision=lax.Precision.HIGHEST))


def inner(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(a * b)


def matvec(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    if matrix.size <= _SMALL_PRODUCT:
        return jnp.sum(matrix * vector, axis=1)
    return matmul(matrix, vector)


def vecmat(vector: jax.Array, matrix: jax.Array) -> jax.Array:
    if matrix.size <= _SMALL_PRODUCT:
        return jnp.sum(vector[:, None] * matrix, axis=0)
    return matmul(vector, matrix)


def gram(rows: jax.Array) -> jax.Array:
    """`rows @ rows.T`."""
    if max(rows.shape) <= _SMALL_MATRIX:
        return jnp.sum(rows[:, None] * rows, axis=2)
    return matmul(rows, rows.T)


def norm(vector: jax.Array) -> jax.Array:
    return jnp.abs(vector).reshape(()) if vector.size == 1 else jnp.sqrt(inner(vector, vector))


def safe_norms(matrix: jax.Array) -> jax.Array:
    """The norm of each column, even where its squares would overflow or underflow."""
    largest = jnp.max(jnp.abs(matrix), axis=0)
    return largest * jnp.linalg.norm(matrix / nonzero(largest), axis=0)


def nonzero(divisor: jax.Array) -> jax.Array:
    """One in place of zero."""
    return jnp.where(divisor == 0, 1, divisor)


def cholesky_solve(matrix: jax.Array, right: jax.Array) -> jax.Array:
    """`L⁻¹ @ right`, where `matrix = L @ L.T`. Not finite unless the matrix is positive definite."""
    n = len(matrix)
    if n > _SMALL_MATRIX:
        return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(matrix), right, lower=True)
    index = np.arange(n, dtype=np.int32)[:, None]

    def eliminate(k: jax.Array, rows: jax.Array) -> jax.Array:
        row = lax.dynamic_slice_in_dim(rows, k, 1, 0, allow_negative_indices=False)
        column = lax.dynamic_slice_in_dim(rows, k, 1, 1, allow_negative_indices=False)
        shrink = lax.rsqrt(lax.dynamic_slice_in_dim(row, k, 1, 1, allow_negative_indices=False))
        row, column = row * shrink, column * shrink
        return jnp.where(index < k, rows, jnp.where(index == k, row, rows - column * row))

    table = jnp.concatenate([matrix, right], axis=1)
    return lax.fori_loop(np.int32(0), np.int32(n), eliminate, table, unroll=not on_cpu())[:, n:]


def cholesky_solver(n: int) -> tuple[Callable[..., jax.Array], Callable[..., jax.Array]]:
    """For several right sides in turn: the way to factorise a matrix, and to solve with what that gives."""
    if n > _SMALL_MATRIX:
        return jnp.linalg.cholesky, lambda lower, right: jax.scipy.linalg.cho_solve((lower, True), right)
    return lambda a: cholesky_solve(a, identity(n, a.dtype)), lambda root, right: vecmat(matvec(root, right), root)


def inverse_roots(blocks: jax.Array) -> jax.Array:
    """L⁻¹ for each of many small matrices L @ L.T. They come last in memory meanwhile, so that XLA uses vectors."""
    eye = identity(blocks.shape[1], blocks.dtype)
    return jax.vmap(lambda block: cholesky_solve(block, eye))(blocks)


class DenseSquare(NamedTuple):
    """The Jacobian of as many equations as unknowns."""

    matrix: jax.Array

    def terms(self, sizes: jax.Array) -> jax.Array:
        """How large the terms of each equation are, for unknowns of these sizes."""
        return matvec(jnp.abs(self.matrix), sizes)

    def solve(self, right: jax.Array, sizes: jax.Array) -> jax.Array:
        """Pivoting on rows divided by `sizes`. Not finite if the matrix is exactly singular."""
        matrix = self.matrix
        return right / matrix[0] if len(matrix) == 1 else jnp.linalg.solve(matrix / sizes[:, None], right / sizes)


def noise_vector(like: jax.Array, seed: int | jax.Array) -> jax.Array:
    """Repeatable values between ½ and 1 in size, of either sign. `jax.random` costs more than a typical product."""
    bits = lax.iota(np.uint32, like.size) + jnp.uint32(seed + 1) * np.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):  # the finaliser of MurmurHash3
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    uniform = lax.bitcast_convert_type(bits, np.int32).astype(like.dtype) / 2.0**32
    return uniform + jnp.where(uniform < 0, -0.5, 0.5).astype(like.dtype)
