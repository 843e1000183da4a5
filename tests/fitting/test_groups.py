"""`by=` and `shared=`."""

import pickle

import jax
import jax.numpy as jnp
import lmfit
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxopt_lite as jl

START = [10.0, 1.5, 0.5]


def decay(t, a, tau, c):
    return a * jnp.exp(-t / tau) + c


def table(count, seed=0, lengths=(10, 30)):
    rng = np.random.default_rng(seed)
    group = np.arange(count).repeat(rng.integers(*lengths, count))
    t = rng.uniform(0, 10, len(group))
    y = rng.normal(np.asarray(decay(t, 10 + group % 7, 2, 1)), 0.2)
    return pd.DataFrame({"run": [f"R{i}" for i in group], "t": t, "y": y}).sample(frac=1, random_state=seed)


DF = table(3)


def assert_like_single_fits(fits, df, f=decay, p0=START, most=3, **options):
    for place, label in enumerate(fits.groups[:most]):
        rows = df[df.run == label]
        alone = jl.curve_fit(f, rows.t, rows.y, p0, **options)
        assert_allclose([fits.params[place], fits.stderr[place]], [alone.params, alone.stderr], rtol=1e-5)
        assert fits.dof[place] == alone.dof
        assert_allclose(fits.aic[place], alone.aic, rtol=1e-6)


def test_each_group_gets_the_fit_that_it_would_alone():
    fits = jl.curve_fit(decay, DF.t, DF.y, by=DF.run)
    assert fits.groups == tuple(DF.run.unique())
    assert_like_single_fits(fits, DF)
    one, rows = fits.loc["R1"], DF[DF.run == "R1"]
    assert type(one) is jl.Fit and np.array_equal(one.data.x, rows.t)
    assert_allclose(one.residuals, rows.y - decay(rows.t.to_numpy(), *one.params), atol=1e-12)
    assert_allclose(fits.residuals[(DF.run == "R1").to_numpy()], one.residuals, atol=1e-12)
    frame = fits.to_frame()
    assert frame.index.names == ["run", "parameter"]
    assert_allclose(frame.loc["R1"].to_numpy(float), one.to_frame().to_numpy(float))
    assert_allclose(pickle.loads(pickle.dumps(fits)).loc["R1"].predict([1.0]), one.predict([1.0]))
    assert "R1" in str(fits) and "3 of 3 groups succeeded" in str(fits)


def test_many_groups_of_very_different_lengths():
    df = pd.concat([table(40), table(1, 1, (3000, 3001)).assign(run="long")], ignore_index=True)[::-1]
    fits = jl.curve_fit(decay, df.t, df.y, START, by=df.run)
    assert_like_single_fits(fits, df)
    assert sum(bucket.rows.size for bucket in fits._grouping.buckets) < 41 * 3000 / 2


@pytest.mark.parametrize(
    "f",
    [
        lambda t, a, b: a * (t - t.mean()) + b,
        lambda t, a, b: a * t / len(t) + b,
        lambda t, a, b: a * t[::-1] + b,
        lambda t, a, b: a * jnp.cumsum(t[::-1])[::-1] + b,
    ],
)
def test_a_model_that_mixes_rows_is_not_padded(f):
    assert_like_single_fits(jl.curve_fit(f, DF.t, DF.y, [1, 1], by=DF.run), DF, f, [1, 1], most=2)


def test_gaps_weights_and_labels_of_several_columns():
    df = DF.assign(day=DF.run.map({"R0": 1, "R1": 1, "R2": 2}), y=DF.y.where(DF.t < 9))
    df.loc[df.index[0], "run"] = None
    fits = jl.curve_fit(
        lambda x, a, tau, c: decay(x.t, a, tau, c), df, df.y, START, 0.2, by=df[["day", "run"]], nan_policy="omit"
    )
    assert set(fits.groups) == {(1, "R0"), (1, "R1"), (2, "R2")}
    assert fits.to_frame().index.names == ["day", "run", "parameter"]
    assert fits.nobs.sum() == len(df.dropna()) == np.isfinite(fits.residuals).sum()
    rows = df[df.run == "R2"].dropna()
    assert_allclose(fits.loc[2, "R2"].cov, jl.curve_fit(decay, rows.t, rows.y, START, 0.2).cov, rtol=1e-5)


