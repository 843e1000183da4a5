import datetime
import enum
import functools
import hashlib
import json
import os
import re
import warnings
import zoneinfo
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_lite as jl
from jaxopt_lite.fitting import document

KEPT = Path(__file__).with_name("saved")  # by the release that brought each version. Never write these again
T = np.arange(12) / 4
NOISE = np.array([3, -5, 1, 4, -2, -6, 5, 0, -1, 2, -4, 3]) / 100
Y = 3 * np.exp(-T / 0.8) + NOISE
COUNTS = np.array([4, 1, 2, 0, 1, 0, 1, 0, 0, 0, 0, 0])
RUNS = np.repeat(["b", "a", "c"], [12, 9, 12])
LONG = np.concatenate([T, T[:9], T]), np.concatenate([Y, 2 * Y[:9], Y - 2 * NOISE])
TIES = {"c": lambda a, tau: a[0] * tau**2 / 100, "d": 0.5}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def decay(t, a, tau):
    return a * jnp.exp(-t / tau)


def mixture(t, a, tau, c, d):
    return a[0] * jnp.exp(-t / tau) + a[1] * t + c * d


def ringing(t, a, w):
    return a * jnp.exp(1j * w * t)


def redundant(t, a, b):
    return (a + b) * t


def from_table(x, a, tau):
    return decay(x["NaN"], a, tau) + x[3]


def misfit(x):
    return decay(T, x["a"], x["tau"][0]) - Y


def stack():
    values = np.arange(1, 7).reshape(2, 3, 1) * Y
    coords = {"y": ("y", [0.5, 1.5], {"units": "mm"}), "day": pd.date_range("2024-01-01", periods=3), "time": T}
    return xr.DataArray(values, coords | {"lat": (("y", "day"), values[..., 0]), "run": "A"}, ("y", "day", "time"))


def fit_stack():
    where = stack().isel(time=0, drop=True) < 18
    return jl.batch(lambda y: jl.curve_fit(decay, T, y, [3, 1], sigma=0.1), stack(), ndim=2, where=where)


def quietly(function, *args, **options):
    with warnings.catch_warnings(action="ignore", category=jl.ConvergenceWarning):
        return function(*args, **options)


def curve(f, x, y, p0, **options):
    return lambda: (quietly(jl.curve_fit, f, x, y, p0, **options), {"model": f, "fixed": options.get("fixed")})


KINDS = {
    "plain": curve(decay, T, Y, [3, 1], history=True),
    "tied": curve(mixture, T, Y, {"a": [3, 0], "tau": 1}, fixed=TIES, sigma=0.03 + T / 100, absolute_sigma=True),
    "bounded": curve(decay, T, Y, [3, 0.5], bounds={"tau": (0.1, 0.75)}),
    "robust": curve(decay, T, Y, [3, 1], loss="huber", f_scale=0.03),
    "poisson": curve(decay, T, COUNTS, [3, 1], noise="poisson"),
    "complex": curve(ringing, T, ringing(T, 2, 1) + NOISE, [2, 1]),
    "float32": curve(decay, np.float32(T), np.float32(Y), np.float32([3, 1])),
    "sigma_x": curve(decay, T, Y, [3, 1], sigma=0.03, sigma_x=0.01),
    "correlated": curve(decay, T, Y, [3, 1], sigma=np.eye(12) + 0.3),
    "gaps": curve(from_table, {"NaN": np.where(T == 1, np.nan, T), 3: T / 99}, Y, [3, 1], nan_policy="omit"),
    "failed": curve(decay, T, Y, [3, 0], starts=0),
    "redundant": curve(redundant, T, Y, [1, 1]),
    "grouped": curve(decay, *LONG, [3, 1], by=RUNS, sigma=0.1),
    "global": curve(decay, *LONG, [3, 1], by=RUNS, shared=["tau"], sigma=0.1),
    "batch": lambda: (fit_stack(), {"model": decay}),
    "regression": lambda: (jl.linear_regression({"t": T + 1e9, "z": NOISE}, Y, weights=T), {}),
    "solution": lambda: (jl.uncertainty(misfit, jl.least_squares(misfit, {"a": 3.0, "tau": np.ones(1)})), {}),
}
QUICK = {"plain", "tied", "gaps", "failed", "complex", "grouped", "batch"}
EACH = [kind if kind in QUICK else slow(kind) for kind in KINDS]
made = functools.cache(lambda kind: KINDS[kind]())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.json"


