"""Sparse factorisations on the host: by CHOLMOD if the extra `sparse` is installed, and else by SciPy's SuperLU."""

import atexit
import contextlib
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from jaxopt_lite.compiler.callback import call_host, on_one_thread
from jaxopt_lite.linalg.indexing import narrow

# From right-hand sides, one to a row, to the solutions. They are NaN if the factorisation has failed.
Solve = Callable[[Any], Any]

# On the matrices of `bench/sparse.py`, SuperLU's wider defaults took up to twice as long.
_SUPERLU: dict[str, Any] = {"relax": 1, "panel_size": 1}
_ON_DIAGONAL = _SUPERLU | {"permc_spec": "NATURAL", "options": {"SymmetricMode": True}}

_last: dict[str, Any] = {}  # the one factor that is kept, for further right-hand sides and for its analysis
atexit.register(lambda: _last and on_one_thread(_last.clear))  # or SciPy fails the exit, freeing it on the main thread


class Direct:
    """Factorises the matrices of one pattern, whose values come in the order of `rows` and `columns`."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, sources: np.ndarray, order: np.ndarray) -> None:
        """Each entry takes the value that `sources` names. They are eliminated in the given `order`."""
        places = np.argsort(order)
        self._order, self._places = order, places
        self._entries = narrow(sparse.csc_array((sources + 1, (places[rows], places[columns])), (len(order),) * 2))
        self._entries.data -= 1

    def factor(self, values: jax.Array, **how: Any) -> Solve:
        """The keywords go to what `_factorise` returns."""
        # SciPy frees a factor only on the thread that made it, and XLA calls back from any.
        return lambda right: call_host(
            lambda *a: on_one_thread(functools.partial(self._solve, *a, **how)), right, values, right
        )

    def _solve(self, values: np.ndarray, right: np.ndarray, **how: Any) -> np.ndarray:
        if _last.get("owner") is not self:
            _last.clear()
        if not np.array_equal(_last.get("values", ()), values):
            _last.update(owner=self, values=(), solve=None)
            with contextlib.suppress(RuntimeError, ArithmeticError):  # a zero pivot
                if np.isfinite(values).all():
                    _last["solve"] = self._factorise(values[self._entries.data].astype(float, copy=False))
            _last["values"] = values.copy()
        if _last["solve"] is None:
            return np.full_like(right, np.nan)
        return _last["solve"](right[:, self._order].astype(float), **how)[:, self._places].astype(right.dtype)

    def _matrix(self, values: np.ndarray) -> sparse.csc_array:
        return sparse.csc_array((values, self._entries.indices, self._entries.indptr), self._entries.shape)

    def _factorise(self, values: np.ndarray) -> Callable[..., np.ndarray]:
        raise NotImplementedError


class LU(Direct):
    """For any square matrix whose rows have been scaled alike."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, order: np.ndarray | None, n: int) -> None:
        """An `order` is one for pivots on the diagonal, so they are kept there while that is safe."""
        super().__init__(rows, columns, np.arange(len(rows)), np.arange(n) if order is None else order)
        self._options = _SUPERLU if order is None else _ON_DIAGONAL | {"diag_pivot_thresh": 0.01}

    def _factorise(self, values: np.ndarray) -> Callable[..., np.ndarray]:
        factor = splu(self._matrix(values), **self._options)
        return lambda right, transposed: factor.solve(right.T, "T" if transposed else "N").T


class _SuperLU(Direct):
    def _factorise(self, values: np.ndarray) -> Callable[..., np.ndarray]:
        factor = splu(self._matrix(values), diag_pivot_thresh=0, **_ON_DIAGONAL)
        # Reading the pivots copies the factor, which takes half as long as finding it.
        is_definite = functools.cache(lambda: (factor.perm_r == factor.perm_c).all() and factor.U.diagonal().min() > 0)
        return lambda right, is_gram: factor.solve(right.T).T if is_gram or is_definite() else right * np.nan


class _Cholmod(Direct):
    def __init__(self, rows: np.ndarray, columns: np.ndarray, sources: np.ndarray, order: np.ndarray) -> None:
        places = np.argsort(order)
        lower = places[rows] >= places[columns]
        super().__init__(rows[lower], columns[lower], sources[lower], order)

    def _factorise(self, values: np.ndarray) -> Callable[..., np.ndarray]:
        import cvxopt.cholmod

        if "analysis" not in _last:
            matrix = cvxopt.spmatrix(values, *(axis.astype(int) for axis in self._entries.tocoo().coords))
            _last["analysis"] = matrix, cvxopt.cholmod.symbolic(matrix, cvxopt.matrix(np.arange(len(self._order))))
        matrix, factor = _last["analysis"]
        matrix.V = cvxopt.matrix(values)
        cvxopt.cholmod.numeric(matrix, factor)

        def solve(right: np.ndarray, is_gram: bool) -> np.ndarray:
            cvxopt.cholmod.solve(factor, columns := cvxopt.matrix(right.T))
            return np.asarray(columns).T

        return solve


def cholesky(rows: np.ndarray, columns: np.ndarray, sources: np.ndarray, order: np.ndarray) -> Direct:
    """For a symmetric matrix, given whole. The factorisation fails unless that is positive definite, or `is_gram`."""
    return (_Cholmod if importlib.util.find_spec("cvxopt") else _SuperLU)(rows, columns, sources, order)
