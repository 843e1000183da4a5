"""Optimisation and curve fitting on JAX.

Importing this package turns on JAX's 64-bit mode, unless the environment variable `JAX_ENABLE_X64` is set.
"""

import os

import jax

from jaxopt_lite import plot, shapes
from jaxopt_lite.batch import batch, shard
from jaxopt_lite.fitting.curve_fit import curve_fit
from jaxopt_lite.fitting.fit import Fit
from jaxopt_lite.fitting.global_fit import GlobalFit
from jaxopt_lite.fitting.grouped_fit import GroupedFit
from jaxopt_lite.fitting.judging import Comparison, compare
from jaxopt_lite.fitting.regression import Regression, linear_regression
from jaxopt_lite.fitting.storage import load
from jaxopt_lite.fitting.uncertainty import uncertainty
from jaxopt_lite.inputs.bounds import Bounds
from jaxopt_lite.inputs.constraints import Constraint
from jaxopt_lite.methods import BFGS, LBFGS, GaussNewton, GradientDescent, InteriorPoint, LevenbergMarquardt, Newton
from jaxopt_lite.result import History, Result
from jaxopt_lite.solve import least_squares, minimize, root
from jaxopt_lite.status import ConvergenceWarning, Status
from jaxopt_lite.stochastic import minimize_stochastic

__all__ = [
    "BFGS",
    "LBFGS",
    "Bounds",
    "Comparison",
    "Constraint",
    "ConvergenceWarning",
    "Fit",
    "GaussNewton",
    "GlobalFit",
    "GradientDescent",
    "GroupedFit",
    "History",
    "InteriorPoint",
    "LevenbergMarquardt",
    "Newton",
    "Regression",
    "Result",
    "Status",
    "batch",
    "compare",
    "curve_fit",
    "least_squares",
    "linear_regression",
    "load",
    "minimize",
    "minimize_stochastic",
    "plot",
    "root",
    "shapes",
    "shard",
    "uncertainty",
]

if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)
