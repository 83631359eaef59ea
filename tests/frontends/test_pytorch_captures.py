"""What an operator captures, under `torch.compile` and `torch.export`."""

import copy
import gc
import types

import pytest

import tvmops
from tvmops import ops

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.full
SHIFT = 0.0


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


class Scaled(torch.nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.custom = tvmops.to_torch(self.kernel)
        self.scale, self.calls, self.offsets = scale, 0, [0.0]
        self.register_buffer("factor", torch.ones(2))
        self.register_buffer("other", torch.ones(2))

    def kernel(self, x):
        return x * self.factor * self.scale + self.offsets[0] + SHIFT

    def forward(self, x):
        return self.custom(x)


def with_attribute(module, x):
    module.scale = 2.0
    y = module(x)
    module.scale = 1.0
    return y


def with_global(module, x):
    global SHIFT
    SHIFT = 4.0
    y = module(x)
    SHIFT = 0.0
    return y


def with_item(module, x):
    module.offsets[0] = 3.0
    return module(x)


def with_tensor(module, x):
    module.factor.add_(1)
    return module(x)


def with_other_tensor(module, x):
    return torch.func.functional_call(module, {"factor": torch.full((2,), 5.0)}, (x,))


def with_later_write(module, x):
    y = module(x)
    module.factor.add_(1)
    return y


def with_harmless_writes(module, x):
    module.calls += 1
    module.scale = 1.0
    module.other = module.other + 1
    y = module(x) + module.factor
    module.scale = 3.0
    return y


@pytest.mark.parametrize(
    "run", [with_attribute, with_global, with_item, with_tensor, with_other_tensor]
)
def test_a_write_before_the_call_breaks_the_graph(run):
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="which the compiled code changes"):
        torch.compile(run, fullgraph=True, backend="aot_eager")(Scaled(), x)
    torch.compiler.reset()
    assert torch.equal(torch.compile(run, backend="aot_eager")(Scaled(), x), run(Scaled(), x))


def test_a_write_to_a_tensor_after_the_call_is_refused():
    with pytest.raises(RuntimeError, match="which the compiled code changes"):
        torch.compile(with_later_write, backend="aot_eager")(Scaled(), torch.ones(2))


def test_other_writes_are_compiled():
    compiled = torch.compile(with_harmless_writes, fullgraph=True, backend="aot_eager")
    assert compiled(Scaled(), torch.ones(2)).tolist() == [2, 2]


def test_tensors_that_it_could_reach_but_does_not_read_may_change():
    class Normed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.name = torch.nn.BatchNorm1d(2), "relu"
            self.custom = tvmops.to_torch(self.kernel)

        def kernel(self, x):
            return getattr(ops, self.name)(x)

        def forward(self, x):
            return self.norm(self.custom(x))

    module, x = Normed(), torch.randn(5, 2)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), module.norm(x.relu()))


def test_a_traced_copy_outlives_its_module():
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.ones(2)
    graph = make_fx(copy.deepcopy(Late(2.0)))(x)
    gc.collect()
    assert graph(x).tolist() == [2, 2]


def test_a_parameter_that_is_unfrozen_later_does_not_lose_its_gradient():
    module, x = Scaled(), torch.ones(2, requires_grad=True)
    module.factor = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    compiled(x).sum().backward()
    module.requires_grad_(True)
    with pytest.raises(tvmops.Error, match="make it an argument"):
        compiled(x)
    with torch.no_grad():
        assert module(x).tolist() == [1, 1]


def test_compiled_code_never_mixes_saved_values_with_a_changed_function():
    config = types.SimpleNamespace(scale=1.0)
    custom = tvmops.to_torch(lambda x: ops.exp(x * config.scale) if config.scale else x * x)
    compiled = torch.compile(lambda x: custom(x), fullgraph=True, backend="aot_eager")
    x = torch.ones((), requires_grad=True)
    for forward, backward, slope in [(1, 1, 2.71828), (1, 2, 14.77811), (0, 0, 2), (2, 1, 2.71828)]:
        config.scale = float(forward)
        y = compiled(x)
        config.scale = float(backward)
        assert torch.autograd.grad(y, x)[0].item() == pytest.approx(slope, 1e-5)


class Late(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.custom, self.scale = tvmops.to_torch(self.kernel), scale

    def kernel(self, x):
        return x * self.scale

    def forward(self, x):
        return self.custom(x)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_only_on_what_was_captured_then(strict):
    module, x = Late(2.0), torch.ones(2)
    exported = torch.export.export(module, (x,), strict=strict).module()
    assert exported(x).tolist() == [2, 2]
    module.scale = 3.0
    with pytest.raises(tvmops.Error, match="other values than when it was exported"):
        exported(x)
