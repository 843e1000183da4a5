"""SLSQP and IPOPT, with compiled derivatives. Each function prepares one for a problem, and returns the call to time.

IPOPT is the build that CasADi bundles, with MUMPS. CasADi only passes the calls on, and differentiates nothing.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import casadi
import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse

from bench.cutest import Problem
from jaxopt_lite.compiler.cpu import outermost_jit
from jaxopt_lite.linalg.colouring import colour

MOST_STEPS = 3000  # IPOPT's default
TOLERANCE = 1e-8  # ours, and IPOPT's default. With less, SLSQP often reaches the answer and then reports a failure


class Outcome(NamedTuple):
    x: np.ndarray
    success: bool
    steps: int


class Derivatives:
    """A problem's functions, compiled once. Cost and constraints share a call, as do their derivatives.

    Matrices come as their entries, column by column: with `sparse`, only those that are not zero at a random point.
    They are compiled as ours are. Where nothing is timed, `hastily` saves minutes on some of CUTEst's problems.
    """

    def __init__(self, problem: Problem, sparse: bool = False, hastily: bool = False) -> None:
        self._jit = partial(outermost_jit, hastily=hastily)
        self.problem, self.sparse, self.args = problem, sparse, problem.args
        self.pattern, jacobian = self._entries(problem.constraints, len(problem.upper), problem.args)
        self.values = self._remembered(self._both)
        self.slopes = self._remembered(
            lambda x, *args: jnp.append(jax.grad(problem.cost)(x, *args), jacobian(x, *args))
        )

    @cached_property
    def hessian(self) -> tuple[Any, Callable[..., jax.Array]]:
        """The upper triangle of the Lagrangian's: its pattern, and its entries from x, the weights and `args`."""
        gradient = jax.grad(lambda x, weights, *args: weights @ self._both(x, *args))
        weights = np.random.default_rng(0).normal(size=1 + len(self.problem.upper))
        pattern, entries = self._entries(gradient, len(self.problem.start), (weights, *self.args), scipy.sparse.triu)
        return pattern, self._jit(entries)

    def dense_slopes(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the Jacobian, if these are not `sparse`."""
        slopes = self.slopes(x)
        return slopes[: x.size], slopes[x.size :].reshape(x.size, -1).T

    def _both(self, x: jax.Array, *args: Any) -> jax.Array:
        return jnp.append(self.problem.cost(x, *args), self.problem.constraints(x, *args))

    def _remembered(self, function: Callable[..., jax.Array]) -> Callable[[np.ndarray], np.ndarray]:
        compiled, last = self._jit(function), [None, None, None]

        def call(x: np.ndarray) -> np.ndarray:
            if (key := x.tobytes()) != last[0] or self.args is not last[1]:
                last[:] = key, self.args, np.array(compiled(x, *self.args))
            return last[2]

        return call

    def _entries(self, function: Any, height: int, args: Any, part: Any = lambda whole: whole) -> tuple[Any, Any]:
        """The pattern of a part of a Jacobian, and a function for its entries. Columns of one colour share a pass."""
        width = len(self.problem.start)

        def products(directions: Any, x: Any, *args: Any) -> jax.Array:
            return jax.vmap(lambda v: jax.jvp(lambda x: function(x, *args), (x,), (v,))[1])(directions)

        if self.sparse:
            x, probe = np.random.default_rng(0).normal(self.problem.start), self._jit(products)
            blocks = (probe(np.eye(min(500, width - k), width, k), x, *args) for k in range(0, width, 500))
            whole = scipy.sparse.vstack([scipy.sparse.csr_array(np.asarray(block) != 0) for block in blocks]).T
            colours = colour(whole, None, width)
        else:
            whole, colours = np.ones((height, width), bool), np.arange(width)
        pattern = scipy.sparse.csc_array(part(whole)).sorted_indices()
        rows, columns = pattern.tocoo().coords
        seeds = np.equal.outer(np.arange(colours.max() + 1), colours).astype(float)
        return pattern, lambda x, *args: products(seeds, x, *args)[colours[columns], rows]


def slsqp(derivatives: Derivatives) -> Callable[..., Outcome]:
    """It takes dense derivatives. The call may give another start and other bounds, as may IPOPT's."""
    problem, values, slopes = derivatives.problem, derivatives.values, derivatives.dense_slopes
    constraints = [
        {"type": kind, "fun": lambda x, rows=rows: values(x)[1:][rows], "jac": lambda x, rows=rows: slopes(x)[1][rows]}
        for kind, chosen in (("eq", problem.upper == 0), ("ineq", problem.upper > 0))
        if len(rows := np.flatnonzero(chosen))
    ]

    def solve(start: np.ndarray = problem.start, bounds: Any = problem.bounds) -> Outcome:
        result = scipy.optimize.minimize(
            lambda x: values(x)[0],
            start,
            method="SLSQP",
            jac=lambda x: slopes(x)[0],
            bounds=scipy.optimize.Bounds(*bounds),
            constraints=constraints,
            options={"ftol": TOLERANCE, "maxiter": MOST_STEPS},
        )
        return Outcome(result.x, bool(result.success), int(result.get("nit", 0)))

    return solve


class _Callback(casadi.Callback):
    """A function of flat arrays, which reads and writes CasADi's own memory: its quickest way to call Python."""

    def __init__(self, name: str, sizes: list[int], outputs: list[Any], function: Callable[..., Any]) -> None:
        super().__init__()
        self.sizes, self.outputs, self.function = sizes, outputs, function
        self.construct(name, {})

    def get_n_in(self) -> int:
        return len(self.sizes)

    def get_n_out(self) -> int:
        return len(self.outputs)

    def get_sparsity_in(self, index: int) -> Any:
        return casadi.Sparsity.dense(self.sizes[index])

    def get_sparsity_out(self, index: int) -> Any:
        if isinstance(output := self.outputs[index], int):
            return casadi.Sparsity.dense(output)
        return casadi.Sparsity(*output.shape, output.indptr.tolist(), output.indices.tolist())

    def has_eval_buffer(self) -> bool:
        return True

    def eval_buffer(self, inputs: Any, outputs: Any) -> int:
        arrays = [np.frombuffer(memory) for memory in inputs if memory]
        for index, memory in enumerate(outputs):
            if memory:  # or that output is not wanted
                np.frombuffer(memory)[:] = self.function(index, *arrays)
        return 0


def ipopt(derivatives: Derivatives, **options: Any) -> Callable[..., Outcome]:
    """With the exact Hessian. `options` are IPOPT's own."""
    problem, values, slopes = derivatives.problem, derivatives.values, derivatives.slopes
    (pattern, hessian), (m, n) = derivatives.hessian, derivatives.pattern.shape
    cost = _Callback("cost", [n], [1], lambda _, x: values(x)[0])
    constraints = _Callback("constraints", [n], [m], lambda _, x: values(x)[1:])
    # Each has an input for parameters, which is empty. The first two return the value before the derivative.
    callbacks = {
        "grad_f": ([n, 0], [1, n], lambda index, x: slopes(x)[:n] if index else values(x)[0]),
        "jac_g": ([n, 0], [m, derivatives.pattern], lambda index, x: slopes(x)[n:] if index else values(x)[1:]),
        "hess_lag": ([n, 0, 1, m], [pattern], lambda _, x, *y: hessian(x, np.concatenate(y), *derivatives.args)),
    }
    given = {name: _Callback(name, *parts) for name, parts in callbacks.items()}
    accuracy = {"tol": TOLERANCE, "constr_viol_tol": TOLERANCE, "max_iter": MOST_STEPS}
    quiet = {"print_time": False, "show_eval_warnings": False, "no_nlp_grad": True, "calc_lam_p": False}
    settings = given | quiet | {"ipopt": accuracy | {"print_level": 0, "sb": "yes"} | options}
    x = casadi.MX.sym("x", n)
    solver = casadi.nlpsol("ipopt", "ipopt", {"x": x, "f": cost(x), "g": constraints(x)}, settings)
    solver.callbacks = cost, constraints, given  # CasADi does not keep them alive
    first, low, high, upper = map(casadi.DM, (problem.start, *problem.bounds, problem.upper))

    def solve(start: Any = first, bounds: Any = (low, high)) -> Outcome:
        found = solver(x0=start, lbx=bounds[0], ubx=bounds[1], lbg=0, ubg=upper)
        stats = solver.stats()
        return Outcome(found["x"].full().ravel(), stats["success"], stats["iter_count"])

    return solve