def test_a_group_that_fails_is_named_and_spoils_no_other(scratch):
    y = DF.y.where(DF.run != "R1")
    with pytest.warns(jl.ConvergenceWarning, match="2 of 3 groups succeeded. In group R1") as caught:
        fits = jl.curve_fit(decay, DF.t, y, START, by=DF.run, nan_policy="omit")
    assert len(caught) == 1 and not fits.loc["R1"].success
    assert_allclose(fits.loc["R0"].params, jl.curve_fit(decay, DF.t, DF.y, START, by=DF.run).loc["R0"].params)
    jl.plot.fit(fits)
    legend = " ".join(text.get_text() for ax in plt.gcf().axes if ax.get_legend() for text in ax.get_legend().texts)
    assert "R0" in legend and "R1 (failed)" in legend


def test_a_global_fit_matches_lmfit():
    fit, runs = jl.curve_fit(decay, DF.t, DF.y, by=DF.run, shared=["tau"]), dict(list(DF.groupby("run")))
    params = lmfit.create_params(tau=1.5, **{f"{name}{run}": 1 for name in "ac" for run in runs})

    def residuals(p):
        return np.concatenate(
            [p[f"a{k}"] * np.exp(-g.t / p["tau"].value) + p[f"c{k}"].value - g.y for k, g in runs.items()]
        )

    theirs = lmfit.minimize(residuals, params, xtol=1e-13, ftol=1e-13)
    found = [[theirs.params[name] for name in (f"a{run}", "tau", f"c{run}")] for run in fit.groups]
    assert_allclose(fit.params, [[p.value for p in row] for row in found], rtol=1e-6)
    assert_allclose(fit.stderr, [[p.stderr for p in row] for row in found], rtol=1e-4)
    assert_allclose(fit.cov[0, 0, 1] / fit.stderr[0, 0] / fit.stderr[0, 1], found[0][0].correl["tau"], rtol=1e-4)
    assert (fit.dof, fit.nobs, fit.success.shape) == (theirs.nfree, len(DF), ())
    assert_allclose([fit.rss, np.sum(fit.residuals**2)], theirs.chisqr)
    assert (fit["tau"].shape, fit["a"].shape) == ((), (3,))
    assert_allclose(fit.loc["R2"].conf_int(), fit.conf_int()[fit.groups.index("R2")])
    assert [line.split()[0] for line in str(fit).splitlines()[1:3]] == ["tau", f"a[{fit.groups[0]}]"]

    apart = jl.curve_fit(decay, DF.t, DF.y, fit, by=DF.run)
    with pytest.raises(ValueError, match="differs between the groups"):
        jl.curve_fit(decay, DF.t, DF.y, apart, by=DF.run, fixed=["c"])
    test = jl.compare(fit, apart)
    assert test.dof == 2
    assert_allclose(test.statistic, (fit.rss / apart.rss.sum() - 1) * apart.dof.sum() / 2)


def as_one_curve(df, fit, **options):
    """The same global fit, written with arrays."""
    group, count = df.run.map({label: i for i, label in enumerate(fit.groups)}).to_numpy(), len(fit.groups)
    start = {"a": np.full(count, 10.0), "tau": 1.5, "c": np.ones(count)}
    return jl.curve_fit(lambda t, a, tau, c: decay(t, a[group], tau, c[group]), df.t, df.y, start, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"noise": "poisson"}, {"sigma": 0.3, "sigma_x": 0.05}, {"bounds": {"c": (1, None)}}]
)
def test_a_global_fit_is_the_fit_of_one_long_curve(options):
    df = DF.assign(y=np.round(DF.y)) if "noise" in options else DF
    fit = jl.curve_fit(decay, df.t, df.y, [10, 1.5, 1], by=df.run, shared="tau", **options)
    whole, places = as_one_curve(df, fit, **options), np.array([[0, 3, 4], [1, 3, 5], [2, 3, 6]])
    assert_allclose([fit.params, fit.stderr], [whole.params[places], whole.stderr[places]], rtol=1e-5)
    assert_allclose(fit.aic, whole.aic)
    assert_allclose(fit.conf_int(method="profile"), whole.conf_int(method="profile")[places], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"noise": "poisson"}])
