"""`while_loop`, `scan` and `cond`: they trace Python functions into the scopes of one node."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import differ, dims_in, is_open, typical
from tvmops.core.errors import BadType, BadValue, Unsupported
from tvmops.core.limits import MAX_ELEMENTS
from tvmops.core.spec import Spec
from tvmops.core.wording import listed
from tvmops.graph import routes, state
from tvmops.graph.expansion import also_on_te
from tvmops.graph.graph import Graph, Value, constant, next_serial, replayed
from tvmops.graph.open_sizes import conformed, size_as_value
from tvmops.graph.scopes import Branch, Loop, ScopeNode, require_depth, scope
from tvmops.graph.trees import leaves, map_arrays, matching_leaves, outline, shaped_like
from tvmops.ir.expr import topological
from tvmops.runtime.program import array_or_number, scalar_array

_depth: ContextVar[int] = ContextVar("depth", default=0)


@also_on_te("cond", "body")
def while_loop(
    cond: Callable[..., Any], body: Callable[..., Any], init: Any, max_steps: int | None = None
) -> Any:
    """Repeat `state = body(*state)` from `init` while `cond(*state)` holds, and give the state.

    Args:
        cond: gives a scalar.
        body: gives values of the shapes and dtypes that it was given.
        init: a tuple of arrays, numbers, or tuples, lists and dicts of them; or just one value.
        max_steps: a run that would take more steps raises. A gradient needs it, to size its tape.
    """
    if not _tracing(init):
        return routes.run_once(lambda init: while_loop(cond, body, init, max_steps), init)
    limit = None if max_steps is None else _count(max_steps, "while_loop: max_steps")
    start = tuple(init) if isinstance(init, tuple | list) else (init,)

    def step(carried: Any, _: Any) -> tuple[Any, None]:
        new = body(*carried)
        bare = len(start) == 1 and matching_leaves(start[0], new) is not None
        return (new,) if bare else new, None

    test = _Role("while_loop", "condition", cond)
    final, _ = _loop(_Role("while_loop", "body", body), step, test, start, None, limit, False)
    return shaped_like(init, leaves(final))


@also_on_te("body")
def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = body(carry, x)` for each row x of `xs`; give the last carry, and all the y.

    The carry, `xs` and y may each be an array, None, or tuples, lists and dicts of them.

    Args:
        length: the number of steps. It is needed only without `xs`.
        reverse: go from the last row to the first. Each y still stands in the row of its x.
    """
    if not _tracing((init, xs)):
        both: tuple[Any, Any] = routes.run_once(
            lambda init, xs: scan(body, init, xs, length=length, reverse=reverse), init, xs
        )
        return both
    xs = map_arrays(xs, lambda x: _value(x, "scan: each of xs"), everything=True)
    lengths = [x.shape[0] if x.shape else None for x in leaves(xs)]
    lengths += [] if length is None else [_count(length, "scan: length")]
    if not lengths:
        raise BadValue("scan: give xs to go through, or length=")
    steps = lengths[-1]
    if steps is None or None in lengths or any(differ(each, steps) for each in lengths):
        given = [str(x.spec) for x in leaves(xs)] + [f"length={length}"] * (length is not None)
        raise BadValue(f"scan: xs must have first axes of one length, not {listed(given)}")
    xs = shaped_like(xs, [conformed(x, (steps, *x.shape[1:]), "scan") for x in leaves(xs)])
    role = _Role("scan", "body", body)

    def step(carried: Any, rows: Any) -> tuple[Any, Any]:
        result = body(carried, rows)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise BadType(f"{role} must return (carry, y), not {outline(result)}; y may be None")
        return result[0], result[1]

    return _loop(role, step, None, init, xs, steps, bool(reverse))


