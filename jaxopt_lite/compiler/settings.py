"""JAX's settings and caches: which settings our code runs under, and how our caches follow JAX's."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import jax
from jax.api_util import debug_info
from jax.extend import linear_util
from jax.extend.backend import register_backend_cache

from jaxopt_lite.compiler.callback import original
from jaxopt_lite.compiler.platform import beside, has_accelerator

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
Class = TypeVar("Class", bound=type)
Function = TypeVar("Function", bound=Callable[..., Any])
Modes = tuple[tuple[Any, Any], ...]  # pairs of a setting's context manager and its value

_GUARDS = jax.transfer_guard_host_to_device, jax.transfer_guard_device_to_device, jax.transfer_guard_device_to_host
# Each checking mode that sound numerical code would trip, and the value that turns it off.
_STANDARD: Modes = (
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.debug_nans, False),
    (jax.debug_infs, False),
    *((guard, "allow") for guard in _GUARDS),
)
# The thread guard exists to stay with one thread.
_INHERITED = [s for s in vars(jax).values() if isinstance(s, type(jax.enable_x64)) and s is not jax.thread_guard]

_suspended: ContextVar[Modes] = ContextVar("suspended", default=())
# JAX keys this memo on the settings that it keys its own traces on. It answers four times as fast as `jit.trace`.
_token = linear_util.cache(lambda _: object())
_ANYTHING = linear_util.wrap_init(print, debug_info=debug_info("settings", print, (), {}))


def standard_modes(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Turns JAX's checking modes off for our own code, which broadcasts, promotes and uses NaN on purpose.

    It belongs on each public function, and on each rule that JAX calls later. `callers_modes` turns them on again.
    The default device also follows the function's arguments, as in `beside`. An error that a function raised in a
    callback comes out as itself.
    """

    @functools.wraps(function)
    def standard(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        checks = [(setting, value) for setting, off in _STANDARD if (value := setting.value) and value != off]
        if _is_jit_disabled():
            checks.append((jax.disable_jit, True))
        try:
            if not checks and not has_accelerator():
                return function(*args, **kwargs)
            off = [(setting, dict(_STANDARD).get(setting, False)) for setting, _ in checks]
            with _applied(off, _suspended.get() + tuple(checks)), beside((args, kwargs)):
                return function(*args, **kwargs)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if (raised := original(error)) is None:
                raise
        raise raised

    return standard


def standard_methods(cls: Class) -> Class:
    """`standard_modes` on each public method and property of a class, and on its indexing."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name != "__getitem__":
            continue
        if isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(standard_modes(member.fget)))
        elif isinstance(member, FunctionType):
            setattr(cls, name, standard_modes(member))
    return cls


def callers_modes() -> contextlib.ExitStack:
    """A context for the user's own code, in which the modes that `standard_modes` turned off are on again.

    Transfer guards stay off, since we choose where the arguments of that code lie.
    """
    return _applied((mode for mode in _suspended.get() if mode[0] not in _GUARDS), ())


def _applied(modes: Iterable[tuple[Any, Any]], suspended: Modes) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    stack.callback(_suspended.reset, _suspended.set(suspended))
    for setting, value in modes:
        stack.enter_context(setting(value))
    return stack


def with_these_settings(function: Callable[..., Returned]) -> Callable[..., Returned]:
    """The function, for another thread to run under this thread's settings. JAX keeps them for each thread apart."""
    modes = [*((setting, setting.value) for setting in _INHERITED), (jax.disable_jit, _is_jit_disabled())]

    def inheriting(*args: Any) -> Returned:
        with _applied(modes, ()):
            return function(*args)

    return inheriting


def _is_jit_disabled() -> bool:
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


def settings_key() -> Hashable:
    """Stands for every setting that can change what a function traces to."""
    return _token(_ANYTHING), jax.default_prng_impl.value, jax.legacy_prng_key.value, _suspended.get()


def cache(size: int) -> Callable[[Function], Function]:
    """`functools.lru_cache`, which `jax.clear_caches()` empties."""

    def decorate(function: Any) -> Any:
        cached = functools.lru_cache(size)(function)
        register_backend_cache(cached, f"{function.__module__}.{function.__name__}")
        return cached

    return decorate
