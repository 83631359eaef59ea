"""Whether the XGBoost search beats random search over the same space, at equal trials.

    python benchmarks/tuning_search.py [--trials 32] [--seeds 3] [--seconds 330]

Each candidate is measured once, whichever search asks for it, and the results keep all those times.
The two winners of a seed then race the default anew, since the best of noisy trials is partly luck.
"""

import argparse
import itertools
import random
import time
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
from tvmops.tune.search import Search
from tvmops.tune.workers import CallFailed

_BATCH, _TRIAL_ROUNDS, _FINAL_ROUNDS = 4, 5, 41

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
            self.measured[key] = knobs, None if failed else self.raced([knobs], _TRIAL_ROUNDS)[0]
        return [self.measured[effect(knobs)][1] for knobs in batch]

    def raced(self, contenders, rounds):
        """Two that give the same code get the same time."""
        distinct = {self.template.effect(knobs): knobs for knobs in contenders}
        schedules = [Schedule(self.template, k) for k in (self.default, *distinct.values())]
        first, *times = (timed.seconds for timed in self._runner.race(schedules, rounds))
        ratios = {key: round(ratio(own, first), 4) for key, own in zip(distinct, times)}
        return [ratios[self.template.effect(knobs)] for knobs in contenders]

    def winner(self, tried):
        return min(zip(tried, self.times(tried)), key=lambda pair: pair[1] or np.inf)[0]


def by_model(space, seed, trials):
    """As the tuner does it, but with no hints and no experience."""
    search, tried = Search(space.template, seed, space.default), []
    search.learn(space.default, 1)
    while len(tried) < trials and (batch := search.propose(min(_BATCH, trials - len(tried)))):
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
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument("--seconds", type=positive, default=330, help="start no run after this")
    parser.add_argument("--output", type=Path, default=tuning_results.SEARCH)
    arguments, started = parser.parse_args(), time.monotonic()
    names = [n for n in KERNELS if any(part.lower() in n.lower() for part in arguments.only)]
    if not names:
        parser.error(f"no kernel matches; they are {'; '.join(KERNELS)}")
    with Runner() as runner:
        spaces = {name: Space(name, arguments.threads, runner) for name in names}
        runs = {name: [] for name in names}
        for seed, name in itertools.product(range(arguments.seeds), names):
            if any(runs.values()) and time.monotonic() - started > arguments.seconds:
                print("the time is up; raise --seconds for the other runs")
                break
            space = spaces[name]
            winners = [
                space.winner(f(space, seed, arguments.trials)) for f in (by_model, at_random)
            ]
            model, chance = space.raced(winners, _FINAL_ROUNDS)
            runs[name].append({"seed": seed, "model": model, "random": chance, "winners": winners})
            row = {
                "target": space.template.machine.target.name,
                "threads": arguments.threads,
                "trials": arguments.trials,
                "runs": runs[name],
                "knobs": list(space.default),
                "measured": [[*map(k.get, space.default), t] for k, t in space.measured.values()],
            }
            tuning_results.save(arguments.output, name, row)
            tuning_results.write_docs()
            clock = f"{time.monotonic() - started:4.0f} s"
            print(f"{clock} {name}, seed {seed}: XGBoost {model}, random {chance}", flush=True)
    print(tuning_results.search_table(tuning_results.read(arguments.output)))


if __name__ == "__main__":
    main()
