"""Whether the XGBoost search beats random search over the same space, at equal trials.

    python benchmarks/tuning_search.py [--trials 32] [--seeds 6]

Each candidate is measured once, whichever search asks for it, and the results keep all those times.
The best of noisy trials is partly luck, so at the end all winners race the default anew.
"""

import argparse
import itertools
import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import tuning_results
from selection import positive

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.pipeline import machine_for, plan_for
from tvmops.compiler.scheduling import Schedule
from tvmops.core.timing import ratio
from tvmops.logs.running import Runner
from tvmops.schedules.catalogue import alternatives, template_for
from tvmops.tune.races import BATCH, CallFailed
from tvmops.tune.search import Search
from tvmops.tune.tasks import FINAL_ROUNDS, FINALISTS, TRIAL_ROUNDS

_PASSES, _PASS_ROUNDS = 9, 5
"""Which kernel leads changes with what else the host does, so the verdict is spread over time."""

# Only templates with far more candidates than trials: any search uses up a small space.
KERNELS = {
    "matmul 200x640 @ 640x720": ("contraction", ops.matmul, [(200, 640), (640, 720)]),
    "conv 3x3, stride 2, 48x57x57 to 96": (
        "convolution",
        lambda x: ops.conv2d(x, np.ones((96, 48, 3, 3), "float32"), stride=2),
        [(1, 48, 57, 57)],
    ),
    "matmul 20x1000 @ 1000x1200": ("contraction", ops.matmul, [(20, 1000), (1000, 1200)]),
    "batched matmul 6x150x90 @ 6x90x250": ("contraction", ops.matmul, [(6, 150, 90), (6, 90, 250)]),
    "Winograd conv 3x3, 160x22x22 to 192": (
        "winograd",
        lambda x: ops.conv2d(x, np.ones((192, 160, 3, 3), "float32")),
        [(1, 160, 22, 22)],
    ),
    "matmul 72x4096 @ 4096x200": ("contraction", ops.matmul, [(72, 4096), (4096, 200)]),
}


class Space:
    """One kernel's candidates, and the time over the default's of each that has been measured."""

    def __init__(self, name, threads, runner):
        kind, function, shapes = KERNELS[name]
        graph = tvmops.trace(function, *map(Spec, shapes))
        machine = machine_for(graph, "llvm", threads)
        kernel = max(
            (call.kernel for call in plan_for(graph, machine).calls), key=lambda k: k.flops
        )
        (self.template,) = (
            t for t in alternatives(template_for(kernel, machine)) if t.name == kind
        )
        self.default, self._runner = self.template.default(), runner
        self.measured = {}

    def times(self, batch):
        """None for a candidate that failed."""
        effect = self.template.effect
        new = {effect(knobs): knobs for knobs in batch if effect(knobs) not in self.measured}
        checks = self._runner.checked([Schedule(self.template, knobs) for knobs in new.values()])
        for (key, knobs), check in zip(new.items(), checks):
            failed = isinstance(check, CallFailed)
            self.measured[key] = knobs, None if failed else self.raced([knobs], TRIAL_ROUNDS)[0]
        return [self.measured[effect(knobs)][1] for knobs in batch]

    def raced(self, contenders, rounds):
        """Two that give the same code get the same time."""
        distinct = {self.template.effect(knobs): knobs for knobs in contenders}
        schedules = [Schedule(self.template, k) for k in (self.default, *distinct.values())]
        first, *times = (timed.seconds for timed in self._runner.race(schedules, rounds))
        ratios = {key: round(ratio(own, first), 4) for key, own in zip(distinct, times)}
        return [ratios[self.template.effect(knobs)] for knobs in contenders]

    def winner(self, tried):
        """As in the tuner, the best few race again."""
        timed = [pair for pair in zip(self.times(tried), tried) if pair[0]]
        finalists = [knobs for _, knobs in sorted(timed, key=lambda pair: pair[0])[:FINALISTS]]
        return finalists[np.argmin(self.raced(finalists, FINAL_ROUNDS))]


def by_model(space, seed, trials):
    """As the tuner does it, but with no hints and no experience."""
    search, tried = Search(space.template, seed, space.default), []
    search.learn(space.default, 1)
    while len(tried) < trials and (batch := search.propose(min(BATCH, trials - len(tried)))):
        for knobs, relative in zip(batch, space.times(batch)):
            search.learn(knobs, relative)
        tried += batch
    return tried


def at_random(space, seed, trials):
    """Uniform over what the template accepts, and never the same code twice."""
    rng, template = random.Random(f"random {seed}"), space.template
    drawn = {template.effect(space.default): space.default}
    for knobs in filter(template.accepts, (template.sample(rng) for _ in range(100 * trials))):
        drawn.setdefault(template.effect(knobs), knobs)
    return list(drawn.values())[1 : trials + 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of kernels' names")
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--trials", type=positive, default=32)
    parser.add_argument("--seeds", type=positive, default=6)
    parser.add_argument("--output", type=Path, default=tuning_results.SEARCH)
    arguments = parser.parse_args()
    names = [n for n in KERNELS if any(part.lower() in n.lower() for part in arguments.only)]
    if not names:
        parser.error(f"no kernel matches; they are {'; '.join(KERNELS)}")
    with Runner() as runner:
        spaces = {name: Space(name, arguments.threads, runner) for name in names}
        winners, passes = defaultdict(list), defaultdict(list)
        for seed, (name, space) in itertools.product(range(arguments.seeds), spaces.items()):
            print(f"{name}, seed {seed}", flush=True)
            for search in (by_model, at_random):
                winners[name].append(space.winner(search(space, seed, arguments.trials)))
        for _, (name, space) in itertools.product(range(_PASSES), spaces.items()):
            passes[name].append(space.raced(winners[name], _PASS_ROUNDS))
    for name, space in spaces.items():
        times = np.median(passes[name], axis=0).reshape(-1, 2).tolist()
        row = {
            "target": space.template.machine.target.name,
            "threads": arguments.threads,
            "trials": arguments.trials,
            "runs": [
                {"model": model, "random": chance, "winners": winners[name][2 * n : 2 * n + 2]}
                for n, (model, chance) in enumerate(times)
            ],
            "knobs": list(space.default),
            "measured": [[*map(k.get, space.default), t] for k, t in space.measured.values()],
        }
        tuning_results.save(arguments.output, name, row)
    tuning_results.write_docs()
    print(tuning_results.search_table(tuning_results.read(arguments.output)))


if __name__ == "__main__":
    main()
