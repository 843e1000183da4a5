"""What all problems share: the user's function, seen as a function of one flat vector."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.compiler.host_call import PROBING
from jaxopt_lite.compiler.passes.dependence import Dependence, dependence
from jaxopt_lite.compiler.program import Program
from jaxopt_lite.linalg.dense import nonzero, norm
from jaxopt_lite.problems.box import Box


@dataclass(eq=False)
class Problem:
    """A function, a start and bounds. Subclasses are pytrees, and say what a method can evaluate."""

    function: Program
    x0: Any
    box: Box
    jac: str = field(metadata=STATIC)

    @property
    def start(self) -> jax.Array:
        return self.box.clip(ravel_pytree(self.x0)[0])

    @property
    def count(self) -> int:
        """The number of parameters."""
        return self.x0.size if type(self.x0) is np.ndarray else sum(leaf.size for leaf in jax.tree.leaves(self.x0))

    @property
    def work(self) -> int:
        """About how many values one evaluation handles at a time."""
        return max(map(math.prod, self.function.structure.graph.shapes))

    @property
    def least_seconds(self) -> float:
        """That a step is known to take. Functions of any speed share a compiled loop if the host runs them."""
        return host.seconds * 4 * self.count if (host := self.function.host()) else 0.0

    def unravel(self, x: jax.Array) -> Any:
        """A flat vector in the structure of `x0`."""
        return ravel_pytree(self.x0)[1](x)

    @property
    def eps(self) -> float:
        """The machine epsilon of the coarsest type among the parameters and the function's values."""
        return self.function.structure.eps

    @property
    def default_tol(self) -> float:
        return 1e-8 if self.eps < 1e-10 else 1e-5

    def loose(self, tol: jax.Array) -> jax.Array:
        """The tolerance that is enough once no step helps."""
        return jnp.maximum(tol, 100 * self.default_tol)

    @property
    def dependence(self) -> Dependence:
        """Of the function on the parameters."""
        return dependence(self.function.structure, len(jax.tree.leaves(self.x0)))

    def size_of(self, x: jax.Array) -> jax.Array:
        """How large each parameter is, or was at the start. A start of zero counts as of size 1."""
        return jnp.maximum(jnp.abs(x), nonzero(jnp.abs(self.start)))

    def typical(self, x: jax.Array) -> jax.Array:
        """A size for each parameter that is not zero where the parameter is."""
        return jnp.maximum(jnp.abs(x), 1e-4 * nonzero(jnp.abs(self.start)))

    @property
    def origin(self) -> jax.Array:
        """Nearly zero, as far as the bounds allow. A function can divide by it, yet its square is zero."""
        start = self.start
        return self.box.clip(jnp.full_like(start, float(jnp.finfo(start.dtype).tiny) ** 0.7))

    def has_vanished(self, x: jax.Array, tol: jax.Array) -> jax.Array:
        """Whether `x` is negligible beside the start. A relative test never ends at zero, so methods then try it."""
        return norm(x) <= tol * norm(self.start)

    def probing(self) -> Self:
        """For a look at points that no method has stepped to, where an error of a NumPy function counts as NaN."""
        return replace(self, function=self.function.taking(PROBING)) if self.function.structure.is_on_host else self

    def cost(self, x: jax.Array) -> jax.Array:
        """The scalar to minimise."""
        raise NotImplementedError

    def restart(self) -> tuple[Any, jax.Array]:
        """Another start, and a note for the result: a flag, and then a value for each parameter."""
        raise NotImplementedError

    def is_sound(self, details: Any) -> Any:
        """False if the data itself rules out a solution. `details` are from `describe`."""
        return True

    def summarised(self) -> Self:
        """With what `describe` needs of the data worked out, so that the rest can be `isolated` from large arrays."""
        return self

    def describe(self, x: jax.Array, model: Any, failed: jax.Array) -> Any:
        """What the result needs beyond the point and its cost. `model` is the method's last, if it keeps one.

        Without one, this must be differentiable.
        """
        return self.function(self.unravel(x))
