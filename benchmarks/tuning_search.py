"""Whether the XGBoost search beats random search over the same space, at equal trials.

    python benchmarks/tuning_search.py [--trials 32] [--seeds 12]

Each search takes its own times, so that no two share a lucky one, and both time their leaders again
as the tuner does. The best of noisy trials is still partly luck, so at the end all winners are
timed against the default anew. `report.py` puts the saved results into the docs.
"""

import argparse
import itertools
import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import tuning_results
from cases.selection import positive

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.build import plan_for
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import Schedule, alternatives, default_schedule
from tvmops.core.timing import ratio
from tvmops.logs.running import RecordRunner
from tvmops.tune.measurement import BATCH, CallFailed
from tvmops.tune.search import Search
from tvmops.tune.tasks import FINAL_ROUNDS, TRIAL_ROUNDS, Candidate, Task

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
    """One kernel's candidates, and the last time over the default's of each that was measured."""

    def __init__(self, name, threads, runner):
        kind, function, shapes = KERNELS[name]
        graph = tvmops.trace(function, *map(Spec, shapes))
        machine = machine_for(graph, "llvm", threads)
        kernel = max(
            (call.kernel for call in plan_for(graph, machine).calls), key=lambda k: k.flops
        )
        (self.template,) = (
            t for t in alternatives(default_schedule(kernel, machine).template) if t.name == kind
        )
        self.default, self._runner = self.template.default(), runner
        self.measured = {}

    def task(self, seed):
        return Task(Schedule(self.template, self.default), 1, 1, seed)

    def trials(self, task, batch):
        """Adds them to the task. Gives each one's time, or None if it failed."""
        schedules, times = [Schedule(self.template, knobs) for knobs in batch], []
        for schedule, error in zip(schedules, self._runner.checked(schedules)):
            times.append(None if isinstance(error, CallFailed) else self._time(schedule.knobs))
            if times[-1]:
                task.admit(Candidate(schedule, times[-1], error))
        return times

    def retime(self, task):
        """Gives the knobs and the new time of each leader that was slower in a second timing."""
        demoted = []
        while leaders := task.doubt():
            for leader in leaders:
                if (second := self._time(leader.schedule.knobs)) > leader.ratio:
                    task.demote(leader, second)
                    demoted.append((leader.schedule.knobs, second))
        return demoted

    def _time(self, knobs):
        (time,) = self.timed([knobs], TRIAL_ROUNDS)
        self.measured[self.template.effect(knobs)] = knobs, time
        return time

    def timed(self, contenders, rounds):
        schedules = [Schedule(self.template, knobs) for knobs in (self.default, *contenders)]
        first, *times = (timed.seconds for timed in self._runner.timed(schedules, rounds))
        return [round(ratio(own, first), 4) for own in times]

    def winner(self, task):
        """As in the tuner, the best few are timed again."""
        finalists = [candidate.schedule.knobs for candidate in task.finalists]
        return finalists[np.argmin(self.timed(finalists, FINAL_ROUNDS))]


def by_model(space, seed, trials):
    """As the tuner does it, but with no hints and no experience."""
    search, task = Search(space.template, seed, space.default), space.task(seed)
    search.learn(space.default, 1)
    while trials and (batch := search.propose(min(BATCH, trials))):
        for knobs, relative in zip(batch, space.trials(task, batch)):
            search.learn(knobs, relative)
        for knobs, relative in space.retime(task):
            search.revise(knobs, relative)
        trials -= len(batch)
    return task


def at_random(space, seed, trials):
    """Uniform over what the template accepts, and never the same code twice."""
    rng, template, task = random.Random(f"random {seed}"), space.template, space.task(seed)
    drawn = {template.effect(space.default): space.default}
    for knobs in filter(template.accepts, (template.sample(rng) for _ in range(100 * trials))):
        drawn.setdefault(template.effect(knobs), knobs)
    chosen = list(drawn.values())[1 : trials + 1]
    for start in range(0, len(chosen), BATCH):
        space.trials(task, chosen[start : start + BATCH])
        space.retime(task)
    return task


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of kernels' names")
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--trials", type=positive, default=32)
    parser.add_argument("--seeds", type=positive, default=12)
    parser.add_argument("--output", type=Path, default=tuning_results.SEARCH)
    arguments = parser.parse_args()
    names = [n for n in KERNELS if any(part.lower() in n.lower() for part in arguments.only)]
    if not names:
        parser.error(f"no kernel matches; they are {'; '.join(KERNELS)}")
    with RecordRunner() as runner:
        spaces = {name: Space(name, arguments.threads, runner) for name in names}
        winners, passes = defaultdict(list), defaultdict(list)
        for seed, (name, space) in itertools.product(range(arguments.seeds), spaces.items()):
            print(f"{name}, seed {seed}", flush=True)
            for search in (by_model, at_random):
                winners[name].append(space.winner(search(space, seed, arguments.trials)))
        for _, (name, space) in itertools.product(range(_PASSES), spaces.items()):
            # One by one: in a long turn the first and the last find warmer caches than the rest.
            passes[name].append([space.timed([own], _PASS_ROUNDS)[0] for own in winners[name]])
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
    print(tuning_results.search_table(tuning_results.read(arguments.output)))


if __name__ == "__main__":
    main()
