"""The cases cover what they claim to, and each kind does the same work in every product."""

import re

import cpu
import make_records
import pytest
from cases import operator_kinds as kinds
from cases import operators
from cases.selection import chosen_cases
from cases.training import STEPS
from hypothesis import given
from hypothesis import strategies as st
from measuring import comparison
from planning import plan

from tvmops.tune.results import KernelResult, TuneResult

SMALL = [
    kinds.matmul(5, 7, 9, batch=2),
    kinds.linear(3, 8, 5),
    *(kinds.linear_gradient(wrt, 3, 8, 5) for wrt in ("data", "weight")),
    kinds.conv((2, 4, 9, 8), 6, 3, stride=2, groups=2),
    kinds.transposed_conv((1, 3, 4, 5), 2, 4, stride=2),
    *(kinds.conv_gradient(wrt, (2, 3, 8, 9), 4, 3, stride=2) for wrt in ("data", "weight")),
    kinds.attention(1, 2, 5, 8, causal=True),
    *(kind(3, 17) for kind in (kinds.softmax, kinds.softmax_gradient, kinds.gelu)),
    *(kind(3, 17) for kind in (kinds.layer_norm, kinds.layer_norm_gradient)),
    *(kinds.pool(kind, (1, 3, 7, 8), 3, stride=2) for kind in ("max", "average")),
    kinds.global_pool(2, 3, 4, 4),
    kinds.reduction("column", "max", 5, 6),
    kinds.transpose((2, 3, 4), (1, 2, 0)),
]


@pytest.mark.full
@pytest.mark.parametrize("case", [*SMALL, *STEPS], ids=lambda case: case.name)
def test_every_product_computes_the_same(case):
    pytest.importorskip("torch")
    pytest.importorskip("openvino")
    work = case.build()
    entrants = comparison.enter(work, comparison.programs_for(work, 1, cpu.QUICK), 1, cpu.QUICK)
    assert "untuned" in entrants.calls
    assert set(entrants.left_out) <= {"OpenVINO, Attention node"}


@pytest.mark.parametrize(
    ("case", "flops", "elements"),
    [
        (kinds.matmul(5, 7, 9, batch=2), 2 * 2 * 5 * 7 * 9, 2 * (35 + 63 + 45)),
        (kinds.conv((1, 4, 8, 8), 6, 3, 2, groups=2), 2 * 96 * 18, 256 + 108 + 6 + 96),
        (kinds.conv_gradient("data", (1, 4, 8, 8), 6, 3, 2), 2 * 96 * 36, 256 + 216 + 96),
        (kinds.attention(1, 2, 5, 8), 4 * 2 * 5 * 5 * 8, 4 * 80),
        (kinds.softmax(3, 17), 0, 2 * 51),
    ],
)
def test_the_roofline_counts_the_plain_algorithm(case, flops, elements):
    work = case.build()
    assert (work.flops, work.nbytes) == (flops, 4 * elements)


@given(st.integers())
def test_a_seed_draws_the_same_30_new_cases_of_many_kinds(seed):
    names = [case.name for case in operators.drawn(seed)]
    assert names == [case.name for case in operators.drawn(seed)]
    assert len(set(names) - {case.name for case in operators.FIXED}) == 30
    assert len({re.match(r"\D+", name)[0] for name in names}) >= 17
    assert names != [case.name for case in operators.drawn(abs(seed) + 1)]


def chosen(*words):
    parser = cpu.command_line()
    groups = chosen_cases(parser, parser.parse_args(words))
    return {group: [case.name for case in cases] for group, cases in groups.items()}


def test_cases_are_chosen_by_group_and_by_pattern_in_any_letter_case():
    assert chosen("--only", "RESNET", "minilm*16") == {
        "models": ["ResNet-18", "ResNet-50", "MiniLM, 16 tokens"],
        "onnx": ["ResNet-50 v1"],
    }
    names = chosen("--group", "Operators")["operators"]
    assert len(set(names)) == len(names) >= 30


def test_a_pattern_that_matches_nothing_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        chosen("--only", "resnet", "nonesuch")
    assert "no case matches 'nonesuch'" in capsys.readouterr().err


def test_the_random_shapes_cannot_be_tuned():
    with pytest.raises(SystemExit, match="2"):
        make_records.main(["--group", "random"])


def test_operators_that_share_a_tuning_job_keep_their_own_kernels():
    def keys(graph):
        return {call.kernel.key for call in plan(graph).calls if not call.output.invariant}

    jobs = make_records.jobs_for({"operators": SMALL})
    assert len(jobs) < len(SMALL)
    assert set().union(*(keys(job.graph) for job in jobs)) == set().union(
        *(keys(case.build().graph) for case in SMALL)
    )


def test_a_run_that_overshoots_takes_from_the_later_ones():
    now, budgets = [0], []

    def tune_one(job, threads, seconds):
        budgets.append(seconds)
        now[0] += 40

    runs = [(make_records.Job("job", None, share), 1) for share in (2, 1, 1, 1)]
    assert make_records.spend(100, runs, tune_one, lambda: now[0]) == runs[3:]
    assert budgets == [40, 20, 10]


def test_each_thread_count_is_tuned_within_the_budget(monkeypatch, capsys):
    budgets = {}

    def tune(graph, target, threads, seconds):
        assert target == "llvm"
        budgets[threads] = seconds
        kernels = (
            KernelResult("a", "t", 2, 8, 30, 10, outcome="tuned"),
            KernelResult("b", "t", 1, 0),
        )
        return TuneResult("llvm", threads, kernels, 8, {}, 5, 0.5, "")

    monkeypatch.setattr(make_records, "tune", tune)
    assert make_records.main(["--only", "97x131", "--seconds", "1000"]) == 0
    assert budgets[1] <= 500 < budgets[2] <= 1000
    assert "| matmul 97x131x203 | 2 | 5 | 8 | 1 of 2 | 3.00x |" in capsys.readouterr().out
