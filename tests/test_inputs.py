import collections
import gc
import signal
from decimal import Decimal
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_lite as jl
from jaxopt_lite.inputs.arrays import as_array
from jaxopt_lite.inputs.bounds import as_box
from tests.cases import LINE_COV, LINE_PARAMS, LINE_X, LINE_Y, line

FORMS = {
    "list": lambda a: a.astype(int).tolist(),
    "tuple": lambda a: tuple(a.tolist()),
    "uint8": lambda a: a.astype(np.uint8),
    "int16": lambda a: a.astype(np.int16),
    "float16": lambda a: a.astype(np.float16),
    "float32": lambda a: a.astype(np.float32),
    "big-endian": lambda a: a.astype(">f8"),
    "read-only": lambda a: np.broadcast_to(a, a.shape),
    "strided": lambda a: np.repeat(a, 2)[::2],
    "object": lambda a: a.astype(object),
    "unmasked": np.ma.array,
    "jax": jnp.asarray,
    "series": lambda a: pd.Series(a, index=[3, 0, 2, 1]),
    "nullable": lambda a: pd.Series(a).astype("Int64"),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_in_any_form_gives_the_clean_result(form):
    x, y = FORMS[form](LINE_X), FORMS[form](LINE_Y)
    popt, pcov = jl.curve_fit(line, x, y)
    assert_allclose(popt, LINE_PARAMS, rtol=1e-12)
    assert_allclose(pcov, LINE_COV, rtol=1e-12)


@pytest.mark.parametrize("form", sorted(FORMS.keys() - {"tuple"}))
def test_args_in_any_form_give_the_clean_result(form):
    result = jl.least_squares(lambda p, x, y: line(x, *p) - y, [0, 0], (FORMS[form](LINE_X), FORMS[form](LINE_Y)))
    assert_allclose(result.x, LINE_PARAMS, rtol=1e-12)


@pytest.mark.parametrize("form", FORMS)
def test_regressions_and_predictions_in_any_form(form):
    x, y = FORMS[form](LINE_X), FORMS[form](LINE_Y)
    for fit in jl.linear_regression(x, y), jl.curve_fit(line, LINE_X, LINE_Y):
        assert_allclose(fit.predict(x), line(LINE_X, *LINE_PARAMS), rtol=1e-12)


def test_timestamps_in_a_matrix():
    seconds = np.arange(1_700_000_000, 1_700_100_000, dtype=np.int32)
    fit = jl.linear_regression(seconds[:, None].view(np.matrix), 2.0 * seconds)
    assert fit.params.is_ready()  # or the caller could edit the arrays while they are read
    assert_allclose(fit.params[1], 2, rtol=1e-12)


def test_pairs_of_bounds_in_a_matrix():
    box = as_box(np.array([[1, 8], [2, 9]], np.uint8).view(np.matrix), np.zeros(2), pairs=True)
    assert_array_equal([box.lower, box.upper], [[1, 2], [8, 9]])


def gap(x, y):
    """Wraps around, overflows or rounds in each narrow type."""
    return jnp.mean(-x * x * x + (x - y) / 3)


def mean_of(data):
    def loss(mean, rows):
        return (mean - gap(*rows)) ** 2 / 2

    return jl.minimize_stochastic(loss, 0, data, method=optax.sgd(1.0)).x


ROUTES = {
    "args": lambda x, y: jl.root(lambda mean, x, y: mean - gap(x, y), 0, (x, y)).x,
    "jax args": lambda x, y: jl.root(lambda mean, x, y: mean - gap(x, y), 0, (jnp.asarray(x), jnp.asarray(y))).x,
    "data": lambda x, y: mean_of((x, y)),
    "batch": lambda x, y: jl.batch(gap, x[None], y[None]),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint64", "float16"])
def test_narrow_numbers_do_not_wrap_around(route, dtype):
    x, y = np.array([10.0, 100, 200]), np.array([255.0, 0, 201])
    assert_allclose(ROUTES[route](x.astype(dtype), y.astype(dtype)), gap(x, y), rtol=1e-13)


def test_labels_masks_and_keys_keep_their_meaning():
    def residuals(means, labels, y, drop, key, shift):
        return jnp.where(~drop, means[labels] - y - jax.random.normal(key) - -shift, 0)

    key = jax.random.PRNGKey(0)
    args = np.array([0, 0, 1, 1], np.uint8), LINE_Y, LINE_Y > 5, key, np.uint8(1)
    assert_allclose(jl.least_squares(residuals, [0, 0], args).x, 1 + jax.random.normal(key))
    assert_array_equal(jl.batch(lambda label: jnp.asarray(LINE_Y)[label], np.ma.array([3, 1], np.uint8)), [6, 3])


def test_bytes_do_not_turn_float32_training_into_float64():
    def loss(w, pixels):
        assert (pixels / 255).dtype == np.float32
        return jnp.mean(w * -pixels)

    result = jl.minimize_stochastic(loss, np.float32(0), np.array([100, 200], np.uint8), method=optax.sgd(1.0))
    assert result.x == 150


def test_masked_integers_in_a_batch_keep_their_digits():
    assert_array_equal(jl.batch(lambda x: x * x, np.ma.masked_equal(np.array([65535, 0], "u2"), 0)), [65535**2, np.nan])


def objects(*items):
    return np.array(items, object)


def test_objects_are_read_as_the_typed_array_is():
    z = objects(np.complex128(1 + 2j), np.complex64(3j), 4)
    for given in z, pd.Series(z), np.ma.array(z), [z[0], Fraction(3) * 1j, Decimal(4)], objects(z[0], 3j, Fraction(4)):
        assert_array_equal(as_array(given, "y"), [1 + 2j, 3j, 4])
    assert_array_equal(jl.batch(jnp.imag, z), [2, 3, 0])
    assert_array_equal(as_array(np.ma.array(objects(1j, "none"), mask=[0, 1]), "y"), [1j, np.nan])
    assert_array_equal(as_array([1, np.ma.masked, None], "y"), [1, np.nan, np.nan])
    assert as_array(objects(2**60 + 1, 0), "y")[0] == 2**60 + 1


LONG_CALLS = {
    "starts": lambda count: jl.curve_fit(line, LINE_X, LINE_Y, starts=np.ones((count, 2))),
    "a list of JAX arrays": lambda count: as_array([(jnp.ones(()), jnp.zeros(()))] * 10 * count, "x"),
}


@pytest.mark.parametrize("call", LONG_CALLS)
def test_ctrl_c_stays_a_keyboard_interrupt(call):
    LONG_CALLS[call](2)
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    gc.disable()  # Python ignores an exception in JAX's callback for the collector
    try:
        for _ in range(100):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 2e-3)
                LONG_CALLS[call](10_000)
    finally:
        gc.enable()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


SERIES, FRAME = pd.Series(LINE_Y), pd.DataFrame({"u": LINE_X, "v": LINE_Y})


def fit_line(*args):
    return jl.least_squares(lambda p, x, y: line(x, *p) - y, [0, 0], args)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_line(SERIES, SERIES[::-1]), r"args\[1\] has other index labels than args\[0\]"),
        (lambda: mean_of((SERIES, SERIES[::-1])), r"data\[1\] has other index"),
        (lambda: jl.batch(gap, SERIES, SERIES[::-1]), r"arrays\[1\] has other index"),
        (lambda: jl.batch(jnp.sum, FRAME, where=SERIES[::-1] > 2), "where has other index"),
        (lambda: jl.linear_regression({"u": LINE_X}, LINE_Y).predict({"u": SERIES, "v": SERIES[::-1]}), "other index"),
        (lambda: jl.curve_fit(line, LINE_X, LINE_Y).predict((SERIES, SERIES[::-1])), r"x\[1\] has other index"),
        (lambda: fit_line(FRAME, LINE_Y), r"args\[0\] is a DataFrame.*dict\(frame\).*to_numpy"),
        (lambda: jl.curve_fit(line, LINE_X, LINE_Y).predict(LINE_X, "prediction", sigma=FRAME[["v"]]), r"\(4, 1\)"),
        (lambda: mean_of(FRAME), "data is a DataFrame"),
        (lambda: fit_line(LINE_X, np.ma.masked_equal(LINE_Y, 2)), r"args\[1\] has masked values"),
        (lambda: fit_line(LINE_X, LINE_Y[:, None]), r"column of shape \(4, 1\).*ravel"),
        (lambda: fit_line(LINE_X[:, None], LINE_Y), r"column of shape \(4, 1\)"),
        (lambda: jl.minimize(lambda a: gap(a * LINE_X, LINE_Y[:, None]), 1), r"column of shape \(4, 1\)"),
        (lambda: mean_of((LINE_X, LINE_Y[:, None])), r"column of shape \(4, 1\)"),
    ],
)
def test_ambiguous_data_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_pairs_that_are_meant_are_allowed():
    def residual(mean, column, x):
        squares = jnp.sum(column**2, axis=1)
        return mean - jnp.mean((column - column.T) ** 2 + (x[:, None] - x) + (squares.reshape(-1, 1) - squares))

    assert_allclose(jl.root(residual, 0, (LINE_X[:, None], LINE_X)).x, 2 * LINE_X.var())
    layer = jl.minimize_stochastic(lambda w, x: jnp.mean(x * w), np.zeros(4), LINE_X[:, None], method=optax.sgd(4.0))
    assert_allclose(layer.x, -LINE_X.mean())


