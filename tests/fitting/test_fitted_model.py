"""A fit keeps the model as it was fitted. Each model here is a·x·k, where k is 2 until it is changed."""

import dataclasses
import functools
import pickle
import sys
import tracemalloc
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxopt_lite as jl

X = np.arange(1.0, 5)
K = 2.0
SETTINGS = types.SimpleNamespace(k=2.0)


def reads_global(x, a):
    return a * x * K


def calls_helper(x, a):
    return reads_global(x, a)


def reads_attribute(x, a):
    return a * x * SETTINGS.k


class Scaled:
    k = 2.0

    def __call__(self, x, a):
        return self.model(x, a)

    def model(self, x, a):
        return a * x * self.factor

    @property
    def factor(self):
        return self.k


@dataclasses.dataclass(slots=True)
class Slotted:
    k: float

    def model(self, x, a):
        return a * x * self.k


class Module(eqx.Module):
    one: float

    def __call__(self, x, a):
        return a * x * (self.one * K)


@jax.custom_jvp
def with_rule(v):
    return v * K


with_rule.defjvps(lambda change, value, v: change * K)


@jax.jit(static_argnums=2)
def jitted(x, width, name):
    return x * (2 * width) * (K if name == "wide" else 0)


def changed_global(model):
    return lambda patch: (model(), lambda: patch.setattr(sys.modules[__name__], "K", 5.0))


def changed_item(container, key, model):
    def case(patch):
        own = container.copy()
        return model(own), lambda: own.__setitem__(key, 5)

    return case


def changed_attribute(make, model):
    def case(patch):
        owner = make()
        return model(owner), lambda: patch.setattr(owner, "k", 5.0)

    return case


CASES = {
    "global": changed_global(lambda: reads_global),
    "helper": changed_global(lambda: calls_helper),
    "jitted": changed_global(lambda: jax.jit(lambda x, a: reads_global(x.at[0].add(0), a))),
    "jitted helper": changed_global(lambda: lambda x, a: jitted(x, 0.5, "wide") * a),
    "vmapped": changed_global(lambda: lambda x, a: jax.vmap(reads_global, (0, None))(x, a)),
    "custom_jvp": changed_global(lambda: lambda x, a: with_rule(a * x)),
    "equinox": changed_global(lambda: Module(1.0)),
    "array": changed_item(np.full(3, 2.0), 1, lambda k: lambda x, a: a * x * k[1]),
    "large array": changed_item(np.full(10**5, 2.0), 7, lambda k: lambda x, a: a * x * jnp.asarray(k)[7]),
    "default": changed_item([2.0], 0, lambda k: lambda x, a, *, k=k: a * x * k[0]),
    "partial": changed_item({"k": 2.0}, "k", lambda k: functools.partial(lambda x, a, o: a * x * o["k"], o=k)),
    "namespace": changed_attribute(lambda: SETTINGS, lambda _: reads_attribute),
    "callable": changed_attribute(Scaled, lambda owner: owner),
    "class": changed_attribute(lambda: Scaled, lambda owner: owner().model),
    "slots": changed_attribute(lambda: Slotted(2.0), lambda owner: owner.model),
}


@pytest.mark.parametrize("case", CASES)
def test_a_change_after_the_fit_does_not_reach_it(case, monkeypatch):
    model, change = CASES[case](monkeypatch)
    fit = jl.curve_fit(model, X, 6 * X + np.array([2, -1, 0, 0]))
    before = fit.predict(X, "confidence")
    change()
    assert_allclose(model(jnp.ones(1), 1.0), 5)
    assert_allclose(fit.predict([2, 10]), [12, 60])
    assert_allclose(fit.predict(X, "confidence"), before)


def test_the_variable_of_a_loop(scratch):
    fits = {}
    for n in 1, 2:
        fits[n] = jl.curve_fit(lambda x, a: a * x**n, X, 6 * X)  # noqa: B023
    assert_allclose(fits[1].predict(2), 12)
    predict = jax.jit(lambda fit: fit.predict(2))
    assert_allclose([predict(fits[2]), predict(fits[1])], [4 * fits[2]["a"], 12])
    curve = jl.plot.fit(fits[1], X, 6 * X).lines[-1]
    assert_allclose(curve.get_ydata(), 6 * curve.get_xdata())


def test_a_batch_keeps_its_model_and_compiles_once(compilations):
    fits, curves = [], np.tile(6 * X + 1, (2, 1))
    for k in 2.0, 3.0:
        compilations.clear()
        fits.append(jl.batch(lambda y, c: jl.curve_fit(lambda x, a: a * x * k + c, X, y), curves, [1, 31]))  # noqa: B023
    assert not compilations
    assert_allclose(fits[0].predict([0, 3]), [[1, 19], [31, 19]])
    assert_allclose(fits[0].predict([0, 3], "confidence").value, [[1, 19], [31, 19]])


def test_a_fit_under_jit_keeps_globals_and_the_traced_values_that_its_model_read(monkeypatch):
    fit = jax.jit(lambda x, c: jl.curve_fit(lambda x, a: reads_global(x, a) + c, x, 6 * x + 1))(X, 1.0)
    monkeypatch.setattr(sys.modules[__name__], "K", 5.0)
    assert_allclose(fit.predict(2), 13)


def test_fits_of_one_model_to_any_data_can_be_stacked():
    owner = Scaled()
    fits = [jl.curve_fit(owner.model, x, slope * x) for x, slope in [(X, 6), (np.arange(7), 8)]]
    assert_allclose(jax.tree.map(lambda *a: jnp.stack(a), *fits).predict(2), [12, 16])


def test_pickle_keeps_the_model_too(monkeypatch):
    owner = Scaled()
    owner.fit = jl.curve_fit(owner.model, X, 6 * X)
    fits = [jl.curve_fit(calls_helper, X, 6 * X), owner.fit]
    monkeypatch.setattr(sys.modules[__name__], "K", 5.0)
    owner.k = 5.0
    assert_allclose([fit.predict(2) for fit in pickle.loads(pickle.dumps(fits))], 12)


def test_a_change_that_cannot_be_undone_is_an_error():
    table = pd.DataFrame({"k": [2.0]})
    fit = jl.curve_fit(lambda x, a: a * x * table.loc[0, "k"], X, 6 * X)
    assert_allclose(fit.predict(2), 12)
    table.loc[0, "k"] = 5
    with pytest.raises(RuntimeError, match="no longer computes what was fitted"):
        fit.predict(2)


def test_large_data_is_not_copied_for_each_fit():
    used, mostly_unused = np.full(10**6, 2.0), np.ones((1000, 2000))

    def model(x, a):
        return a * x * jnp.asarray(used)[7] * mostly_unused[0, 0]

    fits = [jl.curve_fit(model, X, 6 * X)]
    tracemalloc.start()
    fits += [jl.curve_fit(model, X, 6 * X) for _ in range(5)]
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 2 * used.nbytes  # JAX may still hold the data of the last one