def again(fit, path, data=True, **options):
    fit.save(path, data=data)
    return jl.load(path, **options)


def assert_same(found, wanted):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for a, b in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        assert_array_equal(a, b, strict=True)


def figures(fit):
    numbers = fit.params, fit.cov, fit.status, fit.nit, fit.nfev, fit.history, fit.columns(), fit.overall()
    return numbers, fit.derived(lambda params: jnp.sum(jnp.stack([*map(jnp.sum, jax.tree.leaves(params))]))).value


@pytest.mark.parametrize("kind", EACH)
def test_a_fit_comes_back_to_the_last_bit(kind, path):
    fit, code = made(kind)
    for data, options in (False, {}), (True, {}), (True, code):
        loaded = again(fit, path, data, **options)
        text = path.read_text("ascii")
        json.loads(text, parse_constant=pytest.fail)
        assert type(loaded) is type(fit)
        assert_same(figures(loaded), figures(fit))
        assert repr(loaded) == repr(fit)
        assert_array_equal(loaded.message, fit.message)
        if kind != "batch":
            assert_same(loaded.aic, fit.aic)
        loaded.save(path)
        assert path.read_text("ascii") == text
    if kind not in ("batch", "solution"):
        assert_same((loaded.data, loaded.residuals), (fit.data, fit.residuals))
    if kind != "solution":
        x = T if kind == "batch" else fit.data.x
        assert_same(*(each.predict(x, "prediction", sigma=1) for each in (loaded, fit)))


@pytest.mark.parametrize("name", ["tied", "global", "batch", "regression", "solution"])
def test_files_of_version_1_open(name):
    path = KEPT / f"version_1_{name}.json"
    code = {"tied": {"model": mixture, "fixed": TIES}, "global": {"model": decay}, "batch": {"model": decay}}
    fit, content = jl.load(path, **code.get(name, {})), json.loads(path.read_text("ascii"))
    assert content["version"] == 1
    for key, found in {"values": fit.params, "covariance": fit.cov, "intervals": fit.conf_int()}.items():
        assert_array_equal(found, np.array(content[key]["values"], float).reshape(content[key]["shape"]))
    # These come from other entries, so they show that those still mean the same.
    assert_allclose(fit.conf_int(method="wald"), fit.conf_int(), rtol=1e-12)
    assert_allclose(fit.derived(lambda x: jnp.hstack(jax.tree.leaves(x))).stderr, fit.stderr, rtol=1e-9)
    if name in ("tied", "global", "regression"):
        assert_allclose(np.nansum((fit.residuals / fit.data.sigma) ** 2), fit.rss, rtol=1e-5)
    assert fit.groups == (("b", "a", "c") if name == "global" else None)
    if name == "batch":
        xr.testing.assert_identical(fit.to_xarray().lat, stack().lat)


def test_without_the_model_a_tie_still_has_its_error(path):
    fit, _ = made("tied")
    assert_allclose(*(each.derived(lambda c, tau: c / tau) for each in (again(fit, path), fit)), rtol=1e-12)


@pytest.mark.parametrize("kind", ["plain", "grouped"])
def test_what_needs_the_model_says_so(kind, path):
    fit = again(made(kind)[0], path)
    one = fit.loc["a"] if fit.groups else fit
    needs = [lambda: fit.predict(T), lambda: fit.residuals, lambda: one.inverse(1.0), lambda: jl.plot.fit(fit)]
    for need in *needs, lambda: fit.conf_int(method="profile"), lambda: fit.conf_int(method="bootstrap"):
        with pytest.raises(ValueError, match=r"model=f"):
            need()
    assert_same(fit.conf_int(0.68), made(kind)[0].conf_int(0.68))


