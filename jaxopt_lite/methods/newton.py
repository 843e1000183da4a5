"""Newton's method."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxopt_lite.methods.descent import Descent
from jaxopt_lite.methods.levenberg_marquardt import LevenbergMarquardt
from jaxopt_lite.methods.line_search import Move, line_search
from jaxopt_lite.methods.newton_raphson import NewtonRaphson
from jaxopt_lite.problems.curvature import dense_curvature, factored_curvature, sampled_curvature
from jaxopt_lite.problems.equations import Equations
from jaxopt_lite.problems.objective import Objective, Point
from jaxopt_lite.runtime.method import Method

_MOST_DENSE = 1000  # parameters


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Newton(Descent):
    """Steps to the minimum of the local quadratic: H·step = −gradient, with a line search.

    Where H is indefinite or singular, each eigenvalue is replaced by its magnitude, kept away from zero, so that
    the step leads downhill (Nocedal and Wright, Numerical Optimization, section 3.4). A large, sparse H is shifted by
    a multiple of its diagonal until it has a Cholesky factor. Any other is never formed above 1,000 parameters:
    conjugate gradients find the step from its products with vectors.

    In `root` it solves J·step = −F.
    """

    default_maxiter = 1000
    survey = 100

    def prepare(self, problem: Objective) -> Method:
        if not isinstance(problem, Equations):
            return self
        if problem.size != problem.count:
            raise ValueError(
                f"fun gives {problem.size} equations for {problem.count} unknowns, and Newton's method needs as many "
                'of each. Use method="lm".'
            )
        return NewtonRaphson() if problem.is_factored else LevenbergMarquardt().prepare(problem)

    def move(self, problem: Objective, point: Point, memory: None) -> tuple[Move, None]:
        if problem.sparsity:
            direction = factored_curvature(problem, point, search=0).step
        elif point.x.size <= _MOST_DENSE:
            direction = dense_curvature(problem, point).step
        else:
            direction = sampled_curvature(problem, point, accuracy=0.01, most=5000, search=0).step
        return line_search(problem, point, direction, length=jnp.ones(()), flatness=0.9), None
