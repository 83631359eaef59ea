"""Proves that reads stay in range, and builds a run-time check for each that it cannot prove."""

from dataclasses import dataclass

from tvmops.core.dims.size import Values, at, at_most
from tvmops.ir import index as ix
from tvmops.ir import scalar
from tvmops.ir.expr import INDEX, Expr, Tensor, producers
from tvmops.ir.resizing import Resizing
from tvmops.ir.rewrite import find, guarded_loads, substitute

NO_FAULT = -(1 << 63)


@dataclass(frozen=True)
class Check:
    """`fault` is an int64 scalar: an index that is out of range, or else NO_FAULT."""

    fault: Tensor
    message: str
    """What to report, with `{index}` in it."""
    extent: int | None = None
    """The size with which the message ends, if it is known."""

    def resized(self, resizing: Resizing, values: Values) -> "Check":
        extent = at(self.extent, values)
        message = self.message.removesuffix(str(self.extent)) + str(extent)
        fault = resizing.tensor(self.fault)
        return Check(fault, self.message if extent is None else message, extent)


def index_checks(outputs: list[Tensor], owner: str) -> list[Check]:
    checks = []
    for tensor in producers(outputs):
        if tensor.body is None or not tensor.size:
            continue
        for load, guard in guarded_loads(tensor.body):
            for position, (index, extent) in enumerate(zip(load.args, load.value.shape)):
                violations = [index < 0, index >= extent]
                if not all(_excludes(guard, violation) for violation in violations):
                    where = f"axis {position} of {load.value.name or 'an intermediate tensor'}"
                    message = f"{owner}: index {{index}} is out of range for {where}"
                    fault = _guarded_fault(guard, violations[0] | violations[1], index)
                    checks.append(Check(fault, f"{message}, of size {extent}", extent))
    return checks


def range_check(overruns: Expr, index: Expr, owner: str, stage: str) -> Check:
    """For a reduction whose bounds come from data."""
    message = f"{owner}: index {{index}} is out of range for the reduction of tensor {stage!r}"
    return Check(_fault(overruns, index), message)


def _excludes(guard: Expr, violation: Expr) -> bool:
    """Whether one comparison in `guard` rules out the comparison `violation`."""
    if violation.op == "const":
        return not violation.value
    gap = violation.args[0]
    pending = [(gap, known) for known in scalar.conjuncts(guard)]
    # known < 0 holds. If gap + known >= -1 everywhere, then gap >= 0.
    for gap, known in pending:
        if known.op == "lt" and known.args[0].dtype == INDEX:
            if at_most(-1, (gap + known.args[0]).lo):
                return True
            terms, constant = ix.linear_terms(gap)
            for atom, sign in terms.items() if len(terms) == 1 else ():
                if atom.op == "quotient" and sign in (1, -1):
                    # x // d >= -c is x >= -c * d, and x // d <= c is x <= c * d + d - 1.
                    slack = constant * atom.value + (atom.value - 1 if sign < 0 else 0)
                    pending.append((atom.args[0] * sign + slack, known))
    return False


def _guarded_fault(guard: Expr, violated: Expr, index: Expr) -> Tensor:
    """Where data gives each output its own terms, one quick pass over all terms comes first."""
    if guard.axes - index.axes and find(guard, "load") and find(index, "load"):
        guard &= _fault(violated, index)[()] > NO_FAULT
    return _fault(guard & violated, index)


def _fault(violated: Expr, index: Expr) -> Tensor:
    value = scalar.select(violated, scalar.cast(index, "int64"), NO_FAULT)
    free = sorted(value.axes, key=ix.by_name)
    axes = ix.reduce_axes([axis.extent for axis in free])
    return Tensor.computed((), scalar.reduce("max", substitute(value, dict(zip(free, axes))), axes))