def test_loaded_fits_compare_and_invert(path):
    large, small = made("plain")[0], jl.curve_fit(decay, T, Y, [3, 1], fixed={"tau": 1})
    for data in True, False:
        assert jl.compare(again(small, path, data), again(large, path, data)) == jl.compare(small, large)
    assert_same(again(large, path, model=decay).inverse(1.0), large.inverse(1.0))
    with pytest.raises(ValueError, match="holds no data"):
        _ = again(large, path, data=False).data


@pytest.mark.parametrize("kind", ["bounded", slow("poisson")])
def test_a_profile_is_never_replaced_by_another_interval(kind, path):
    fit, code = made(kind)
    assert not np.allclose(fit.conf_int(), fit.conf_int(method="wald"), rtol=1e-3)
    for data, options in (True, {}), (False, {}), (False, code):
        loaded = again(fit, path, data, **options)
        assert_same(loaded.conf_int(), fit.conf_int())
        assert_same(jax.tree.map(lambda a: a, loaded).conf_int(), fit.conf_int())
        with pytest.raises(ValueError, match="model="):
            loaded.conf_int(0.9)
    assert_same(again(fit, path, **code).conf_int(0.9), fit.conf_int(0.9))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "method"), [("robust", "bootstrap"), ("grouped", "profile"), ("global", "profile")])
def test_with_the_model_new_intervals_are_found(kind, method, path):
    fit, code = made(kind)
    assert_same(*(each.conf_int(method=method, samples=50) for each in (again(fit, path, **code), fit)))


@pytest.mark.slow
@pytest.mark.parametrize("shared", [None, ["tau"]])
def test_a_loaded_group_is_the_group_that_was_saved(shared, path):
    options = {"fixed": TIES, "by": RUNS, "shared": shared, "bounds": {"tau": (0, 0.8)}}
    fits = jl.curve_fit(mixture, *LONG, {"a": [3, 0], "tau": 0.5}, **options)
    one = again(fits, path).loc["a"]
    assert_same(one.conf_int(), fits.conf_int()[1])
    assert_allclose(*(each.derived(lambda c, tau: c / tau) for each in (one, fits.loc["a"])), rtol=1e-12)
    assert_same(jl.load(path, mixture, fixed=TIES).loc["a"].residuals, fits.loc["a"].residuals)
    if shared:
        with pytest.raises(ValueError, match="Save the whole fit"):
            one.save(path)


@pytest.mark.parametrize("kind", ["plain", "batch"])
def test_another_model_is_refused(kind, path):
    fit = made(kind)[0]
    fit.save(path, data=False)
    tau0 = float(fit["tau"].ravel()[0])
    wrong = {
        "takes tau and a": lambda t, tau, a: decay(t, a, tau),
        "takes fewer": lambda t, a: a * t,
        "it fails": lambda t, a, tau, c: c,
        "at the fitted parameters it gives": lambda t, a, tau: decay(t, tau, a),
        "agrees at the fitted parameters, but": lambda t, a, tau: decay(t, a, tau0),
        "where that gave": lambda t, a, tau: decay(t, a, tau * 1.001),
    }
    for words, model in wrong.items():
        with pytest.raises(ValueError, match=f"not the function that was fitted.*{words}"):
            jl.load(path, model)
    rewritten = jl.load(path, lambda t, a, tau: jnp.exp(jnp.log(a) - t * (1 / tau)))
    assert_allclose(rewritten.predict(T), fit.predict(T))


@pytest.mark.slow
def test_a_batch_is_checked_at_its_own_predictors(path):
    made("batch")[0].save(path)
    assert json.loads(path.read_text())["model"]["check"]["x"]["values"] == T.tolist()
    times, curves = np.stack([T, 2 * T]), np.stack([Y, 2 * Y])
    jl.batch(lambda t, y: jl.curve_fit(decay, t, y, [3, 1], sigma=0.1), times, curves).save(path)
    assert json.loads(path.read_text())["model"]["check"]["x"]["values"] == times[1].tolist()


