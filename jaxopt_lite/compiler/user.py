"""The one place where a user's function is called: traced if JAX can, and otherwise on the host."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxopt_lite.compiler.host_call import call_on_host
from jaxopt_lite.compiler.host_function import HostFunction, is_array
from jaxopt_lite.compiler.platform import full_precision
from jaxopt_lite.compiler.settings import callers_modes
from jaxopt_lite.compiler.untraceable import TRACER_ERRORS, advice, closed_over, is_a_check


class Rehearsed(Exception):
    """A rehearsal has made all the calls that it was for."""


@dataclass
class Script:
    """What the calls of `call_user` are to do during one run of a caller. They are known by their order."""

    refused: dict[int, str]  # those that JAX cannot trace, with the advice on each
    hosts: dict[int, HostFunction] = field(default_factory=dict)  # which a rehearsal finds for them
    tickets: dict[int, Any] | None = None  # None in a rehearsal
    count: int = 0
    failure: tuple[int, Exception] | None = None  # of another call
    cause: Exception | None = None  # of the last refusal

    @contextlib.contextmanager
    def followed(self, tickets: dict[int, Any] | None) -> Iterator[None]:
        self.tickets, self.count, self.failure = tickets, 0, None
        token, staging = _script.set(self), _is_staging.set(True)
        try:
            yield
        finally:
            _script.reset(token)
            _is_staging.reset(staging)


_is_staging = ContextVar("is_staging", default=False)
_recent: collections.deque[np.ndarray] = collections.deque(maxlen=16)
_compiled_in: list[np.ndarray] = []
_script: ContextVar[Script | None] = ContextVar("script", default=None)


def call_user(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` for any pytrees, under any transformation.

    Inside `stage`, an error goes up to it first, since it has the data with which to try again.
    """
    script = _script.get()
    index = 0 if script is None else script.count
    if script is not None:
        script.count += 1
    if script is None or index not in script.refused:
        token = _script.set(None)
        try:
            with full_precision(), callers_modes():
                return function(*args)
        except Exception as error:
            if is_a_check(error):
                raise
            if script is not None:
                script.failure = index, error
                raise
            cause = error
        finally:
            _script.reset(token)
        host = _sampled(function, args, advice(cause), cause)
        ticket = ticket_for(host)
    elif script.tickets is None:
        script.hosts[index] = host = _sampled(function, args, script.refused[index], script.cause)
        if len(script.hosts) == len(script.refused):
            raise Rehearsed
        return host.output.unflatten(host.witness.parts)
    else:
        host, ticket = script.hosts[index], script.tickets[index]
    return call_on_host(host, ticket, list(filter(is_array, jax.tree.leaves(args))))


def ticket_for(host: HostFunction) -> np.ndarray:
    """Under a transformation, the call may run after the last program that holds the ticket has gone."""
    ticket = host.ticket()
    is_callers_jit = not _is_staging.get() and isinstance(_peek.bind(ticket), jax.core.Tracer)
    (_compiled_in if is_callers_jit else _recent).append(ticket)
    return ticket


def _sampled(function: Callable[..., Any], args: Any, hint: str, cause: Exception | None) -> HostFunction:
    """An error from this call is the function's own."""
    leaves, tree = jax.tree.flatten(args)
    leaves = [_sample(leaf) if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
    try:
        with jax.core.eval_context():
            host = HostFunction(function, tree, leaves)
    except (*TRACER_ERRORS, jax.errors.UnexpectedTracerError):
        raise closed_over(hint, cause) from None
    host.advice = hint
    return host


def stand_in(kind: Any) -> np.ndarray:
    """For an array whose values are not known yet. They rise, as an integrator's times must."""
    size = math.prod(kind.shape)
    return np.linspace(1 / max(size, 1), 1, size).astype(kind.dtype).reshape(kind.shape)


def _sample(array: jax.Array) -> np.ndarray:
    """The values, or under `vmap` those of the first element."""
    if not isinstance(array, jax.core.Tracer):
        return np.asarray(array)
    token = _seen.set(seen := list[np.ndarray]())
    _peek.bind(array)
    _seen.reset(token)
    return seen[0] if seen else stand_in(array)


def _show(array: Any) -> Any:
    _seen.get([]).append(np.asarray(array))
    return array


def _peek_at_first(operands: Any, axes: Any) -> Any:
    if operands[0].size:
        _peek.bind(jax.lax.index_in_dim(operands[0], 0, axes[0], keepdims=False))
    return operands[0], axes[0]


_seen: ContextVar[list[np.ndarray]] = ContextVar("seen")
_peek = core.Primitive("jaxopt_lite_peek")  # the identity, which shows its operand if that is known
_peek.def_impl(_show)
_peek.def_abstract_eval(lambda kind: kind)
mlir.register_lowering(_peek, lambda context, array: [array])
ad.primitive_jvps[_peek] = lambda operands, tangents: (_peek.bind(*operands), *tangents)
batching.primitive_batchers[_peek] = _peek_at_first
