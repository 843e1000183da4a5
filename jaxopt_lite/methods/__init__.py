"""The methods, one to a file, and the table of their names."""

from typing import Any

from jaxopt_lite.methods.bfgs import BFGS
from jaxopt_lite.methods.gauss_newton import GaussNewton
from jaxopt_lite.methods.gradient_descent import GradientDescent
from jaxopt_lite.methods.interior_point import InteriorPoint
from jaxopt_lite.methods.lbfgs import LBFGS
from jaxopt_lite.methods.levenberg_marquardt import LevenbergMarquardt
from jaxopt_lite.methods.newton import Newton

METHODS = {
    "gd": GradientDescent(),
    "newton": Newton(),
    "bfgs": BFGS(),
    "lbfgs": LBFGS(),
    "interior-point": InteriorPoint(),
    "gauss-newton": GaussNewton(),
    "lm": LevenbergMarquardt(),
}


def resolve(method: Any, family: type | tuple[type, ...]) -> Any:
    """The object that a name stands for, or the object given, if it is of the family that suits the problem."""
    found = METHODS.get(method.lower()) if isinstance(method, str) else method
    if isinstance(found, family):
        return found
    choices = {name: type(known).__name__ for name, known in METHODS.items() if isinstance(known, family)}
    raise ValueError(
        f"method={method!r} is not a method for this kind of problem. Use one of "
        f"{', '.join(map(repr, choices))}, or an object such as jl.{next(iter(choices.values()))}()."
    )
