"""An L1 penalty, as a smooth problem with bounds.

With x = p − q and p, q ≥ 0, the penalty w·(p + q) is linear, and is w·|x| at any solution. A zero of x is then two
active bounds, which every method meets exactly.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.compiler.control_flow import STATIC
from jaxopt_lite.inputs.arrays import is_traced
from jaxopt_lite.inputs.faults import require_none
from jaxopt_lite.inputs.parts import spread
from jaxopt_lite.inputs.variables import Variables
from jaxopt_lite.problems.box import Box


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Split:
    """Each array that has a weight gets a first axis for p and q.

    Where a single weight is zero, the two would be redundant. There q is held at zero, and p may be negative.
    """

    weights: list[Any]  # for each leaf an array, or None
    may_be_zero: bool = field(metadata=STATIC)

    def halves(self, x0: Any, box: Box) -> tuple[Any, Box]:
        """The start and the box for p and q."""
        xp: Any = jnp if is_traced((self.weights, x0, box)) else np
        (leaves, tree), stop = jax.tree.flatten(x0), 0

        def signed(weight: Any, rising: Any, falling: Any) -> Any:
            if weight is None:
                return rising
            p, q = xp.maximum(rising, 0), xp.maximum(-falling, 0)
            return xp.stack([xp.where(weight == 0, rising, p), xp.where(weight == 0, 0, q)])

        starts, lower, upper = [], [], []
        for leaf, weight in zip(leaves, self.weights, strict=True):
            place, endless = slice(stop, stop := stop + leaf.size), np.full(leaf.shape, np.inf, leaf.dtype)
            low, high = (side[place].reshape(leaf.shape) for side in box) if box.bounded else (-endless, endless)
            starts.append(signed(weight, leaf, leaf))
            lower.append(signed(weight, low, high).ravel())
            upper.append(signed(weight, high, low).ravel())
        return jax.tree.unflatten(tree, starts), Box(xp.concatenate(lower), xp.concatenate(upper))

    def joined(self, halves: Any, axis: int = 0) -> Any:
        """x, from arrays with this many leading axes."""
        (leaves, tree), rows = jax.tree.flatten(halves), (slice(None),) * axis
        pairs = zip(leaves, self.weights, strict=True)
        return jax.tree.unflatten(tree, [a if weight is None else a[*rows, 0] - a[*rows, 1] for a, weight in pairs])

    def penalty(self, halves: Any) -> Any:
        # The derivative by a weight of zero needs |p|. Elsewhere, a kink would only add to what must be compiled.
        size = (lambda a: jnp.where(a < 0, -a, a)) if self.may_be_zero else lambda a: a
        return sum(jnp.sum(weight * (size(a[0]) + a[1])) for a, weight in self._weighted(halves))

    def excess(self, halves: Any) -> Any:
        """By how much `penalty` is above w·|x|, for each row. Before the solution, p and q may both be positive."""
        return sum(
            (2 * weight * a.min(axis=1).clip(0)).reshape(len(a), -1).sum(axis=1) for a, weight in self._weighted(halves)
        )

    def owners(self, halves: Any) -> np.ndarray:
        """For each of their numbers, its index in x."""
        found, stop = [], 0
        for leaf, weight in zip(jax.tree.leaves(halves), self.weights, strict=True):
            copies = 1 if weight is None else 2
            found += [np.arange(stop, stop := stop + leaf.size // copies)] * copies
        return np.concatenate(found)

    def _weighted(self, halves: Any) -> list[tuple[Any, Any]]:
        return [pair for pair in zip(jax.tree.leaves(halves), self.weights, strict=True) if pair[1] is not None]


def as_split(l1: Any, x0: Any, variables: Variables | None) -> Split | None:
    """For a real start. None if nothing has a weight."""
    leaves, tree = jax.tree.flatten(x0)
    are_complex = [False] * len(leaves) if variables is None else variables.are_complex
    like = jax.tree.unflatten(
        tree, [a[..., 0] if is_pair else a for a, is_pair in zip(leaves, are_complex, strict=True)]
    )
    weights: list[Any] = []
    for weight, leaf, is_complex in zip(spread(l1, like, 0.0, "l1"), leaves, are_complex, strict=True):
        is_bad = ~((weight >= 0) & (weight < np.inf))
        weight = require_none(weight, is_bad, "l1 is negative, NaN or infinite", "Give finite weights of 0 or more.")
        weights.append(weight.astype(leaf.dtype) if is_traced(weight) or np.any(weight) else None)
        if is_complex and weights[-1] is not None:
            raise ValueError(
                "l1 has a weight for a complex parameter, whose modulus cannot be penalised in this way. Give weights "
                "for the real parameters by name or, to penalise the two parts, make each a parameter of its own."
            )
    given = [weight for weight in weights if weight is not None]
    return Split(weights, is_traced(given) or not all(map(np.all, given))) if given else None
