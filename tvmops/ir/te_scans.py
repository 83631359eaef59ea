"""Cuts the update of a `te.scan` into one step of a loop.

    update[t, j] = state[t - 1, j] * a[t, j]    becomes    new[j] = last[0, j] * row[j]

The loop carries the last few rows of each state, or all of it if a step reads further back than a
fixed distance. What a step reads from outside becomes a sequence, of which it takes a row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tvmops.core.dims.size import at_most, typical
from tvmops.core.errors import Unsupported
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor, producers
from tvmops.ir.rewrite import find, rewrite, substitute, tabulated
from tvmops.ir.scalar import cast, select


@dataclass
class Step:
    """From the leaves `carried` and `rows`, it computes `following` and the new rows, `results`.

    `starts` and `sequences` hold what those leaves stand for.
    """

    carried: list[Tensor] = field(default_factory=list)
    starts: list[Tensor] = field(default_factory=list)
    following: list[Tensor] = field(default_factory=list)
    rows: list[Tensor] = field(default_factory=list)
    sequences: list[Tensor] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    captured: dict[Tensor, Tensor] = field(default_factory=dict)
    """The leaf for each tensor from outside that it reads whole."""


def step_of(
    states: Sequence[Tensor], inits: Sequence[Tensor], updates: Sequence[Tensor], steps: int
) -> Step:
    """`states` are the leaves that `updates` read. The first step follows the rows of `inits`."""
    first, time = inits[0].shape[0], ix.axis("time", steps)
    varying = set(states)
    for tensor in producers(updates):
        varying.update([tensor] if not varying.isdisjoint(tensor.sources) else [])
    cutter = _Cutter(set(states), varying, time, first)
    step, now = cutter.step, time + first
    lags = cutter.lags(updates, now)
    for n, (state, init) in enumerate(zip(states, inits)):
        own = [lag for source, lag in lags if source is state]
        if any(at_most(lag.hi, 0) for lag in own):
            raise Unsupported("te.scan: an update reads its own step, or a later one, of the state")
        near = all(lag.op == "const" and at_most(lag.value, first) for lag in own)
        kept = max((lag.value for lag in own), default=1) if near else state.shape[0]
        leaf = Tensor.leaf(f"state {n}", (kept, *state.shape[1:]), state.dtype)
        cutter.windows[state] = leaf, now - kept if near else ix.index(0)
        row, *rest = leaf.axes
        start = (
            init[(row + first - kept, *rest)] if near else select(row < first, init[leaf.axes], 0)
        )
        step.carried.append(leaf)
        step.starts.append(Tensor.computed(leaf.shape, start))
    for state, update in zip(states, updates):
        (leaf, origin), shape = cutter.windows[state], state.shape[1:]
        result = cutter.computed(shape, update[(now, *ix.output_axes(shape))])
        row, *rest = leaf.axes
        if origin.op == "const" and leaf.shape[0] == state.shape[0]:
            following = select(row.equals(now), result[tuple(rest)], leaf[leaf.axes])
        else:
            following = select(row < row.hi, leaf[(row + 1, *rest)], result[tuple(rest)])
        step.results.append(result)
        step.following.append(Tensor.computed(leaf.shape, cutter.at_run_time(following)))
    return step


class _Cutter:
    """`varying` tensors depend on the `states`. `time` counts the steps from 0."""

    def __init__(self, states: set[Tensor], varying: set[Tensor], time: Expr, first: int) -> None:
        self.states, self.varying, self.time, self.first = states, varying, time, first
        self.step, self.windows = Step(), dict[Tensor, tuple[Tensor, Expr]]()
        self._rows: dict[Tensor, Tensor] = {}
        self._slices: dict[tuple[Tensor, int, Expr], Tensor] = {}

    def lags(self, updates: Sequence[Tensor], now: Expr) -> set[tuple[Tensor, Expr]]:
        """How far back each read of a state reaches."""
        found, seen = set(), set()
        waiting = [update[(now, *update.axes[1:])] for update in updates]
        while waiting:
            load = waiting.pop()
            if load.value in self.states:
                found.add((load.value, now - load.args[0]))
            elif load.value in self.varying and (key := self._slice_read(load)) not in seen:
                seen.add(key)
                waiting += find(self._sliced(*key)[1], "load")
        return found

    def computed(self, shape: tuple[int, ...], body: Expr) -> Tensor:
        def moved(part: Expr) -> Expr:
            if part.op != "load":
                return part
            if part.value in self.windows:
                leaf, origin = self.windows[part.value]
                row = part.args[0]
                if find(row, "load"):  # a step that is yet to come counts as out of range
                    row = select(row < self.time + self.first, row, ix.index(part.value.shape[0]))
                return leaf[(row - origin, *part.args[1:])]
            if part.value not in self.varying:
                return self._from_outside(part)
            if (key := self._slice_read(part)) not in self._slices:
                self._slices[key] = self.computed(*self._sliced(*key))
            return self._slices[key][tuple(i for n, i in enumerate(part.args) if n != key[1])]

        return Tensor.computed(shape, self.at_run_time(rewrite(body, moved)))

    def at_run_time(self, body: Expr) -> Expr:
        """With the step's number read from a sequence."""
        if self.time not in body.axes:
            return body
        number = self._row(tabulated(cast(self.time, "int64"), [self.time]))
        return substitute(body, {self.time: ix.inside(cast(number, INDEX), self.time.extent)})

    def _slice_read(self, load: Expr) -> tuple[Tensor, int, Expr]:
        """The tensor, which of its axes is time, and where along that."""
        moving = [n for n, index in enumerate(load.args) if self.time in index.axes]
        moving = moving or [n for n, index in enumerate(load.args[:1]) if self.time.op == "const"]
        if len(moving) != 1 or load.args[moving[0]].axes - {self.time}:
            raise Unsupported(
                "te.scan: a tensor that is computed from the state must be read at the update's "
                "own step, along one axis"
            )
        return load.value, moving[0], load.args[moving[0]]

    def _sliced(self, tensor: Tensor, along: int, at: Expr) -> tuple[tuple[int, ...], Expr]:
        assert tensor.body is not None
        shape = tensor.shape[:along] + tensor.shape[along + 1 :]
        places = [*(axes := ix.output_axes(shape))[:along], at, *axes[along:]]
        return shape, substitute(tensor.body, dict(zip(tensor.axes, places)))

    def _from_outside(self, load: Expr) -> Expr:
        source: Tensor = load.value
        plain = not any(find(index, "load") for index in load.args)
        in_range = plain and all(map(ix.lies_within, load.args, source.shape))
        small = ix.typical_extent(load.axes) <= typical(source.size)
        if self.time in load.axes and in_range and small:
            own = [axis for index in load.args for axis in sorted(index.axes, key=ix.by_name)]
            return self._row(tabulated(load, list(dict.fromkeys([self.time, *own]))))
        name = source.name or f"tensor {len(self.step.captured)} from before the scan"
        leaf = self.step.captured.setdefault(source, Tensor.leaf(name, source.shape, source.dtype))
        return leaf[load.args]

    def _row(self, load: Expr) -> Expr:
        sequence: Tensor = load.value
        if sequence not in self._rows:
            name = f"row {len(self._rows)}"
            self._rows[sequence] = Tensor.leaf(name, sequence.shape[1:], sequence.dtype)
            self.step.rows.append(self._rows[sequence])
            self.step.sequences.append(sequence)
        return self._rows[sequence][load.args[1:]]
