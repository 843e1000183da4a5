"""One fit of a curve, once the arguments of `curve_fit` have been read."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

from jaxopt_lite.compiler.program import Program
from jaxopt_lite.compiler.tracing import is_eager
from jaxopt_lite.controls import run, run_quietly
from jaxopt_lite.fitting.curve import Curve
from jaxopt_lite.fitting.fit import Fit, Noise
from jaxopt_lite.fitting.model import CurveModel, expand
from jaxopt_lite.fitting.nonlinearity import Evidence
from jaxopt_lite.fitting.observations import Fitted
from jaxopt_lite.fitting.orthogonal import orthogonal
from jaxopt_lite.fitting.parameters import Parameters
from jaxopt_lite.fitting.search import note, search
from jaxopt_lite.fitting.starts import as_starts, best_start
from jaxopt_lite.fitting.ties import with_ties
from jaxopt_lite.inputs.options import Controls
from jaxopt_lite.runtime.loop import Solution
from jaxopt_lite.runtime.method import Method
from jaxopt_lite.status import Blank


class Recipe(NamedTuple):
    """How to fit, whatever the data."""

    f: Any  # as `call_model` takes it
    parameters: Parameters
    labels: Any  # of the columns that it reads
    noise: Noise
    method: Method
    jac: Any
    starts: Any
    controls: Controls

    def traced(self, x: Any, has_gaps: bool) -> tuple[CurveModel, Program]:
        return CurveModel.traced(self.f, self.parameters, self.labels, x, has_gaps, self.jac)

    def curve(self, data: Fitted, function: Program) -> Curve:
        """With the predictors taken as exact."""
        _, free, start, _, values, *_ = self.parameters
        _check_output(function.output, data.observations.values, self.noise.kind == "poisson")
        return Curve.of(function, start, values, free, data, self.noise)

    def fit(self, data: Fitted, traced: tuple[CurveModel, Program] | None = None, is_quiet: bool = False) -> Fit:
        """If it `is_quiet`, a failure gives no warning."""
        _, parameters, _, _, method, _, starts, controls = self
        model, function = traced or self.traced(data.x, data.has_gaps)
        problem, found, restarts, sought = self.curve(data, function), None, starts is None, parameters.sought
        if sought and not problem.is_affine:
            x0, rival = search(problem, sought)
            problem, found = replace(problem, x0=x0), note(False, x0, rival)
            restarts = restarts and len(sought) < problem.count
        starts = () if starts is None else as_starts(starts, parameters, problem)
        if data.sigma_x is not None:  # a search reads the model itself, and not the distances
            problem, restarts = orthogonal(problem, self.f, data), False
        controls = controls._replace(restarts=restarts)
        if len(starts) > 1:
            present = functools.partial(self._present, model, problem, data, None)
            problem, found = replace(problem, x0=best_start(problem, method, starts, controls, present)), None
            if is_eager():  # they have followed the search; under a transformation, `run` refuses them
                controls = controls._replace(progress=False, callback=None)
        present = functools.partial(self._present, model, problem, data, found)
        return present(run_quietly(problem, method, controls)) if is_quiet else run(problem, method, present, controls)

    def _present(self, model: CurveModel, problem: Curve, data: Fitted, found: Any, solution: Solution) -> Fit:
        x, (params, cov, statistics, met), _, status, nit, nfev, history, blame, fallback = solution
        if history is not None and params is not None:
            history = history._replace(x=expand(history.x, model.free, problem.values))
        fields = x if params is None else params, cov, status, nit, nfev, history, met, statistics, model, self.noise
        found = fallback if fallback is not None else Blank(x.size + 1, x.dtype) if found is None else found
        evidence = Evidence.of(problem, self.noise)
        fit = Fit(*fields, _read=model.f.tracers, _evidence=evidence, _blame=blame, _search=found)
        fit._data = data
        return with_ties(fit, self.parameters.limits) if model.tied else fit


def _check_output(predicted: Any, measured: Any, poisson: bool) -> None:
    if predicted.shape not in (measured.shape, ()):
        remedy = (
            "Give xdata and ydata the same layout, for example with .ravel()."
            if predicted.size == measured.size
            else "Give one value of ydata for each point of xdata."
        )
        raise ValueError(f"f(xdata, ...) has shape {predicted.shape}, but ydata has shape {measured.shape}. {remedy}")
    if (predicted.dtype.kind == "c") != (measured.dtype.kind == "c") or (poisson and measured.dtype.kind == "c"):
        raise TypeError(
            f"f returns {predicted.dtype} and ydata is {measured.dtype}. Make both real, with .real or abs(), or "
            "both complex; counts are real."
        )
