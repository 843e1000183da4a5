"""What a script written for SciPy may pass, and what it expects back."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxopt_lite.compiler.interpreter import interpreted
from jaxopt_lite.compiler.primitives import names
from jaxopt_lite.compiler.tracing import is_eager
from jaxopt_lite.problems.residuals import joined

# These tune SciPy's own methods, or its output. Ours need no tuning, and end at least as close to the solution.
_WITHOUT_EFFECT = names(
    "adaptive check_finite diag diff_step disp eps epsfcn factor fatol finite_diff_rel_step ftol gtol hess hessp "
    "iprint jac_sparsity maxcor maxls tr_options tr_solver verbose workers x_scale xatol xtol"
)
_LIMITS = ("maxfev", "max_nfev", "maxfun", "maxiter")
_REMEDIES = {
    **dict.fromkeys(["args", "kwargs"], "Bind them to the function with functools.partial."),
    **dict.fromkeys(["Dfun", "col_deriv"], "Give jac=function, with a column for each parameter."),
    "constraints": "Only minimize takes them.",
}
_METHODS: dict[str, dict[Any, str]] = {
    "minimize": {
        **dict.fromkeys([None, "l-bfgs-b", "cg", "tnc", "slsqp", "nelder-mead", "powell"], "lbfgs"),
        **dict.fromkeys(["newton-cg", "dogleg", "trust-ncg", "trust-krylov", "trust-exact", "trust-constr"], "newton"),
    },
    "constrained": dict.fromkeys([None, "slsqp", "trust-constr", "cobyla", "cobyqa"], "interior-point"),
    "root": dict.fromkeys([None, "hybr", "krylov", "broyden1", "broyden2", "anderson", "df-sane"], "newton"),
    **{name: dict.fromkeys([None, "trf", "dogbox"], "lm") for name in ("least_squares", "curve_fit")},
}


def translate(
    solver: str, method: Any, maxiter: int | None, options: dict[str, Any], is_constrained: bool = False
) -> tuple[Any, int | None]:
    """Our method and `maxiter`. An option that would change the problem is refused, with the remedy."""
    if method is None or type(method) is str:
        method = _METHODS["constrained" if is_constrained else solver].get(method and method.lower(), method)
    if not options:
        return method, maxiter
    if solver in ("minimize", "root"):
        options = dict(options)
        options.update(options.pop("options", None) or {})
    if limits := [options[name] for name in _LIMITS if options.get(name)]:
        if maxiter is not None:
            raise TypeError(f"{next(filter(options.get, _LIMITS))} is SciPy's name for maxiter. Give one of them.")
        maxiter = min(*limits, 2**31 - 1)
    for name in options.keys() - _WITHOUT_EFFECT - {*_LIMITS}:
        if not (name in _REMEDIES and options[name] in (None, False, (), [], {})):
            raise TypeError(f"{solver} has no option {name!r}. {_REMEDIES.get(name, f'See help(jl.{solver}).')}")
    return method, maxiter


def apart(fun: Callable[..., Any], jac: Any) -> tuple[Callable[..., Any], Any]:
    """The function and its derivative, if `jac=True` says that it returns both."""
    return (partial(_part, 0, fun), partial(_part, 1, fun)) if jac is True else (fun, jac)


def _part(index: int, fun: Callable[..., Any], *args: Any) -> Any:
    both = fun(*args)
    if not (isinstance(both, tuple | list) and len(both) == 2):
        raise TypeError("jac=True says that fun returns its value and its derivative. Return both, or leave out jac.")
    return both[index]


def is_jacobian(third: Any, fun: Callable[..., Any]) -> bool:
    """SciPy's `least_squares` has `jac` where ours has `args`. It is that if the function has no place for it."""
    if not callable(third):
        return False
    try:
        inspect.signature(fun).bind(None, third)
    except TypeError:
        return True
    return False


def in_full(fit: Any, problem: Any) -> tuple[Any, Any, dict[str, Any], str, int]:
    """The five values of `curve_fit(full_output=True)`, for a `Fit` and its `Curve`."""
    if not is_eager():
        raise ValueError("full_output holds a message, so it cannot run under jit, vmap or grad. Keep the Fit whole.")
    import scipy.linalg  # takes a while, so only when needed

    params, cov = fit
    table = np.asarray(_table(problem, np.asarray(params)[np.array(problem.free)]))
    keep = problem.observations.keep
    rows = slice(None) if keep is None else np.resize(np.asarray(keep), table.shape[1])
    jacobian, residuals = table[: problem.count].T[rows], table[problem.count][rows].copy()
    q, r, order = scipy.linalg.qr(jacobian, mode="economic", pivoting=True, check_finite=False)
    factor = np.zeros(jacobian.shape)
    factor[: len(r)] = r
    details = {"nfev": int(fit.nfev), "fvec": residuals, "fjac": factor.T, "ipvt": order, "qtf": q.T @ residuals}
    return params, cov, details, fit.message, 1


_table = interpreted(lambda problem, x: joined(problem.tables(x, mend=False)))
