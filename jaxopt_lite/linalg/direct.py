"""Sparse factorisations on the host: by CHOLMOD if the extra `sparse` is installed, and else by SciPy's SuperLU."""

import contextlib
import functools
import importlib.util
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from jaxopt_lite.compiler.callback import call_host
from jaxopt_lite.linalg.indexing import narrow

# From right-hand sides, one to a row, to the solutions. They are NaN if the factorisation has failed.
Solve = Callable[[Any], Any]

# On the matrices of `bench/sparse.py`, SuperLU's wider defaults took up to twice as long.
_SUPERLU: dict[str, Any] = {"relax": 1, "panel_size": 1}
_ON_DIAGONAL = _SUPERLU | {"permc_spec": "NATURAL", "options": {"SymmetricMode": True}}

_lock = threading.Lock()
_last: dict[str, Any] = {}  # the one factor that is kept, for further right-hand sides and for its analysis


class Direct:
    """Factorises the matrices of one pattern, whose values come in the order of `rows` and `columns`."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, sources: np.ndarray, order: np.ndarray) -> None:
        """Each entry takes the value that `sources` names. They are eliminated in the given `order`."""
        places = np.argsort(order)
        self._order, self._places = order, places
        self._entries = narrow(sparse.csc_array((sources + 1, (places[rows], places[columns])), (len(order),) * 2))
        self._entries.data -= 1

    def factor(self, values: jax.Array) -> Callable[..., jax.Array]:
        """A `Solve`, which passes its keywords to that of `_factorise`."""
        return lambda right, **how: call_host(functools.partial(self._solve, **how), right, values, right)

    def _solve(self, values: np.ndarray, right: np.ndarray, **how: Any) -> np.ndarray:
        with _lock:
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

    def _factorise(self, values: np.ndarray) -> Solve | None:
        raise NotImplementedError


class LU(Direct):
    """For any square matrix whose rows have been scaled alike."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, order: np.ndarray | None, n: int) -> None:
        """An `order` is one for pivots on the diagonal, so they are kept there while that is safe."""
        super().__init__(rows, columns, np.arange(len(rows)), np.arange(n) if order is None else order)
        self._options = _SUPERLU if order is None else _ON_DIAGONAL | {"diag_pivot_thresh": 0.01}

    def _factorise(self, values: np.ndarray) -> Callable[..., np.ndarray]:
        factor = splu(self._matrix(values), **self._options)
        return lambda right, transposed=False: factor.solve(right.T, "T" if transposed else "N").T


class _SuperLU(Direct):
    def _factorise(self, values: np.ndarray) -> Solve | None:
        factor = splu(self._matrix(values), diag_pivot_thresh=0, **_ON_DIAGONAL)
        is_definite = (factor.perm_r == factor.perm_c).all() and (factor.U.diagonal() > 0).all()
        return (lambda right: factor.solve(right.T).T) if is_definite else None


class _Cholmod(Direct):
    def __init__(self, rows: np.ndarray, columns: np.ndarray, sources: np.ndarray, order: np.ndarray) -> None:
        places = np.argsort(order)
        lower = places[rows] >= places[columns]
        super().__init__(rows[lower], columns[lower], sources[lower], order)

    def _factorise(self, values: np.ndarray) -> Solve:
        import cvxopt.cholmod

        if "analysis" not in _last:
            matrix = cvxopt.spmatrix(values, *(axis.astype(int) for axis in self._entries.tocoo().coords))
            _last["analysis"] = matrix, cvxopt.cholmod.symbolic(matrix, cvxopt.matrix(np.arange(len(self._order))))
        matrix, factor = _last["analysis"]
        matrix.V = cvxopt.matrix(values)
        cvxopt.cholmod.numeric(matrix, factor)

        def solve(right: np.ndarray) -> np.ndarray:
            cvxopt.cholmod.solve(factor, columns := cvxopt.matrix(right.T))
            return np.asarray(columns).T

        return solve


def cholesky(rows: np.ndarray, columns: np.ndarray, sources: np.ndarray, order: np.ndarray) -> Direct:
    """For a symmetric matrix, given whole. The factorisation fails unless it is positive definite."""
    return (_Cholmod if importlib.util.find_spec("cvxopt") else _SuperLU)(rows, columns, sources, order)