def test_pandas_labels_name_the_parameters():
    def fit(**options):
        return jl.curve_fit(line, LINE_X, LINE_Y, **options).params

    assert_allclose(fit(bounds=(-9, pd.Series({"b": 1, "a": 9}))), [1.5, 1])
    assert_allclose(fit(fixed=pd.Series({"b": 1})), [1.5, 1])
    with pytest.warns(jl.ConvergenceWarning):
        assert_array_equal(fit(p0=pd.DataFrame({"b": [2], "a": [0]}), maxiter=0), [0, 2])
    with pytest.warns(jl.ConvergenceWarning):
        assert_array_equal(fit(p0=[50, 50], starts=pd.DataFrame({"b": [2], "a": [0]}), maxiter=0), [0, 2])


def test_a_model_cannot_change_the_callers_table():
    def shifted(table, a, b):
        x = table["x"]
        x -= 1
        return line(x, a, b)

    table = {"x": LINE_X + 1}
    assert_allclose(jl.curve_fit(shifted, table, LINE_Y).params, LINE_PARAMS)
    assert_array_equal(table["x"], LINE_X + 1)


@pytest.mark.parametrize(
    "call",
    [
        jl.shard,
        lambda a: jl.minimize_stochastic(lambda w, x: jnp.sum(w * x), a, [1.0], method=optax.sgd(1.0), epochs=0).x,
        lambda a: jl.batch(lambda x: x, a),
    ],
)
def test_a_result_does_not_share_the_callers_memory(call):
    memory = np.ones(24)
    aligned = memory[-memory.ctypes.data % 64 // 8 :][:16]  # JAX uses such an array without copying it
    result = jax.block_until_ready(call(aligned))
    memory[:] = 0
    assert_array_equal(result, np.ones(16))


def wide(x, *p):
    return p[0] * x


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jl.minimize(jnp.sum, np.ones(10**5), history=True), "Lower maxiter to 1,341, or .* callback"),
        (
            lambda: jl.minimize_stochastic(gap, np.ones(10**5), [1], method=optax.sgd(1), epochs=2000, history=True),
            "Lower epochs to 1,341, or .* callback",
        ),
        (lambda: jl.batch(lambda x: jnp.outer(x, x), np.broadcast_to(1.0, (10**6, 1000))), "7450.6 GiB.*fit.stderr"),
        (lambda: jl.curve_fit(wide, LINE_X, LINE_Y, np.ones(5001)), "5,001 covariance.*least_squares"),
        (lambda: jl.curve_fit(wide, LINE_X, LINE_Y, np.ones(5001), fixed=["p[1]"]), "5,001 covariance"),
        (lambda: jl.linear_regression(np.ones((4, 10**6)), LINE_Y), "1,000,001 covariance.*least_squares"),
        (lambda: jl.linear_regression(dict.fromkeys(range(5000), "unread"), LINE_Y), "5,001 covariance"),
        (lambda: jl.uncertainty(jnp.sin, jl.Result(np.ones(5001), *[None] * 6)), "5,001 covariance"),
        (lambda: jl.curve_fit(line, LINE_X, LINE_Y, bounds=(0, 2), starts=2**21), "limit is 1,048,576. Narrow"),
    ],
)
def test_what_would_not_fit_in_memory_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_args_that_are_not_data_reach_the_function_as_they_are():
    def cost(x, kind, order, transform, options):
        assert (kind, options) == ("even", {"target": 2.0})
        return sum((transform(x) - options["target"]) ** 2 for _ in range(order))

    assert_allclose(jl.minimize(cost, 1, ("even", 2, jnp.exp, {"target": 2.0})).x, np.log(2))


