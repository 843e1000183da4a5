"""What to say of a function that JAX cannot trace: the line at fault, and its `jax.numpy` form."""

import re
import traceback

import jax
import jax.numpy as jnp

TRACER_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_LIBRARIES = ("jax", "jaxopt_lite", "numpy", "scipy", "pandas")


def is_a_check(error: Exception) -> bool:
    """Whether this comes from a checking mode of JAX that the user has turned on, and NumPy would only hide it."""
    return re.search(r"jax[._]numpy_(rank|dtype)_promotion", str(error)) is not None


def explain(error: Exception) -> str:
    """The message for one of `TRACER_ERRORS`, where the host cannot stand in."""
    return f"The function must be written with jax.numpy, so that JAX can trace it. Change {advice(error)}"


def closed_over(hint: str, cause: Exception | None) -> Exception:
    """The error for a function that fails on the host for want of a traced value. `cause` is why it was sent there."""
    if cause is not None and not isinstance(cause, TRACER_ERRORS) and not isinstance(cause.__cause__, TRACER_ERRORS):
        return cause  # which is more likely a plain mistake
    return TypeError(
        "JAX cannot trace the function, and it cannot run on the host either, since it closes over a value that jit, "
        f"vmap, grad or batch is tracing. Pass that value in args or xdata, or change {hint}"
    )


def advice(error: Exception) -> str:
    """The last of the user's lines on the way to an error, and what to write there."""
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    where = traceback.StackSummary.extract(iter(frames[-1:]))
    place = f"this line:\n{''.join(where.format())}" if frames else "the function. "
    return place + _remedy(error, "".join(frame.line or "" for frame in where))


def _remedy(error: Exception, line: str) -> str:
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return "Write jnp.where(condition, a, b) in place of `if`, and jnp.maximum in place of max."
    if isinstance(error, jax.errors.NonConcreteBooleanIndexError):
        return "Write jnp.where(mask, values, 0) in place of values[mask]."
    if re.search(r"\]\s*[-+*/]?=(?!=)", line):
        return "Write values = values.at[i].set(a), on a jax.numpy array, in place of values[i] = a."
    if re.search(r"\b(solve_ivp|odeint)\(", line):
        return "Integrate with diffrax, whose solvers JAX can differentiate."
    calls = dict.fromkeys(re.findall(r"\b(np|numpy|math)\.(\w+)\(", line))
    swaps = [f"jnp.{name} in place of {module}.{name}" for module, name in calls if hasattr(jnp, name)]
    wanted = ", ".join(swaps) or "jnp and jax.scipy functions in place of NumPy, SciPy, math and float()"
    return f"Add `import jax.numpy as jnp`, and write {wanted}."