def test_a_large_global_fit_is_sparse_and_right(options):
    df = table(600).assign(y=lambda df: np.round(10 * df.y))
    fit = jl.curve_fit(decay, df.t, df.y, {"tau": 1.0}, by=df.run, shared="tau", **options)
    # The profile of the shared parameter, by separate fits, gives its value and its error.
    step, costs = fit.stderr[0, 1], []
    for tau in fit["tau"] + step * np.array([-1, 0, 1]):
        costs.append(jl.curve_fit(decay, df.t, df.y, fit, by=df.run, fixed={"tau": tau}, **options).rss.sum())
    variance = 1 if options else fit.rss / fit.dof
    assert_allclose(costs[1], fit.rss, rtol=1e-8)
    assert_allclose((np.array(costs) - fit.rss) / variance, [1, 0, 1], atol=0.03)


@pytest.mark.slow
def test_a_group_that_leaves_its_own_parameters_open_costs_the_others_nothing():
    df = pd.concat([DF, pd.DataFrame({"run": ["lone"], "t": [1.0], "y": [5.0]})], ignore_index=True)
    fit, without = (jl.curve_fit(decay, d.t, d.y, START, by=d.run, shared="tau") for d in (df, DF))
    assert fit.dof == without.dof and "In group lone: The data does not determine a" in fit.message
    assert_allclose(fit.stderr[:3], without.stderr, rtol=1e-5)
    assert np.isinf(fit.loc["lone"].stderr).tolist() == [True, False, True]


@pytest.mark.slow
def test_a_group_with_no_data_left_drops_out_of_a_global_fit():
    rest = DF[DF.run != "R1"]
    fit = jl.curve_fit(decay, DF.t, DF.y.where(DF.run != "R1"), START, by=DF.run, shared="tau", nan_policy="omit")
    without = jl.curve_fit(decay, rest.t, rest.y, START, by=rest.run, shared="tau")
    assert (fit.nobs, fit.dof) == (without.nobs, without.dof) and "In group R1" in fit.message
    assert_allclose(fit.loc["R0"].stderr, without.loc["R0"].stderr, rtol=1e-5)


@pytest.mark.slow
def test_groups_keep_their_bounds_through_jit_and_a_batch_of_them_says_what_it_is():
    def solve(y):
        return jl.curve_fit(decay, DF.t, y, [10, 1.5, 1], by=DF.run, bounds={"c": (1, None)}, starts=0)

    assert jax.jit(solve)(DF.y.to_numpy()).conf_int()[:, 2].min() == 1
    many = jax.vmap(solve)(np.stack([DF.y, 2 * DF.y]))
    assert repr(many).startswith("GroupedFit")
    with pytest.raises(ValueError, match="batch of fits of groups"):
        many.to_frame()


@pytest.mark.slow
@pytest.mark.parametrize("shared", [None, "tau"])
def test_groups_follow_jit_and_grad(shared):
    def tau(y):
        return jl.curve_fit(decay, DF.t.to_numpy(), y, START, by=DF.run.to_numpy(), shared=shared, starts=0)[
            "tau"
        ].sum()

    y, direction = DF.y.to_numpy(), np.random.default_rng(0).normal(size=len(DF))
    value, gradient = jax.jit(jax.value_and_grad(tau))(y)
    assert_allclose(value, tau(y), rtol=1e-7)
    assert_allclose(gradient @ direction, (tau(y + 1e-3 * direction) - tau(y - 1e-3 * direction)) / 2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"by": "run"}, TypeError, "not its name"),
        ({"by": DF.run.to_numpy()[1:]}, ValueError, "one for each row"),
        ({"by": DF.run.sort_index()}, ValueError, "index labels"),
        ({"by": DF.run.where(DF.t < 9)}, ValueError, "no label at row"),
        ({"shared": "tau"}, ValueError, "by="),
        ({"by": DF.run, "shared": ["rate"]}, ValueError, "'rate'"),
        ({"by": DF.run, "shared": "c", "fixed": {"c": lambda a: a / 9}}, ValueError, "tied to a parameter that is not"),
    ],
)
def test_bad_groups_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        jl.curve_fit(decay, DF.t, DF.y, START, **options)
