"""The speed and memory goals, and the figure that each is judged by."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from cases.operators import LARGE_GEMM
from cases.workloads import UNTUNED_GROUPS
from measuring.peers import COMPILED, EAGER

from published.results import Row, geometric_mean

_MODEL_GOALS = {"ResNet-18": 1.4, "ResNet-50": 1.2, "MiniLM, 128 tokens": 1.15}


@dataclass(frozen=True)
class Goal:
    """`figure` takes the rows of `cases` at one thread count. It gives None if they lack it."""

    title: str
    group: str
    cases: list[str]
    figure: Callable[[list[Row]], float | None]
    bar: float
    at_most: bool = False
    style: str = "{:.2f}x"
    threads: int | None = None

    def is_met(self, figure):
        return figure <= self.bar if self.at_most else figure >= self.bar

    def judge(self, rows, threads):
        """The figure, or None unless every case has been measured."""
        found = {row.key: row for row in rows}
        own = [found.get((self.group, name, threads)) for name in self.cases]
        if not all(row and (row.tuned or row.group in UNTUNED_GROUPS) for row in own):
            return None
        return self.figure(own)


def _worst(build, rows):
    return min(getattr(row, build).ratio for row in rows)


def _worst_over(product, rows):
    gains = [(row.tuned or row.untuned).over.get(product) for row in rows]
    return None if None in gains else min(gains)


def _share_of_fma_peak(rows):
    return min(row.flops / row.tuned.seconds / row.peaks.flops_per_second for row in rows)


def _cost_of_not_tuning(rows):
    return max(row.tuned.ratio / row.untuned.ratio for row in rows)


def _memory_over_onnxruntime(rows):
    if not all(row.memory for row in rows):
        return None
    return max(row.memory["tvmops"].running / row.memory["ONNX Runtime"].running for row in rows)


def goals(groups):
    """`groups` has all the cases of each group."""
    names = {group: [case.name for case in cases] for group, cases in groups.items()}

    def of(group, title, figure, bar, cases=None, **options):
        return Goal(title, group, cases or names[group], figure, bar, **options)

    operators, models, training, random, files = (partial(of, group) for group in groups)
    return [
        operators("Operators, geometric mean", partial(geometric_mean, build="tuned"), 1.3),
        operators("Operators, worst case", partial(_worst, "tuned"), 0.9),
        operators(
            f"{LARGE_GEMM.name}, share of the FMA peak",
            _share_of_fma_peak,
            0.9,
            [LARGE_GEMM.name],
            style="{:.0%}",
            threads=1,
        ),
        *(
            models(name, partial(_worst, "tuned"), _MODEL_GOALS.get(name, 1.0), [name])
            for name in names["models"]
        ),
        models("Models, untuned time over tuned, worst", _cost_of_not_tuning, 1.2, at_most=True),
        models(
            "Models, memory over ONNX Runtime's, worst", _memory_over_onnxruntime, 1, at_most=True
        ),
        training("Training steps over PyTorch eager, worst", partial(_worst_over, EAGER), 1.3),
        training("Training steps over torch.compile, worst", partial(_worst_over, COMPILED), 1.0),
        random(
            "Random shapes, untuned, geometric mean", partial(geometric_mean, build="untuned"), 1.1
        ),
        random("Random shapes, untuned, worst case", partial(_worst, "untuned"), 0.75),
        files(
            "ONNX files, untuned, over ONNX Runtime, worst",
            partial(_worst_over, "ONNX Runtime"),
            0.8,
        ),
    ]