def test_x_has_the_structure_and_dtypes_of_the_start():
    pair = collections.namedtuple("pair", "u v")
    start = {"w": np.zeros((2, 3), np.float32), "p": pair(1, 2.0)}
    x = jl.minimize(lambda x: jnp.sum((x["w"] - 1) ** 2) + (x["p"].u - 3) ** 2 + (x["p"].v - 4) ** 2, start).x
    assert (x["w"].shape, x["w"].dtype, x["p"].u.dtype) == ((2, 3), np.float32, np.float64)
    assert_allclose([*x["w"].ravel(), *x["p"]], [1] * 6 + [3, 4], rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"ydata": [1, np.nan, 2, np.nan]}, ValueError, "ydata has NaN at rows 1 and 3. Remove"),
        ({"ydata": [1, None, 2, 3]}, ValueError, "ydata has NaN at row 1"),
        ({"ydata": pd.Series([1, pd.NA, 2, 3], dtype="Int64")}, ValueError, "ydata has NaN at row 1"),
        ({"xdata": [0, 1, np.inf, 3]}, ValueError, "xdata has infinity at row 2"),
        ({"xdata": [], "ydata": []}, ValueError, "xdata is empty"),
        ({"xdata": LINE_X[:3]}, ValueError, r"shape \(3,\), but ydata has shape \(4,\)"),
        ({"xdata": LINE_X[:1]}, ValueError, r"shape \(1,\), but ydata has shape \(4,\)"),
        ({"ydata": LINE_Y[:, None]}, ValueError, r"ydata has shape \(4, 1\).*ravel"),
        ({"xdata": LINE_X[:, None]}, ValueError, r"shape \(4, 1\), but ydata.*ravel"),
        ({"xdata": list("abcd")}, TypeError, "xdata holds text"),
        ({"xdata": pd.Series(["0", "1", "2", "3"])}, TypeError, "xdata holds '0'"),
        ({"xdata": pd.date_range("2020", periods=4)}, TypeError, "xdata holds dates"),
        ({"xdata": objects(*map(np.timedelta64, range(4), "smhD"))}, TypeError, "xdata holds dates or durations"),
        ({"xdata": [0.0, 1, 2, np.timedelta64(3, "s")]}, TypeError, "xdata holds dates or durations"),
        ({"xdata": np.ma.array(np.arange(4).astype("m8[s]"), mask=[1, 0, 0, 0])}, TypeError, "xdata holds dates"),
        ({"xdata": 17 * 10**17 + 100 * np.arange(4)}, ValueError, "xdata holds integers near 1.7e.18.*offset"),
        ({"xdata": np.zeros(4, [("t", float)])}, TypeError, "xdata is a structured array"),
        ({"xdata": [pd.Series(LINE_X), pd.Series(LINE_X)[::-1]]}, ValueError, r"xdata\[1\] has other index"),
        ({"ydata": [np.ma.masked_equal(LINE_Y, 2)]}, ValueError, r"ydata has NaN at position \(0, 2\)"),
        ({"starts": pd.DataFrame({"a": [1], "c": [1]})}, ValueError, "starts names 'c'"),
        ({"fixed": np.array(["a", "b"])}, ValueError, "Every parameter is fixed"),
        ({"xdata": [[0, 1], [2]]}, ValueError, "xdata has rows of different lengths"),
        ({"sigma": [1, 0, 1, 1]}, ValueError, "sigma is zero or negative at row 1"),
        ({"sigma": np.ones((4, 1))}, ValueError, r"sigma has shape \(4, 1\)"),
        ({"p0": [1, np.nan]}, ValueError, "p0 has NaN at row 1"),
        ({"p0": [1]}, ValueError, "p0 has 1 value, but f takes the parameters a and b"),
        ({"p0": [1, 2, 3]}, ValueError, "p0 has 3 values"),
        ({"f": lambda x, *p: p[0] * x}, ValueError, "Give p0"),
        ({"f": lambda x, a: None}, TypeError, "f returned None"),
        ({"p0": {"c": 1}}, ValueError, "p0 names 'c', but the parameters of f are a and b"),
        ({"fixed": ["a", "b"]}, ValueError, "Every parameter is fixed"),
        ({"bounds": {"a": 0}}, ValueError, "bounds for a must be a pair"),
        ({"p0": [1, 1], "bounds": (2, 3)}, ValueError, "p0 is outside the bounds"),
        ({"starts": "many"}, ValueError, 'is not "auto"'),
        ({"sigma": np.ones((4, 4))}, ValueError, "positive definite"),
        ({"sigma": np.tri(4)}, ValueError, "symmetric"),
        ({"sigma": np.inf}, ValueError, "nothing to fit"),
        ({"ydata": 1j * LINE_Y}, TypeError, "both complex"),
        ({"ydata": -LINE_Y, "noise": "poisson"}, ValueError, "ydata is negative at rows 0, 1, 2 and 3"),
        ({"sigma": 1, "noise": "poisson"}, ValueError, "Leave out sigma"),
        ({"nan_policy": "propagate"}, ValueError, "nan_policy='propagate'"),
        ({"xdata": pd.Series(LINE_X)[::-1], "ydata": pd.Series(LINE_Y)}, ValueError, "another order"),
        ({"args": (1,)}, TypeError, "functools.partial"),
        ({"maxfev": 9, "maxiter": 9}, TypeError, "maxfev is SciPy's name"),
        ({"method": "newton"}, ValueError, "'gauss-newton', 'lm'"),
    ],
)
def test_bad_fits(changes, error, message):
    with pytest.raises(error, match=message):
        jl.curve_fit(**{"f": line, "xdata": LINE_X, "ydata": LINE_Y} | changes)


@pytest.mark.parametrize(
    ("solver", "fun", "x0", "error", "message"),
    [
        (jl.minimize, lambda x: x**2, [1, 2], ValueError, r"shape \(2,\), but minimize needs a scalar"),
        (jl.minimize, lambda x: (x**2, 2 * x), 1, TypeError, "returned tuple"),
        (jl.minimize, lambda x: 1j * x, 1, TypeError, "complex"),
        (jl.minimize, jnp.sum, [1, np.inf], ValueError, "x0 has infinity at row 1"),
        (jl.minimize, jnp.sum, {"a": np.nan}, ValueError, r"x0\['a'\] has NaN"),
        (jl.minimize, jnp.sum, [], ValueError, "x0 is empty"),
        (jl.minimize, jnp.sum, None, ValueError, "x0 is None"),
        (jl.minimize, jnp.sum, [1j], TypeError, "Return a real cost"),
        (jl.least_squares, lambda x: x * np.zeros(0), 1, ValueError, "no residuals"),
    ],
)
def test_bad_problems(solver, fun, x0, error, message):
    with pytest.raises(error, match=message):
        solver(fun, x0)
