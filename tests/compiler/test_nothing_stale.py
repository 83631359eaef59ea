"""A change in what a function reads shows in its next result, through every front door."""

import collections
import contextvars
import dataclasses
import enum
import functools
import types

import numpy as np
import pytest
import scipy.sparse
from tvm import te

import tvmops
from tvmops import ops

ONES = np.ones(3, "float32")
SCALE = 2


def scaled(x):
    return te.compute(x.shape, lambda i: x[i] * SCALE)


def traced_anew(function):
    return lambda x: tvmops.compile(tvmops.trace(function, x))(x)


@pytest.mark.parametrize("door", [traced_anew, tvmops.jit, lambda op: op])
def test_an_operator_sees_a_changed_global(monkeypatch, door):
    call = door(tvmops.op(scaled))
    for scale in (2, 3, 2):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert [call(ONES[:size])[0] for size in (3, 3, 2)] == [scale] * 3


@dataclasses.dataclass
class Config:
    scale: float = 2
    steps: int = 0

    def factor(self):
        return self.scale


class Slotted:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = 2

    @property
    def factor(self):
        return self.scale


def a_closure():
    scale = 2

    def change():
        nonlocal scale
        scale = 3

    return lambda: scale, change


def a_function():
    def helper():
        return 2

    def change():
        nonlocal helper
        helper = lambda: 3  # noqa: E731

    return lambda: helper(), change


def a_default():
    def helper(scale=2):
        return scale

    return functools.partial(helper), lambda: setattr(helper, "__defaults__", (3,))


def an_item():
    options = {"scales": [1, 2]}
    return lambda: options["scales"][1], lambda: options["scales"].__setitem__(1, 3)


def a_method():
    config = Config()
    return config.factor, lambda: setattr(config, "scale", 3)


def a_slot():
    holder = Slotted()
    return lambda: holder.factor, lambda: setattr(holder, "scale", 3)


def a_class_attribute():
    class Settings:
        scale = 2

    settings = Settings()
    return lambda: settings.scale, lambda: setattr(Settings, "scale", 3)


def a_new_attribute():
    module = types.ModuleType("settings")
    return lambda: getattr(module, "scale", 2), lambda: setattr(module, "scale", 3)


def an_enum():
    kinds = enum.Enum("Kind", {"TWO": 2, "THREE": 3})
    config = types.SimpleNamespace(kind=kinds.TWO)
    return lambda: config.kind.value, lambda: setattr(config, "kind", kinds.THREE)


def a_small_array():
    table = np.full(900, 2.0)
    return lambda: float(table[701]), lambda: table.__setitem__(701, 3)


def a_large_array():
    table = np.full((300, 300), 2.0)
    return lambda: float(table[7, 1]), lambda: np.add(table, 1, out=table)


def a_function_attribute():
    def helper():
        return helper.scale

    helper.scale = 2
    return helper, lambda: setattr(helper, "scale", 3)


def a_bound_lookup():
    table = collections.UserList([{"scale": 2}])
    get = table.copy()[0].get
    return lambda: get("scale"), lambda: table[0].update(scale=3)


def a_sparse_matrix():
    matrix = scipy.sparse.csr_array(np.eye(2) * 2)
    return lambda: float(matrix[0, 0]), lambda: matrix.data.fill(3)


def a_context_variable():
    variable = contextvars.ContextVar("scale", default=2)
    return variable.get, lambda: variable.set(3)


def a_library_object():
    scaler = pytest.importorskip("sklearn.preprocessing").StandardScaler().fit([[1.0], [3.0]])
    return lambda: float(scaler.mean_[0]), lambda: scaler.fit([[2.0], [4.0]])


CHANGES = [
    a_closure, a_function, a_default, an_item, a_method, a_slot, a_class_attribute,
    a_new_attribute, an_enum, a_small_array, a_large_array, a_function_attribute, a_bound_lookup,
    a_sparse_matrix, a_context_variable, a_library_object,
]  # fmt: skip


@pytest.mark.parametrize("capture", CHANGES)
def test_eager_calls_and_jit_notice_a_change_in(capture):
    read, change = capture()
    op = tvmops.op(lambda x: te.compute(x.shape, lambda i: x[i] * read()))
    slope = tvmops.value_and_grad(lambda x: op(x).sum(), 0)
    calls = [op, op, tvmops.jit(op), tvmops.jit(lambda x: x * read()), lambda x: slope(x)[1]]
    assert [call(ONES)[0] for call in calls] == [2] * 5
    change()
    assert [call(ONES)[0] for call in calls] == [3] * 5


class Plain:
    scale = 2


@pytest.mark.parametrize("make", [Config, Slotted, Plain, lambda: types.SimpleNamespace(scale=2)])
def test_jit_notices_a_change_in_an_object_argument(make):
    config, call = make(), tvmops.jit(lambda x, config: x * config.scale)
    assert call(ONES, config)[0] == call(ONES, config=config)[0] == 2
    config.scale = 3
    assert call(ONES, config)[0] == call(ONES, config=config)[0] == 3


@pytest.mark.parametrize("frozen", [False, True])
def test_arguments_that_differ_in_a_field_that_no_code_names_are_told_apart(frozen):
    kind = dataclasses.make_dataclass("Kind", ["scale"], frozen=frozen)
    usual = kind(2)
    call = tvmops.jit(lambda x, given: x * (2 if given == usual else 3))
    assert [call(ONES, kind(scale))[0] for scale in (2, 3, 2, 3)] == [2, 3, 2, 3]


def test_a_change_while_it_compiles_is_noticed(monkeypatch):
    config = Config()

    def compile_slowly(*args, **options):
        config.scale = 3
        return tvmops.compile(*args, **options)

    monkeypatch.setattr("tvmops.compiler.calling.jit.compile", compile_slowly)
    call = tvmops.jit(lambda x: x * config.scale)
    assert [call(ONES)[0], call(ONES)[0]] == [2, 3]


def test_an_operator_notices_a_change_in_an_object_attribute():
    op = tvmops.op(lambda x, *, config: te.compute(x.shape, lambda i: x[i] * config.scale))
    config = Plain()
    assert op(ONES, config=config)[0] == 2
    config.scale = 3
    assert op(ONES, config=config)[0] == 3


def test_jit_notices_a_gradient_that_is_written_later():
    op = tvmops.op(scaled)
    slope = tvmops.value_and_grad(lambda x: op(x).sum(), 0)
    assert slope(ONES)[1][0] == 2
    op.gradient(lambda grad, out, x: grad * 7)
    assert slope(ONES)[1][0] == 7


def test_only_a_change_that_could_matter_traces_again():
    config, traces = Config(), []

    @tvmops.jit
    def call(x):
        traces.append(x.shape)
        return ops.multiply(x, config.scale)

    for _ in range(3):
        config.steps += 1
        assert call(ONES)[0] == call(ONES[:2])[0] == 2
    assert traces == [(3,), (2,)]


def test_values_that_come_back_find_their_program(monkeypatch):
    config, compiled = Config(), []
    call = tvmops.jit(lambda x: x * config.scale)
    monkeypatch.setattr(
        "tvmops.compiler.calling.jit.compile",
        lambda *a, **k: compiled.append(1) or tvmops.compile(*a, **k),
    )
    for config.scale in (2, 3, 2, 3):
        assert call(ONES)[0] == config.scale
    assert len(compiled) == 2