def test_a_wrong_term_is_found_where_its_parameter_is_zero(path):
    jl.curve_fit(lambda t, a, b: a * t + b * t**2, T, 2 * T, [1, 1]).save(path)
    with pytest.raises(ValueError, match="agrees at the fitted parameters, but"):
        jl.load(path, lambda t, a, b: a * t + b * t**3)


def test_a_narrow_peak_in_long_data_is_checked_by_a_small_file(path):
    def peak(x, centre, width, power=2):
        return jnp.exp(-(jnp.abs((x - centre) / width) ** power))

    x = np.linspace(0, 1000, 20_000)
    jl.curve_fit(peak, x, peak(x, 285.3, 0.4), [285.2, 0.5]).save(path, data=False)
    assert path.stat().st_size < 10_000
    jl.load(path, peak)
    with pytest.raises(ValueError, match="at the fitted parameters it gives"):
        jl.load(path, functools.partial(peak, power=2.1))


def test_a_model_that_needs_all_its_predictors_is_checked(path):
    x, background = np.linspace(0, 1, 200), np.sin(np.arange(200))

    def model(x, a, b):
        return a * x + b * background

    fit = jl.curve_fit(model, x, x**2 + background, [1, 1])
    assert_same(again(fit, path, False, model=model).predict(x), fit.predict(x))


def test_ties_must_be_those_that_were_fitted(path):
    made("tied")[0].save(path)
    wrong = {"tied c, but fixed ties nothing": None, "The tie of c is not": {"c": lambda a, tau: a[0] * tau / 100}}
    for words, fixed in (wrong | {"holds d at 2": TIES | {"d": 2}}).items():
        with pytest.raises(ValueError, match=words):
            jl.load(path, mixture, fixed=fixed)


def test_predictors_that_a_file_cannot_hold(path):
    def model(x, a, tau):
        return decay(x.t, a, tau)

    fit = jl.curve_fit(model, SimpleNamespace(t=T), Y, [3, 1])
    with pytest.raises(TypeError, match="data=False"):
        fit.save(path)
    assert_same(again(fit, path, data=False).params, fit.params)
    with pytest.raises(ValueError, match="No model can be checked"):
        jl.load(path, model)


def with_labels(labels):
    by = np.fromiter((label for label in labels for _ in T), object)
    return jl.curve_fit(decay, np.tile(T, len(labels)), np.tile(Y, len(labels)), [3, 1], by=by)


