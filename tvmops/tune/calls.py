"""How often one run of a program calls each kernel."""

from collections import Counter
from collections.abc import Iterable

from tvmops.compiler.linking.hoisting import hoist
from tvmops.compiler.planning.grouping import Call
from tvmops.compiler.planning.planner import Plan
from tvmops.compiler.planning.steps import Choose, Once, Repeat, Step, expanded
from tvmops.ir.kernel import Kernel


def calls_per_run(plan: Plan) -> Counter[Kernel]:
    """A loop whose rounds depend on the data counts as one round, and both branches count."""
    calls: Counter[Kernel] = Counter()

    def visit(steps: Iterable[Step], entries: int, rounds: int) -> None:
        for step in steps:
            times = entries * rounds
            if isinstance(step, Once):
                step, times = step.step, entries
            if isinstance(step, Call) and not step.output.static:
                calls[step.kernel] += times
            elif isinstance(step, Choose | Repeat):
                for block in step.blocks:
                    visit(block.steps, times, _rounds(step))

    visit(expanded(plan.steps or plan.calls, hoist), 1, 1)
    return +calls


def _rounds(step: Choose | Repeat) -> int:
    if isinstance(step, Repeat) and step.loop.condition is None and step.count is None:
        return step.loop.limit or 0
    return 1
