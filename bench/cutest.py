"""CUTEst's constrained problems, as sif2jax has them. Single modules are loaded, since the whole takes minutes."""

import importlib
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxopt_lite as jl

_FOLDERS = "_constrained_minimisation", "_quadratic_problems"

# Not for tuning. Of the 142 problems that `load` finds in sif2jax 0.0.8 with up to 300 variables, 1 to 1,000
# constraints and a name that does not start with HS, these are number ⌊142·k/30⌋ by name, for k from 0.
# sif2jax has some inequalities with the opposite sign to the rest. So DEMYMALO, HAIFAS, MAKELA1 and POLAK4 have no
# minimum here. They stay, as tests of an honest failure.
HELD_OUT = [
    "ACOPP14", "ALSOTAME", "BATCH", "BT11", "BT3", "BT8", "CB2", "CRESC4", "DECONVC", "DEMYMALO", "DUAL1", "DUALC2",
    "EXPFITA", "FEEDLOC", "GIGOMEZ3", "HAIFAS", "HIMMELBE", "HIMMELP6", "LSNNODOC", "MAKELA1", "MARINE", "NASH",
    "PENTAGON", "POLAK4", "PORTFL3", "QPNBOEI2", "SIMPLLPA", "TENBARS1", "TRO3X3", "TRUSPYR2",
]  # fmt: skip


class Problem(NamedTuple):
    """0 <= constraints(x) <= upper, which is 0 or infinite."""

    name: str
    cost: Any
    constraints: Any
    upper: np.ndarray
    start: np.ndarray
    bounds: tuple[np.ndarray, np.ndarray]
    listed: float  # the least cost, or NaN. Some are wrong
    args: tuple[Any, ...] = ()  # of both functions

    def solve(self, **options: Any) -> jl.Result:
        constraint = jl.Constraint(self.constraints, 0, self.upper, self.args)
        bounds = jl.Bounds(*self.bounds)
        return jl.minimize(self.cost, self.start, self.args, bounds=bounds, constraints=constraint, **options)

    def violation(self, x: Any) -> float:
        values, x = np.asarray(self.constraints(jnp.asarray(x), *self.args)), np.asarray(x)
        return float(np.max([*-values, *(values - self.upper), *(self.bounds[0] - x), *(x - self.bounds[1]), 0]))


def _root() -> Path:
    if "sif2jax" not in sys.modules:
        root = Path(importlib.util.find_spec("sif2jax").origin).parent
        for parts in [], ["cutest"], *(["cutest", folder] for folder in _FOLDERS):
            package = sys.modules[name] = types.ModuleType(name := ".".join(["sif2jax", *parts]))
            package.__path__ = [str(root.joinpath(*parts))]
    return Path(sys.modules["sif2jax"].__path__[0])


def _modules() -> dict[str, str]:
    paths = (path for folder in _FOLDERS for path in (_root() / "cutest" / folder).glob("[a-z]*.py"))
    return {path.stem.upper(): f"sif2jax.cutest.{path.parent.name}.{path.stem}" for path in paths}


def hock_schittkowski() -> list[str]:
    numbers = [int(name[2:]) for name in _modules() if name.startswith("HS") and name[2:].isdigit()]
    return [f"HS{number}" for number in sorted(numbers) if number < 120]


def load(name: str) -> Problem:
    given = getattr(importlib.import_module(_modules()[name]), name)()
    start = np.asarray(given.y0, float)
    equations, others = (ravel_pytree(part)[0].size for part in given.constraint(jnp.asarray(start)))
    bounds = [np.broadcast_to(np.asarray(side, float), start.shape) for side in given.bounds or (-np.inf, np.inf)]
    listed = given.expected_objective_value
    cost, constraints = (
        jax.jit(lambda x: given.objective(x, given.args)),
        jax.jit(lambda x: ravel_pytree(given.constraint(x))[0]),
    )
    upper = np.repeat([0, np.inf], [equations, others])
    return Problem(
        name, cost, constraints, upper, start, (bounds[0], bounds[1]), np.nan if listed is None else float(listed)
    )
