"""The deterministic solvers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.program import Program
from jaxopt_lite.compiler.settings import standard_modes
from jaxopt_lite.compiler.tracing import call_given, stage
from jaxopt_lite.compiler.user import call_user
from jaxopt_lite.controls import run
from jaxopt_lite.fitting.scipy_options import apart, is_jacobian, translate
from jaxopt_lite.inputs import restoring
from jaxopt_lite.inputs.bounds import as_problem, require_inside
from jaxopt_lite.inputs.constraints import as_constraints, as_sides, call_constraint, calls_of
from jaxopt_lite.inputs.l1 import Split, as_split
from jaxopt_lite.inputs.options import Controls, as_cost, as_loss, as_mode, without_aux
from jaxopt_lite.inputs.pytrees import as_start
from jaxopt_lite.inputs.variables import Variables, jac_through, through
from jaxopt_lite.methods import resolve
from jaxopt_lite.methods.bracket import Chandrupatla
from jaxopt_lite.methods.descent import Descent
from jaxopt_lite.methods.interior_point import InteriorPoint
from jaxopt_lite.methods.newton import Newton
from jaxopt_lite.methods.transformation import Transformation, is_transformation
from jaxopt_lite.methods.trust_region import TrustRegion
from jaxopt_lite.problems.box import Box
from jaxopt_lite.problems.constrained import Constrained
from jaxopt_lite.problems.equations import Equations
from jaxopt_lite.problems.objective import Objective
from jaxopt_lite.problems.residuals import Residuals
from jaxopt_lite.problems.sparsity import with_sparsity
from jaxopt_lite.result import Result
from jaxopt_lite.runtime.loop import Solution

Presenter = Callable[[Solution], Result]


@standard_modes
def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    method: Any = None,
    bounds: Any = None,
    constraints: Any = None,
    fixed: Any = None,
    l1: Any = None,
    has_aux: bool = False,
    tol: float | None = None,
    maxiter: int | None = None,
    jac: str | bool | Callable[..., Any] | None = "auto",
    history: bool = False,
    progress: bool = False,
    callback: Callable[[Result], Any] | None = None,
    **scipy_options: Any,
) -> Result:
    """Find a local minimum of a scalar function.

    Args:
        fun: The cost `fun(x, *args)`. One that JAX cannot trace runs on the host, with finite differences.
        x0: The start: a number, a list of numbers, an array or any pytree, real or complex. Its dtype sets the
            precision. Of an Equinox or Flax model, the weights are solved for and the rest rides along.
        args: Further arguments of `fun`.
        method: `"lbfgs"`, which is the default, `"bfgs"`, `"newton"` or `"gd"`, an object that configures one, or an
            optax transformation. With constraints it is `"interior-point"`.
        bounds: A `Bounds`, a `(low, high)` pair for each parameter, or a dict of pairs by name. A start outside is
            moved onto them.
        constraints: A `Constraint` or one of SciPy's, or a list or a dict of them. The start need not meet them.
        fixed: What to hold at its start: a boolean mask in the structure of `x0`, with True or False in place of
            any part. Of a dict, give only the keys that you need, or a list of those to hold whole.
        l1: Adds `sum(l1 * abs(x))` to the cost, and gives exact zeros. One weight for all, or the structure of `x0`.
            What a dict leaves out is not penalised.
        has_aux: Whether `fun` returns a pair, of which the second is any pytree of arrays, for `result.aux`.
        tol: The relative accuracy to reach: 1e-8 in float64 and 1e-5 in float32. 0 runs all of `maxiter`.
        maxiter: The most iterations to make: 1,000 for Newton and the interior point, and otherwise 10,000.
        jac: How to differentiate: `"auto"`, `"forward"`, `"reverse"` or `"finite"`. SciPy's `"2-point"`,
            `"3-point"`, `"cs"`, None and False mean `"auto"`, which is exact where it can be. A function
            `jac(x, *args)` is used if JAX cannot trace `fun`. True says that `fun` returns its gradient too.
        history: Whether to record each iterate and its cost in `result.history`.
        progress: Whether to show a progress bar. It needs tqdm.
        callback: Called with the result so far after each iteration. A true return value stops the solve.
        scipy_options: SciPy's limits set `maxiter`, and those that tune its methods change nothing.

    Examples:
        >>> import jaxopt_lite as jl
        >>> result = jl.minimize(lambda p: (p[0] - 1) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2, [-1.2, 1])
        >>> print(result.success, result.x.round(6))
        True [1. 1.]
    """
    constraints = None if constraints is None else as_constraints(constraints)
    is_constrained = constraints is not None and bool(jax.tree.leaves(constraints))
    method, maxiter = translate("minimize", method, maxiter, scipy_options, is_constrained)
    fun, jac = apart(fun, jac)
    x0, args, box, variables = as_problem(x0, args, bounds, fixed, pairs=True)
    call, split = as_call(variables, has_aux, fun, args), None if l1 is None else as_split(l1, x0, variables)
    start, limits = (x0, box) if split is None else split.halves(x0, box)
    controls = Controls(tol, maxiter, history, progress, callback)
    if is_constrained or method in ("interior-point", InteriorPoint()):
        calls, structure = calls_of(constraints or [])
        function = stage(_call_constrained, start, split, call, [through(variables, *each) for each in calls])
        sides = as_sides(constraints, function.output[1], jnp.result_type(*jax.tree.leaves(x0)))
        problem: Objective = Constrained(function, start, limits, as_mode(jac), sides).planned()
        method = resolve(method, InteriorPoint)
        present: Presenter = partial(_with_multipliers, _presenter(function, box, variables, jac), structure)
    else:
        function = stage(call_cost, x0, *call) if split is None else stage(_call_penalised, start, split, *call)
        problem = Objective(function, start, limits, as_mode(jac))
        method = Transformation.of(method, problem) if is_transformation(method) else resolve(method, Descent)
        problem = with_sparsity(problem) if isinstance(method, Newton) else problem
        present = _presenter(function, box, variables, jac)
    if split is not None:
        present = _then(present, restoring.joined, stage(call_cost, x0, *call), split)
    return run(problem, method, _for_user(present, x0, variables, has_aux, fun, args), controls)


@standard_modes
def least_squares(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    method: Any = "lm",
    bounds: Any = None,
    fixed: Any = None,
    loss: str = "linear",
    f_scale: float = 1.0,
    loss_axis: int | None = None,
    has_aux: bool = False,
    tol: float | None = None,
    maxiter: int | None = None,
    jac: str | bool | Callable[..., Any] | None = "auto",
    history: bool = False,
    progress: bool = False,
    callback: Callable[[Result], Any] | None = None,
    **scipy_options: Any,
) -> Result:
    """Find a local minimum of half the sum of squared residuals.

    Args:
        fun: The residuals `fun(x, *args)`: an array or any pytree.
        method: `"lm"` (Levenberg-Marquardt) or `"gauss-newton"`, or the method's object.
        bounds: A `Bounds`, `(lower, upper)`, or a dict of pairs by name. The start must lie within them.
        loss: `"linear"`, or a robust one: `"soft_l1"`, `"huber"`, `"cauchy"` or `"arctan"`, as SciPy defines them.
        f_scale: The size of residual at which a robust loss starts to discount it.
        loss_axis: The axis along which the residuals of one observation lie, such as the two of a pixel. A robust
            loss then acts on their norm, in each array that `fun` returns.
        maxiter: The most iterations to make: 2,000 by default.

    The other arguments are those of `minimize`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxopt_lite as jl
        >>> x, y = jnp.array([0, 1, 2, 3]), jnp.array([1, 3, 2, 6])
        >>> print(jl.least_squares(lambda p: p[0] + p[1] * x - y, [0, 0]).x)
        [0.9 1.4]
    """
    method, maxiter = translate("least_squares", method, maxiter, scipy_options)
    if is_jacobian(args, fun):
        args, jac = (), args
    x0, args, box, variables = as_problem(x0, args, bounds, fixed)
    require_inside(box, x0, "x0")
    function = stage(call_residuals, x0, *as_call(variables, has_aux, fun, args))
    problem = Residuals(function, x0, box, as_mode(jac), as_loss(loss, f_scale, loss_axis, function.output))
    problem, method = with_sparsity(problem), resolve(method, TrustRegion)
    present = _for_user(_presenter(function, box, variables, jac), x0, variables, has_aux, fun, args)
    return run(problem, method, present, Controls(tol, maxiter, history, progress, callback))


@standard_modes
def root(
    fun: Callable[..., Any],
    x0: Any = None,
    args: Any = (),
    *,
    method: Any = "newton",
    bracket: Any = None,
    has_aux: bool = False,
    tol: float | None = None,
    maxiter: int | None = None,
    jac: str | bool | Callable[..., Any] | None = "auto",
    history: bool = False,
    progress: bool = False,
    callback: Callable[[Result], Any] | None = None,
    **scipy_options: Any,
) -> Result:
    """Solve `fun(x, *args) = 0`.

    Args:
        fun: The equations: a number, an array or any pytree.
        method: `"newton"`, or `"lm"` or `"gauss-newton"`, which also take more or fewer equations than unknowns.
        bracket: For one unknown, in place of `x0` and `method`: two points at which `fun` has opposite signs. The
            search then needs no derivative, stays between them, and always finds the sign change. A jump or a pole
            there is a failure, with its place in `x`.

    The other arguments are those of `minimize`.

    Examples:
        >>> import jaxopt_lite as jl
        >>> print(f"{jl.root(lambda x: x**2 - 2, 1).x:.12f} {jl.root(lambda x: x**2 - 2, bracket=(-5, 0)).x:.6f}")
        1.414213562373 -1.414214
    """
    method, maxiter = translate("root", method, maxiter, scipy_options)
    (fun, jac), method = apart(fun, jac), resolve(method, (Newton, TrustRegion))
    if bracket is not None:
        ends = as_start(bracket, "bracket")
        if np.shape(ends) != (2,):
            raise ValueError(f"bracket has shape {np.shape(ends)}. Give two numbers; for many brackets, use jax.vmap.")
        x0, method = ends[0, ...], Chandrupatla(ends)
    elif x0 is None:
        raise ValueError("root needs a start x0 or, for one unknown, bracket=(a, b).")
    x0, args, box, variables = as_problem(x0, args)
    function = stage(call_residuals, x0, *as_call(variables, has_aux, fun, args))
    problem = Equations(function, x0, box, as_mode(jac), None)
    if bracket is not None and problem.size != 1:
        raise ValueError(f"fun gives {problem.size} equations, but a bracket serves only one. Give x0 in its place.")
    present = _for_user(_presenter(function, box, variables, jac), x0, variables, has_aux, fun, args)
    return run(with_sparsity(problem), method, present, Controls(tol, maxiter, history, progress, callback))


def as_call(variables: Variables | None, has_aux: bool, fun: Callable[..., Any], args: Any) -> tuple[Any, ...]:
    """The function as a method sees it, of real arrays and without its aux, and then its further arguments."""
    return through(variables, partial(without_aux, fun) if has_aux else fun, *args)


def _presenter(function: Program, box: Box, variables: Variables | None, jac: Any) -> Presenter:
    return partial(_result, box, guided(function, box, jac_through(variables, jac)))


def _for_user(
    present: Presenter, x0: Any, variables: Variables | None, has_aux: bool, fun: Callable[..., Any], args: Any
) -> Presenter:
    """Puts back what `as_call` has taken away."""
    if has_aux:
        present = _then(present, restoring.with_aux, stage(call_given, x0, *through(variables, fun, *args)))
    return present if variables is None else _then(present, restoring.whole, variables)


def _then(present: Presenter, restore: Callable[..., Result], *given: Any) -> Presenter:
    return lambda solution: restore(*given, present(solution))


def guided(function: Program, box: Box, jac: Any) -> str:
    """If the host runs the function, give it the bounds and `jac`, and return the note on that."""
    if (host := function.host()) is None:
        return ""
    host.guide(slice(1), jac, box)
    return host.note


def _result(box: Box, note: str, solution: Solution) -> Result:
    return Result(*solution[:7], None, tuple(box) if box.bounded else None, solution.blame, note)


def _with_multipliers(present: Presenter, structure: Any, solution: Solution) -> Result:
    cost, multipliers = solution.details
    result = present(solution._replace(details=cost))
    object.__setattr__(result, "multipliers", structure.unflatten(multipliers))
    return result


def _call_constrained(start: Any, split: Split | None, call: Any, calls: list[Any]) -> tuple[jax.Array, list[Any]]:
    cost = call_cost(start, *call) if split is None else _call_penalised(start, split, *call)
    x = start if split is None else split.joined(start)
    return cost, [call_constraint(x, *each) for each in calls]


def _call_penalised(halves: Any, split: Split, *call: Any) -> jax.Array:
    return call_cost(split.joined(halves), *call) + split.penalty(halves)


def call_cost(x: Any, fun: Callable[..., Any], *args: Any) -> jax.Array:
    return as_cost(call_user(fun, x, *args))


def call_residuals(x: Any, fun: Callable[..., Any], *args: Any) -> Any:
    residuals = call_user(fun, x, *args)
    if not any(jnp.size(leaf) for leaf in jax.tree.leaves(residuals)):
        raise ValueError(
            "fun returned no residuals. Check that it has a return statement, and that the data is not empty."
        )
    return residuals
