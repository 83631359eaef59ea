"""Converters for RNN, GRU and LSTM: one product for all inputs, then a scan for each direction."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.errors import BadValue, Unsupported
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.elementwise import hard_sigmoid
from tvmops.frontends.onnx.operators.operands import (
    counting,
    filled,
    require_choice,
    require_shape,
    widened,
    within,
)
from tvmops.graph.control_flow import scan

Activation = Callable[[Any], Any]
Step = Callable[[Sequence[Any], Any], tuple[Any, ...]]
"""From the states, and one step's share of the input product, to the new states."""

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "softsign": (ops.softsign, ()),
    "softplus": (ops.softplus, ()),
    "elu": (lambda x, alpha: ops.elu(x, alpha=alpha), (1.0,)),
    "leakyrelu": (lambda x, alpha: ops.leaky_relu(x, negative_slope=alpha), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: ops.where(x > alpha, x, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (hard_sigmoid, (0.2, 0.5)),
}
"""Each with the defaults of its alpha and its beta, as far as it has them."""


@dataclass(frozen=True)
class _Direction:
    """What a cell is made from. Matrices have a column, and biases an entry, for each gate unit."""

    number: int
    recurrence: Any
    input_bias: Any
    recurrent_bias: Any
    activations: Sequence[Activation]
    clipped: Activation


Cell = Callable[[_Direction], tuple[Any, Step]]
"""Gives the bias that can be added before the loop, and the step."""


@converts("RNN")
def _rnn(
    site: Site,
    *,
    activation_alpha: Any = (),
    activation_beta: Any = (),
    activations: Any = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> Any:
    def cell(d: _Direction) -> tuple[Any, Step]:
        def step(states: Sequence[Any], given: Any) -> tuple[Any, ...]:
            return (d.activations[0](d.clipped(given + states[0] @ d.recurrence)),)

        return d.input_bias + d.recurrent_bias, step

    # The schema's default names two functions even for one direction, and some files copy it.
    names = activations and activations[: len(reversals(direction))]
    functions = _activations(names, ("tanh",), activation_alpha, activation_beta, direction)
    return _layer(site, cell, 1, 1, functions, clip, direction, hidden_size, layout)


@converts("GRU")
def _gru(
    site: Site,
    *,
    activation_alpha: Any = (),
    activation_beta: Any = (),
    activations: Any = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Any:
    def cell(d: _Direction) -> tuple[Any, Step]:
        (f, g), size = d.activations, len(d.recurrence)
        gates, new = slice(2 * size), slice(2 * size, None)

        def step(states: Sequence[Any], given: Any) -> tuple[Any, ...]:
            (h,) = states
            if linear_before_reset:
                seen = h @ d.recurrence + d.recurrent_bias
                update, reset = (
                    f(d.clipped(a + b)) for a, b in zip(_parts(given, 3)[:2], _parts(seen, 3))
                )
                remembered = reset * seen[:, new]
            else:
                update, reset = _parts(
                    f(d.clipped(given[:, gates] + h @ d.recurrence[:, gates])), 2
                )
                remembered = (reset * h) @ d.recurrence[:, new]
            return ((1 - update) * g(d.clipped(given[:, new] + remembered)) + update * h,)

        return d.input_bias if linear_before_reset else d.input_bias + d.recurrent_bias, step

    usual = ("sigmoid", "tanh")
    functions = _activations(activations, usual, activation_alpha, activation_beta, direction)
    return _layer(site, cell, 3, 1, functions, clip, direction, hidden_size, layout)


@converts("LSTM")
def _lstm(
    site: Site,
    *,
    activation_alpha: Any = (),
    activation_beta: Any = (),
    activations: Any = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> Any:
    def cell(d: _Direction) -> tuple[Any, Step]:
        require_shape("P", site[7], (len(reversals(direction)), 3 * len(d.recurrence)))
        peepholes = None if site[7] is None else widened(site[7])[d.number]
        step = lstm_step(lambda h: h @ d.recurrence, peepholes, d.activations, clip, input_forget)
        return d.input_bias + d.recurrent_bias, step

    functions = lstm_activations(activations, activation_alpha, activation_beta, direction)
    return _layer(site, cell, 4, 2, functions, clip, direction, hidden_size, layout)


def lstm_activations(names: Any, alphas: Any, betas: Any, direction: str) -> list[list[Activation]]:
    return _activations(names, ("sigmoid", "tanh", "tanh"), alphas, betas, direction)


def lstm_step(
    recur: Callable[[Any], Any],
    peepholes: Any,
    activations: Sequence[Activation],
    clip: float | None,
    input_forget: int,
) -> Step:
    """`recur` multiplies the hidden states by the recurrent weights."""
    (f, g, squash), looks = activations, None if peepholes is None else _parts(peepholes, 3)

    def step(states: Sequence[Any], given: Any) -> tuple[Any, ...]:
        h, c = states
        sums = _parts(given + recur(h), 4)

        def gate(n: int, memory: Any) -> Any:
            return f(_clipped(clip, sums[n] + looks[n] * memory if looks else sums[n]))

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(_clipped(clip, sums[3]))
        return gate(1, c) * squash(c), c

    return step


def _clipped(clip: float | None, value: Any) -> Any:
    return value if clip is None else ops.clip(value, -clip, clip)


def _parts(x: Any, count: int) -> Any:
    return ops.split(x, indices_or_sections=count, axis=-1)


def reversals(direction: str) -> tuple[bool, ...]:
    require_choice("direction", direction, _DIRECTIONS)
    return _DIRECTIONS[direction]


def _activations(
    names: Any, usual: tuple[str, ...], alphas: Any, betas: Any, direction: str
) -> list[list[Activation]]:
    """Those of each direction. Only a function that has an alpha or a beta uses one up."""
    each, count = len(usual), len(usual) * len(reversals(direction))
    if names and len(names) != count:
        raise BadValue(f"it needs {count} activations, not {len(names)}")
    parameters = iter(alphas), iter(betas)
    functions = [_activation(name, parameters) for name in names or (usual * 2)[:count]]
    return [functions[start : start + each] for start in range(0, count, each)]


def _activation(name: str, parameters: Sequence[Iterator[float]]) -> Activation:
    if name.lower() not in _ACTIVATIONS:
        raise Unsupported(f"activation {name!r} is not one of {', '.join(_ACTIVATIONS)}")
    function, defaults = _ACTIVATIONS[name.lower()]
    values = [next(given, default) for default, given in zip(defaults, parameters)]
    return lambda x: function(x, *values)


def _layer(
    site: Site,
    cell: Cell,
    gates: int,
    states: int,
    activations: Sequence[Sequence[Activation]],
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    layout: int,
) -> tuple[Any, ...]:
    """All hidden states, and the last of each state. Half types are rounded only at the end."""
    require_choice("layout", layout, (0, 1))
    require_shape("X", site[0], (None, None, None))
    require_shape("R", site[2], (None, None, hidden_size))
    if site[0].dtype not in dtypes.FLOATS or (clip is not None and not clip > 0):
        raise BadValue(f"it needs floats and a positive clip, not {site[0].spec} and {clip}")

    def ordered(value: Any) -> Any:
        """Exchanges the first two axes if the batch comes first."""
        return value.transpose(1, 0, 2) if layout else value

    x, backwards = ordered(widened(site[0])), reversals(direction)
    (steps, batch, features), size, count = x.shape, site[2].shape[2], len(backwards)
    require_shape("W", site[1], (count, gates * size, features))
    require_shape("R", site[2], (count, gates * size, size))
    require_shape("B", site[3], (count, 2 * gates * size))
    require_shape("sequence_lens", site[4], (batch,))
    starts = []
    for given in map(site.__getitem__, range(5, 5 + states)):
        require_shape(
            "a first state", given, (batch, count, size) if layout else (count, batch, size)
        )
        zeros = filled((count, batch, size), x.dtype)
        starts.append(zeros if given is None else ordered(widened(given)))
    biases = filled((count, 2 * gates * size), x.dtype) if site[3] is None else widened(site[3])
    running = running_steps(site, steps)
    clipped = functools.partial(_clipped, clip)
    runs = []
    for n, reverse in enumerate(backwards):
        input_bias, recurrent_bias = _parts(biases[n], 2)
        recurrence = widened(site[2])[n].T
        bias, step = cell(
            _Direction(n, recurrence, input_bias, recurrent_bias, activations[n], clipped)
        )
        inputs = ops.linear(x, widened(site[1])[n], bias)
        runs.append(
            run_direction(step, tuple(start[n] for start in starts), inputs, running, reverse)
        )
    hidden, *last = zip(*runs)
    y = ops.stack(*hidden, axis=1)
    results = [y.transpose(2, 0, 1, 3) if layout else y, *(ordered(ops.stack(*s)) for s in last)]
    return tuple(result.astype(site[0].dtype) for result in results)


def running_steps(site: Site, steps: int) -> Any:
    """Whether each item of the batch takes each step, or None if they all do."""
    if site[4] is None or site.knowledge.is_all(site[4], steps):
        return None
    return counting(steps)[:, None, None] < within(site[4], size=steps + 1)[:, None]


def run_direction(
    step: Step, starts: tuple[Any, ...], inputs: Any, running: Any, reverse: bool
) -> Any:
    """The hidden states of one direction, and then its last states."""

    def whole(states: Sequence[Any], given: Any) -> tuple[Any, Any]:
        new = step(states, given)
        return new, new[0]

    def ragged(states: Sequence[Any], row: Any) -> tuple[Any, Any]:
        given, runs = row
        new = step(states, given)
        return tuple(ops.where(runs, a, b) for a, b in zip(new, states)), ops.where(runs, new[0], 0)

    if running is None:
        last, hidden = scan(whole, starts, inputs, reverse=reverse)
        return hidden, *last
    last, hidden = scan(ragged, starts, (inputs, running), reverse=reverse)
    # As in ONNX Runtime, an empty sequence ends in zeros, not in its first state.
    return hidden, *(ops.where(ops.any(running, axis=0), state, 0) for state in last)
