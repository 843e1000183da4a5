"""Judges a point without the library: by SciPy's solver, and by looking at the cost around it."""

import jax
import numpy as np
import scipy.optimize


class Referee:
    """For a sum of squares whose least known value is `least`. A sum within `floor` of that is as good."""

    def __init__(self, residuals, least, floor):
        self.residuals, self.jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))
        self.least, self.floor = least, floor

    def rss(self, x):
        with np.errstate(all="ignore"):
            return np.sum(np.square(self.residuals(np.asarray(x, float))))

    def gradient(self, x):
        with np.errstate(all="ignore"):
            return 2 * np.asarray(self.residuals(x)) @ np.asarray(self.jacobian(x))

    def is_best(self, x):
        return self.rss(x) <= self.least * (1 + 1e-4) + self.floor

    def is_local_minimum(self, x):
        """The cost rises on both sides of every parameter, and SciPy finds nothing lower, from x or from beside it."""
        x = np.asarray(x, float)
        rss, sizes = self.rss(x), np.maximum(np.abs(x), 1e-6)
        if not all(self.rss(x + step) > rss * (1 + 1e-14) for step in [*np.diag(sizes / 100), *np.diag(-sizes / 100)]):
            return False
        beside = x + 1e-5 * sizes * np.random.default_rng(0).normal(size=x.size)  # off any saddle
        return all(self._stays(start, rss) for start in (x, beside))

    def _stays(self, start, rss):
        tight = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15)
        with np.errstate(all="ignore"):
            found = scipy.optimize.least_squares(
                self.residuals, start, self.jacobian, x_scale="jac", max_nfev=200, **tight
            )
        return 2 * found.cost >= rss * (1 - 1e-6)
