import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_lite as jl
from tests.cases import bowl, rosenbrock


def test_optax_lbfgs_gets_its_extra_arguments():
    assert_allclose(jl.minimize(rosenbrock, [-1.2, 1], method=optax.lbfgs()).x, 1, rtol=1e-6)


@pytest.mark.parametrize(
    "transformation",
    [
        optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(patience=3)),
        optax.chain(optax.clip(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 50))),
        optax.chain(optax.add_noise(0.01, 0.5, 0), optax.sgd(1e-4)),
        optax.inject_hyperparams(optax.rmsprop)(0.01),
    ],
    ids=["plateau", "schedule", "noise", "injected"],
)
def test_the_steps_are_those_of_a_plain_optax_loop(transformation):
    @jax.jit
    def step(x, state):
        value, gradient = jax.value_and_grad(rosenbrock)(x)
        updates, state = optax.with_extra_args_support(transformation).update(gradient, state, x, value=value)
        return x + updates, state

    x = jnp.array([-1.2, 1])
    result = jl.minimize(rosenbrock, x, method=transformation, maxiter=50, tol=0)
    state = transformation.init(x)
    for _ in range(50):
        x, state = step(x, state)
    assert_allclose(result.x, x, rtol=1e-9)


def test_a_transformation_sees_the_users_structure():
    method = optax.partition({"on": optax.sgd(0.25), "off": optax.set_to_zero()}, {"a": "on", "b": "off"})
    result = jl.minimize(lambda p: p["a"] ** 2 + p["b"] ** 2, {"a": 1, "b": 1}, method=method, maxiter=1, tol=0)
    assert result.x == {"a": 0.5, "b": 1}


def test_new_hyperparameters_compile_nothing(compilations):
    for rate in 0.1, 0.2, 0.3:
        result = jl.minimize(bowl, [4, 4], method=optax.adam(rate), maxiter=1, tol=0)
        assert_allclose(np.asarray(result.x), [4 + rate, 4 - rate])
    assert len(compilations) == 1


@pytest.mark.parametrize("blank", [0, False, np.float32(0)])
def test_a_state_that_starts_narrow_comes_to_hold_fractions(blank):
    def update(gradient, state, params):
        speed, last = 0.5 * state[0] + 0.3 * gradient, state[0]
        return -0.1 * (speed + last), (speed, last)

    method = optax.GradientTransformation(lambda _: (blank, blank), update)
    x, state = np.array([4.0, 4]), (0, 0)
    for _ in range(5):
        step, state = update(np.array([2 * x[0] - 4 - 2 * x[1], 4 * x[1] - 2 * x[0]]), state, x)
        x = x + step
    for found in five_steps(method):
        assert_allclose(found, x, rtol=1e-13)


def five_steps(method):
    yield jl.minimize(bowl, [4, 4], method=method, tol=0, maxiter=5).x
    yield jl.minimize_stochastic(lambda x, rows: bowl(x), [4, 4], np.zeros(1), method=method, epochs=5).x


def test_lookahead_gives_its_fast_parameters():
    method, params = optax.lookahead(optax.adam(0.1), 2, 0.5), optax.LookaheadParams.init_synced(jnp.full(2, 4.0))
    state = method.init(params)
    for _ in range(5):
        updates, state = method.update(jax.grad(bowl)(params.fast), state, params)
        params = optax.apply_updates(params, updates)
    for found in five_steps(method):
        assert_allclose(found, params.fast, rtol=1e-12)


@pytest.mark.parametrize(
    ("method", "extras"),
    [
        (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)), {}),
        (
            optax.chain(optax.clip(9), optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True)),
            {"grad_fn": lambda x, _: jax.grad(bowl)(x)},
        ),
        (optax.contrib.sophia(0.1), {"obj_fn": bowl}),
    ],
    ids=["sam", "opaque sam", "sophia"],
)
def test_a_transformation_gets_the_extra_arguments_that_it_takes(method, extras):
    x = jnp.full(2, 4.0)
    state, update = method.init(x), jax.jit(lambda x, state: method.update(jax.grad(bowl)(x), state, x, **extras))
    for _ in range(5):
        updates, state = update(x, state)
        x += updates
    for found in five_steps(method):
        assert_allclose(found, x, rtol=1e-12)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (optax.chain(optax.clip(1), optax.lookahead(optax.sgd(0.1), 2, 0.5)), "lookahead must be outermost"),
        (optax.contrib.differentially_private_aggregate(1, 1, key=0), "dpsgd"),
        (optax.GradientTransformation(lambda _: None, lambda g, state, x: (g, g)), "structure of its state"),
    ],
)
def test_what_cannot_work_is_refused_by_name(method, message):
    with pytest.raises(ValueError, match=message):
        jl.minimize(bowl, [4, 4], method=method)