def test_labels_keep_their_types(path):
    paris, noon = zoneinfo.ZoneInfo("Europe/Paris"), datetime.datetime(2024, 5, 1, 12)
    labels = ["NaN", "1", 'µ"\n', 1, 2.0, np.inf, False, 2**70, ("a", (1, noon.date())), np.float32(0.1), np.str_("s")]
    labels += [noon, noon.replace(tzinfo=paris), noon.time(), datetime.timedelta(1, 2, 3), pd.Timedelta(5, "h")]
    labels += [
        pd.Timestamp("2024-01-01 00:00:00.000000001", tz=paris),
        np.datetime64("2023-02"),
        np.timedelta64(7, "s"),
    ]
    assert list(map(repr, again(with_labels(labels), path).groups)) == list(map(repr, labels))


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    made("plain")[0].save(path)
    before = path.read_bytes()
    with pytest.raises(TypeError, match="of type Colour, which a file cannot hold"):
        with_labels(list(enum.IntEnum("Colour", "red green"))).save(path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        made("tied")[0].save(path)
    monkeypatch.setattr(document, "_MOST_VALUES", 100)
    with pytest.raises(ValueError, match="the limit is 100"):
        made("tied")[0].save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_again_keeps_a_link_and_the_permissions(path):
    path.touch(0o600)
    (link := path.with_name("link")).symlink_to(path)
    made("plain")[0].save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert jl.load(path).names == ("a", "tau")


def signed(text):
    """As the manual tells another program to."""
    first, *rest = text.splitlines()
    return "\n".join([re.sub("[0-9a-f]{64}", hashlib.sha256("".join(rest).encode()).hexdigest(), first), *rest])


DAMAGE = {
    "empty": (lambda text: "", "not a saved fit"),
    "other JSON": (lambda text: '{"a": 1,\n"b": 2}', "not a saved fit"),
    "cut": (lambda text: text[:-9], "damaged: it was cut short"),
    "digit": (lambda text: text.replace("[3.", "[4.", 1), "damaged: it was cut short or changed"),
    "checksum": (lambda text: text.replace("sha256", "sha"), "damaged"),
    "later": (lambda text: text.replace('"version": 1', '"version": 2'), "version 2 .* Upgrade"),
    "size": (lambda text: signed(text.replace('"shape":[5]', '"shape":[6]', 1)), r"damaged: .* \(6,\) has 5"),
    "shape": (lambda text: signed(text.replace('"shape":[5,5]', '"shape":[25]')), "damaged: covariance has the shape"),
    "entry": (lambda text: signed(text.replace('"roles"', '"parts"')), "damaged: it lacks 'roles'"),
}


@pytest.mark.parametrize(("change", "words"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_reported(change, words, path):
    path.write_text(change((KEPT / "version_1_tied.json").read_text()))
    with pytest.raises(ValueError, match=words):
        jl.load(path)


def test_other_line_ends_are_no_damage(path):
    path.write_text((KEPT / "version_1_tied.json").read_text(), newline="\r\n")
    assert jl.load(path)["d"] == 0.5


def test_a_batch_keeps_the_labels_of_its_stack(path):
    fits = made("batch")[0]
    found = fits.to_xarray()
    xr.testing.assert_identical(found.rss.coords.to_dataset(), stack().isel(time=0, drop=True).coords.to_dataset())
    assert found.cov.dims == ("y", "day", "parameter", "other_parameter")
    assert found.value.sel(y=1.5, day="2024-01-02", parameter="a") == fits["a"][1, 1]
    assert found.status.sel(y=1.5, day="2024-01-03") == jl.Status.SKIPPED
    assert fits.to_frame().index.names == ["y", "day", "parameter"]
    assert fits.to_frame().value[1.5, pd.Timestamp("2024-01-02"), "a"] == fits["a"][1, 1]
    loaded = again(fits, path)
    xr.testing.assert_identical(loaded.to_xarray(), found)
    pd.testing.assert_frame_equal(loaded.to_frame(), fits.to_frame())


def test_rows_keep_a_pandas_index_or_a_stacked_dimension(path):
    def lines(rows):
        return again(jl.batch(lambda y: jl.curve_fit(decay, T, y, [3, 1], sigma=0.1), rows), path)

    rows = stack().stack(pixel=["y", "day"]).transpose("pixel", "time")
    for fits in lines(rows), lines(rows.to_pandas()):
        assert fits.to_frame().index.droplevel("parameter")[::2].equals(rows.indexes["pixel"])
        assert fits.to_frame().index.names == ["y", "day", "parameter"]
        assert fits.to_xarray().rss.sel(y=0.5, day="2024-01-02").item() == fits.rss[1]
    clashing = lines(rows.to_pandas().set_axis(pd.Index(list("uvwxyz"), name="t"))).to_xarray()
    assert clashing.t_.sel(t="v", parameter="tau") == fits.tvalues[1, 1]
    assert lines(rows.values).to_xarray().value.dims == ("dim_0", "parameter")


def test_one_fit_and_groups_make_datasets():
    fit, fits = made("tied")[0], made("grouped")[0]
    assert fit.to_xarray().cov.sel(parameter="a[1]", other_parameter="tau") == fit.cov[1, 2]
    assert fits.to_xarray().stderr.sel(group="a", parameter="tau") == fits.loc["a"].stderr[1]
    crossed = jl.curve_fit(decay, *LONG, [3, 1], by={"run": RUNS, "is_a": RUNS == "a"})
    assert crossed.to_xarray().rss.sel(run="a", is_a=True).item() == crossed.rss[1]
