"""Constrained problems, against SLSQP and IPOPT."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lite as jl
from bench.constrained_peers import Derivatives, Outcome, ipopt, slsqp
from bench.cutest import Problem
from bench.timing import OURS, Row, race

QUADRATIC = {"hessian_constant": "yes", "jac_c_constant": "yes", "jac_d_constant": "yes"}


def hs71(least: Any = 25.0) -> Problem:
    """Hock and Schittkowski's problem 71, whose least product is 25."""

    def cost(x: jax.Array, least: jax.Array) -> jax.Array:
        return x[0] * x[3] * jnp.sum(x[:3]) + x[2]

    def constraints(x: jax.Array, least: jax.Array) -> jax.Array:
        return jnp.array([x @ x - 40, jnp.prod(x) - least])

    start, bounds = np.array([1.0, 5, 5, 1]), (np.ones(4), np.full(4, 5.0))
    return Problem("HS71", cost, constraints, np.array([0, np.inf]), start, bounds, np.nan, (least,))


def portfolio(count: int = 50) -> Problem:
    """The least variance at a given return, with no short sales and at most 10 % in one asset. In per cent."""
    rng = np.random.default_rng(0)
    exposures, returns = rng.normal(1, 1, (count, 5)), rng.uniform(2, 12, count)
    covariance = exposures @ exposures.T + np.diag(rng.uniform(4, 16, count))

    def cost(weights: jax.Array) -> jax.Array:
        return weights @ covariance @ weights

    def constraints(weights: jax.Array) -> jax.Array:
        return jnp.array([jnp.sum(weights) - 1, weights @ returns - 9])

    start, bounds = np.full(count, 1 / count), (np.zeros(count), np.full(count, 0.1))
    return Problem(f"A portfolio of {count} assets", cost, constraints, np.array([0, np.inf]), start, bounds, np.nan)


def control(size: int) -> Problem:
    """Van der Pol's oscillator brought to rest, with limits on the force and on the speed, by the trapezoid rule.

    Each node has a position, a speed and a force. The first two of these numbers are given.
    """
    nodes = (size + 2) // 3
    step = 10 / (nodes - 1)

    def course(x: jax.Array) -> jax.Array:
        return jnp.append(jnp.array([1.0, 0]), x).reshape(nodes, 3)

    def cost(x: jax.Array) -> jax.Array:
        return jnp.trapezoid(jnp.sum(course(x) ** 2, axis=1), dx=step)

    def defects(x: jax.Array) -> jax.Array:
        position, speed, force = course(x).T
        rates = jnp.stack([speed, (1 - position**2) * speed - position + force], axis=1)
        return jnp.ravel(jnp.diff(course(x)[:, :2], axis=0) - step * (rates[1:] + rates[:-1]) / 2)

    low, high = (np.tile(side, nodes)[2:] for side in ([-np.inf, -0.25, -1], [np.inf, np.inf, 1]))
    name = f"A control problem of {size:,} variables"
    return Problem(name, cost, defects, np.zeros(2 * nodes - 2), np.zeros(size), (low, high), np.nan)


def _outcome(result: jl.Result) -> Outcome:
    return Outcome(*map(np.asarray, (result.x, result.success, result.nit)))


def _row(job: str, calls: dict[str, Callable[[], Outcome]], cost: Callable[[np.ndarray], Any]) -> Row:
    """Every contender must succeed, with our cost and our parameters."""
    found: dict[str, Outcome] = {}

    def check(name: str, outcome: Outcome) -> None:
        found[name] = outcome
        assert np.all(outcome.success), f"{name} failed on {job}"
        np.testing.assert_allclose(cost(outcome.x), cost(found[OURS].x), 1e-6, err_msg=name)
        np.testing.assert_allclose(outcome.x, found[OURS].x, 0, 1e-4, err_msg=name)

    seconds = race(calls, check)
    steps = (f"{'ours' if name == OURS else name} {np.median(each.steps):g}" for name, each in found.items())
    return Row(job, seconds, "steps: " + ", ".join(steps))


def _single(problem: Problem, has_slsqp: bool = True, **options: Any) -> Row:
    """IPOPT runs with each of its two rules for the barrier, since either may be the quicker."""
    sparse = Derivatives(problem, sparse=True)
    calls = {
        OURS: lambda: _outcome(problem.solve()),
        **({"SLSQP": slsqp(Derivatives(problem))} if has_slsqp else {}),
        "IPOPT": ipopt(sparse, **options),
        "adaptive IPOPT": ipopt(sparse, mu_strategy="adaptive", **options),
    }
    return _row(problem.name, calls, lambda x: sparse.values(x)[0])


def _batch(count: int) -> Row:
    products, problem = np.linspace(20, 30, count), hs71()
    solve = slsqp(derivatives := Derivatives(problem))

    def one(least: float) -> Outcome:
        derivatives.args = (float(least),)
        return solve()

    def ours(least: jax.Array) -> jl.Result:
        return problem._replace(args=(least,)).solve()

    calls = {
        OURS: lambda: _outcome(jl.batch(ours, products)),
        "an SLSQP loop": lambda: Outcome(*map(np.array, zip(*map(one, products), strict=True))),
    }
    return _row(f"A batch of {count:,} like HS71", calls, lambda x: jax.vmap(problem.cost)(x, products))


def constrained() -> Iterator[Row]:
    yield _single(hs71())
    yield _single(portfolio(), **QUADRATIC)
    yield _single(control(100))
    # IPOPT's tolerance is absolute, and each node weighs little. At 1e-8 it ends 1e-3 from the answer, and we 1e-5.
    yield _single(control(10_000), has_slsqp=False, tol=1e-10)
    yield _batch(1000)