@also_on_te("if_true", "if_false")
def cond(
    pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` if the scalar `pred` holds, else `if_false(*operands)`.

    Only that one runs. Both must give values of the same shapes and dtypes.
    """
    if not _tracing((pred, operands)):
        return routes.run_once(lambda p, given: cond(p, if_true, if_false, *given), pred, operands)
    predicate = as_condition(pred, "cond: its predicate")
    # A traced operand stays itself, so that a branch can update it if it is state.
    given = map_arrays(operands, lambda x: x if isinstance(x, Value) else _value(x, "an operand"))
    roles = _Role("cond", "if_false", if_false), _Role("cond", "if_true", if_true)
    first = next_serial()
    (no, no_writes), (yes, yes_writes) = (r.trace(lambda f: f(*given), {}) for r in roles)
    if (others := matching_leaves(yes, no)) is None:
        raise BadType(f"{roles[1]} returns {outline(yes)}, but {roles[0]} returns {outline(no)}")
    sides: tuple[list[Value], list[Value]] = [], []
    for n, pair in enumerate(zip(others, leaves(yes))):
        beside = [dtypes.canonical(x.dtype) for x in pair if isinstance(x, Value)]
        a, b = (_value(x, f"what {role} returns", beside) for x, role in zip(pair, roles))
        b = made_alike(f"{roles[1]}: result {n}", b, f"{origin(a)} in {roles[0].scope}", a)
        sides[0].append(a)
        sides[1].append(b)
    targets = list(no_writes | yes_writes)
    for side, writes in zip(sides, (no_writes, yes_writes)):
        side += [writes.get(target, state.current(target)) for target in targets]
    if not sides[0]:
        raise BadType(f"{roles[1]} returns nothing; each branch must return its results")
    scopes, captured = _enclose([], sides, first)
    outputs = ScopeNode(Branch("cond", *scopes), [predicate, *captured]).outputs
    for target, new in zip(targets, outputs[len(others) :]):
        state.write(target, new, "state in a branch")
    return shaped_like(yes, outputs)


def as_condition(given: Any, what: str) -> Value:
    """One bool. As in Python, a number holds unless it is zero."""
    if given is None or isinstance(given, tuple | list | dict):
        raise BadType(f"{what} must be one scalar, not {outline(given)}")
    value = _value(given, what)
    if value.size != 1:
        raise BadValue(
            f"{what} must be a scalar, but {origin(value)} is {value.spec}; "
            "reduce it with ops.any or ops.all, or choose by element with ops.where"
        )
    condition: Value = value if value.dtype == "bool" else value != 0
    return condition


def made_alike(what: str, value: Value, other: str, model: Value) -> Value:
    """`value` with the model's spec. Sizes such as n and 2*n are not taken to be equal."""
    sizes = zip(value.shape, model.shape)
    grows = any(dims_in(a) == dims_in(b) and typical(a) != typical(b) for a, b in sizes)
    alike = None if grows else conformed(value, model.shape, what)
    if alike is None or alike.dtype != model.dtype:
        kind, fix = (BadValue, "reshape") if alike is None else (BadType, "astype")
        raise kind(
            f"{what}, {origin(value)}, is {value.spec}, but {other} is {model.spec}; "
            f"they must agree, so use {fix} or change the other"
        )
    return alike


def origin(value: Value) -> str:
    if value.node is not None:
        return f"node {value.node.op.name}"
    return "an input" if value.array is None else "a constant"


@dataclass(frozen=True)
class _Role:
    """A function of the user's, as one scope of a node."""

    owner: str
    part: str
    function: Callable[..., Any]

    @property
    def scope(self) -> str:
        name = getattr(self.function, "__name__", "<lambda>")
        return f"scope {self.part}" + ("" if name in ("<lambda>", self.part) else f" ({name})")

    def __str__(self) -> str:
        return f"{self.owner}: {self.scope}"

    def trace(
        self, call: Callable[[Any], Any], carried: Mapping[Value, Value]
    ) -> tuple[Any, dict[Value, Value]]:
        """What it returns, and the state that it writes. `carried` stands in for some state."""
        if not callable(self.function):
            raise BadType(f"{self} must be a function, not {type(self.function).__name__}")
        require_depth(_depth.get() + 1, str(self))
        token, before = _depth.set(_depth.get() + 1), {**state.written(), **carried}
        try:
            with state.recording() as latest:
                latest.update(before)
                result = map_arrays(call(self.function), lambda x: _value(x, f"a result of {self}"))
        finally:
            _depth.reset(token)
        return result, {old: new for old, new in latest.items() if before.get(old) is not new}


def _loop(
    role: _Role,
    step: Callable[[Any, Any], tuple[Any, Any]],
    test: _Role | None,
    init: Any,
    xs: Any,
    limit: int | None,
    reverse: bool,
    targets: Sequence[Value] = (),
) -> tuple[Any, Any]:
    """`targets` are the outer state that the body updates. They are carried after `init`."""
    given = leaves(init)
    starts = [_value(x, f"{role.owner}: each of init") for x in (*given, *targets)]
    first = next_serial()
    carried = [Value(value.spec) for value in starts]
    rows = [Value(Spec(x.shape[1:], x.dtype)) for x in leaves(xs)]
    tree, held = shaped_like(init, carried), dict(zip(targets, carried[len(given) :]))
    (new, ys), writes = role.trace(lambda _: step(tree, shaped_like(xs, rows)), held)

    if (returned := matching_leaves(init, new)) is None:
        raise BadType(f"{role} must return {outline(init)} like its init, not {outline(new)}")
    if not writes.keys().isdisjoint(rows):
        raise Unsupported(f"{role} updates a row of xs in place; return the new value as a y")
    # Only a trace of the body shows which state it updates, and which dtype a number should have.
    typed = [_typed_like(number, result) for number, result in zip(given, returned)]
    outer = [target for target in writes if target.serial < first and target not in held]
    if outer or any(a is not b for a, b in zip(typed, given)):
        again = shaped_like(init, typed)
        return _loop(role, step, test, again, xs, limit, reverse, [*targets, *outer])

    results = [_value(x, f"what {role} returns", [s.dtype]) for x, s in zip(returned, starts)]
    for n, (result, start) in enumerate(zip(results, starts)):
        results[n] = made_alike(f"{role}: carried value {n}", result, "its start", start)
    results += [writes.get(target, held[target]) for target in targets]
    results += [_value(y, f"what {role} returns") for y in leaves(ys)]
    ends = [results]
    if test is not None:
        verdict, writes = test.trace(lambda function: function(*tree), held)
        if writes:
            raise Unsupported(f"{test} updates state in place; do that in the body")
        single = isinstance(verdict, tuple | list) and len(verdict) == 1
        ends.append([as_condition(verdict[0] if single else verdict, f"{test}: its result")])
    (body, *condition), captured = _enclose([*carried, *rows], ends, first)
    form = Loop(
        str(role), body, next(iter(condition), None), len(carried), len(rows), limit, reverse
    )
    outputs = ScopeNode(form, [None, *starts, *leaves(xs), *captured]).outputs
    for target, value in zip(targets, outputs[len(given) :]):
        state.write(target, value, "state in a loop")
    return shaped_like(init, outputs), shaped_like(ys, outputs[len(carried) :])


def _typed_like(start: Any, result: Any) -> Any:
    """A Python number takes the dtype in which the body gives it back, if that can hold it."""
    if type(start) not in (bool, int, float) or not isinstance(result, Value):
        return start
    if type(start) is not float and result.dtype in dtypes.FLOATS:
        return float(start)  # as an int64 it may itself have widened a float32
    dtype = dtypes.of_scalar(start, [result.dtype])
    return start if dtype == dtypes.of_scalar(start, []) else scalar_array(start, dtype)


def _enclose(
    arguments: Sequence[Value], ends: Sequence[Sequence[Value]], first: int
) -> tuple[list[Graph], list[Value]]:
    """A scope for each list of results, and the values from before `first` that they capture."""

    def sources(value: Value) -> list[Value]:
        return value.node.operands if value.node and value.serial > first else []

    values = list(topological((value for results in ends for value in results), sources))
    nodes = list(dict.fromkeys(v.node for v in values if v.node and v.serial > first))
    captured = {v: Value(v.spec) for v in values if v.serial < first and v.array is None}
    new = replayed(nodes, captured)
    inputs = [*arguments, *captured.values()]
    return [scope(inputs, [new.get(v, v) for v in results]) for results in ends], list(captured)


def _tracing(tree: Any) -> bool:
    return state.is_recording() or any(isinstance(leaf, Value) for leaf in leaves(tree))


def _value(given: Any, what: str, beside: Sequence[str] = ()) -> Value:
    if isinstance(given, Value):
        return state.current(given)
    if is_open(given):
        return size_as_value(given, dtypes.of_scalar(0, list(beside)))
    return constant(array_or_number(given, what, beside))


def _count(given: Any, what: str) -> int:
    if is_open(given) and assume(0, "<=", given):
        return cast(int, given)
    whole = isinstance(given, numbers.Integral) and not isinstance(given, bool)
    if not whole or not 0 <= given <= MAX_ELEMENTS:
        raise BadValue(f"{what} must be a whole number from 0 to 2**46, not {given!r}")
    return int(given)
