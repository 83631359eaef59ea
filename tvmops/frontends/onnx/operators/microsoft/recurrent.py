"""The converter for DynamicQuantizeLSTM, which ONNX Runtime's quantiser writes for an LSTM.

Its weights are bytes. The inputs are rounded to bytes all together, and the hidden states of the
whole batch at each step. So all that shares their range matters, even in a sequence that has ended.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvmops import ops
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site
from tvmops.frontends.onnx.operators import recurrent
from tvmops.frontends.onnx.operators.microsoft.domain import fused, standard
from tvmops.frontends.onnx.operators.microsoft.quantized import dynamic_product
from tvmops.frontends.onnx.operators.operands import filled, require_shape
from tvmops.graph.control_flow import scan


@fused("DynamicQuantizeLSTM", inputs=(12, 12))
def _dynamic_quantize_lstm(
    site: Site,
    *,
    hidden_size: int,
    activation_alpha: Any = (),
    activation_beta: Any = (),
    activations: Any = None,
    clip: float | None = None,
    direction: str = "forward",
    input_forget: int = 0,
) -> Any:
    x, reversals, units = site[0], recurrent.reversals(direction), 4 * hidden_size
    require_shape("X", x, (None, None, None))
    (steps, batch, features), count = x.shape, len(reversals)
    state = count, batch, hidden_size
    shapes = {
        "W": (count, features, units), "R": (count, hidden_size, units), "B": (count, 2 * units),
        "sequence_lens": (batch,), "initial_h": state, "initial_c": state,
        "P": (count, 3 * hidden_size),
    }  # fmt: skip
    for position, (name, shape) in enumerate(shapes.items(), 1):
        require_shape(name, site[position], shape)
    if x.dtype != "float32" or (clip is not None and not clip > 0):
        raise BadValue(f"it needs float32 and a positive clip, not {x.spec} and {clip}")
    for name, position in (
        ("W_scale", 8),
        ("W_zero_point", 9),
        ("R_scale", 10),
        ("R_zero_point", 11),
    ):
        given = site[position]
        if given is None or given.shape not in ((count,), (count, units)):
            raise BadValue(f"{name} must have shape ({count},) or ({count}, {units})")
    functions = recurrent.lstm_activations(
        activations, activation_alpha, activation_beta, direction
    )
    running = recurrent.running_steps(site, steps)
    if running is not None:  # past the longest sequence, nothing widens the range
        x = ops.where(ops.any(running, axis=1, keepdims=True), x, 0)

    def flipped(value: Any) -> Any:
        """Each sequence backwards from its own end, so that they all start at the first step."""
        if running is None:
            return ops.flip(value, axis=0)
        return standard(site, "ReverseSequence", value, site[4])

    runs = []
    for n, reverse in enumerate(reversals):
        bias = None if site[3] is None else site[3][n, :units] + site[3][n, units:]
        inputs = dynamic_product(site, x, site[1][n], site[8][n], site[9][n], bias)
        recur = functools.partial(
            dynamic_product, site, b=site[2][n], scale=site[10][n], zero=site[11][n], bias=None
        )
        peepholes = None if site[7] is None else site[7][n]
        step = recurrent.lstm_step(recur, peepholes, functions[n], clip, input_forget)
        starts = [filled(state[1:], x.dtype) if s is None else s[n] for s in (site[5], site[6])]
        inputs = flipped(inputs) if reverse else inputs
        if running is None:
            hidden, *last = recurrent.run_direction(step, tuple(starts), inputs, None, False)
        else:
            hidden, *last = _run_ragged(step, starts, inputs, running, site.named[0])
        runs.append((flipped(hidden) if reverse else hidden, *last))
    hidden, *last = zip(*runs)
    return ops.stack(*hidden, axis=1), *(ops.stack(*states) for states in last)


def _run_ragged(
    step: Callable[..., Any], starts: Sequence[Any], inputs: Any, running: Any, listed: bool
) -> Any:
    """If all hidden states are `listed`, a step reads their last row, with its zeros."""

    def ragged(states: Sequence[Any], row: Any) -> tuple[Any, Any]:
        (shown, *old), (given, runs) = states, row
        new = step((shown, old[1]), given)
        h, c = (ops.where(runs, a, b) for a, b in zip(new, old))
        output = ops.where(runs, h, 0)
        return (output if listed else h, h, c), output

    (_, *last), hidden = scan(ragged, (starts[0], *starts), (inputs, running))
    return hidden, *(ops.where(ops.any(running, axis=0), state, 0) for state in last)
