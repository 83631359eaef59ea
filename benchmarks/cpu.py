"""Times tvmops in turns against ONNX Runtime, OpenVINO, PyTorch and OpenBLAS.

    python benchmarks/cpu.py [--group operators] [--only conv] [--threads 1] [--quick]

Each row is printed and merged into the JSON file as it finishes. `report.py` makes the docs of it.
"""

import contextlib
import dataclasses
import os
import sys
from pathlib import Path

import numpy as np
from cases.selection import chosen_cases, parser_for
from cases.workloads import GROUPS
from measuring import avx2, comparison, memory, peers
from measuring.comparison import Effort
from measuring.timing import cpu_model
from published import results

import tvmops
from tvmops.cli.output import duration
from tvmops.core.roofline import measure_peaks
from tvmops.core.targets import resolve_target

QUICK = Effort(rounds=4, heats=1, tuned=False, compiled=False)
EFFORTS = {
    "operators": Effort(rounds=11, heats=2),
    "models": Effort(rounds=11, heats=2),
    # Its table shows both of PyTorch's modes, so neither drops out.
    "training": Effort(rounds=15, heats=15),
    "random": Effort(rounds=11, heats=2, tuned=False),
    "onnx": Effort(rounds=7, heats=2, tuned=False),
}


def command_line():
    parser = parser_for(__doc__, GROUPS)
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    parser.add_argument("--output", type=Path, help="by default benchmarks/published/cpu.json")
    parser.add_argument("--no-memory", action="store_true", help="keep the earlier memory figures")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--quick",
        action="store_true",
        help="untuned, in a few rounds, without torch.compile or memory; saved only with --output",
    )
    mode.add_argument(
        "--check", action="store_true", help="check outputs and fill the caches, but time nothing"
    )
    mode.add_argument("--list", action="store_true", help="print the cases' names")
    return parser


def describe_machine(target):
    return {
        "cpu": cpu_model(),
        "target": resolve_target(target).name,
        **peers.versions(),
    }


def measure(group, case, work, threads, effort, peaks, with_memory):
    programs = comparison.programs_for(work, threads, effort)
    with contextlib.ExitStack() as stack:
        # The children find the kernels cached, and have ended before anything is timed.
        wanted = with_memory and work.model
        children = wanted and memory.measured_meanwhile(*work.model, threads, effort.target)
        footprints = stack.enter_context(children) if children else None
        entrants = comparison.enter(work, programs, threads, effort)
    times = comparison.take_turns(entrants.calls, programs.keys(), effort)
    row = comparison.summarise(group, case, work, programs, entrants, times, peaks)
    return dataclasses.replace(row, memory=footprints)


def check(work, threads, effort):
    programs = comparison.programs_for(work, threads, effort)
    entrants = comparison.enter(work, programs, threads, effort)
    fallbacks = [k.workload for k in programs["untuned"].kernels if k.template == "fallback"]
    worst = max(entrants.errors[name] for name in entrants.calls)
    line = f"{len(entrants.calls)} contenders agree to {worst:.0e}"
    return line + remarks(entrants.left_out, fallbacks)


def remarks(left_out, fallbacks):
    lines = [f"without {peer}: {reason}" for peer, reason in left_out.items()]
    return "".join(f"\n    {line}" for line in lines + [f"fallback: {k}" for k in fallbacks])


def describe_row(row):
    builds = {"untuned": row.untuned, "tuned": row.tuned}
    parts = [
        f"{name} {s.ratio:.2f}x ({s.lower_quartile:.2f}-{s.upper_quartile:.2f})"
        for name, s in builds.items()
        if s
    ]
    parts += [f"{duration(row.best.seconds * 1e6):>9}"]
    parts += [f"{row.roofline:.0%} of roofline"] if row.roofline else []
    parts += [f"vs {row.fastest}"]
    parts += [f"{name} {m.running / 2**20:.0f} MiB" for name, m in (row.memory or {}).items()]
    return "  ".join(parts) + remarks(row.left_out, row.fallbacks)


def print_peaks(thread_counts):
    found = {threads: measure_peaks(threads) for threads in thread_counts}
    for threads, peaks in found.items():
        flops, bandwidth = peaks.flops_per_second / 1e9, peaks.bytes_per_second / 1e9
        print(f"threads={threads}: FMA peak {flops:.0f} GFLOP/s, memory {bandwidth:.1f} GB/s")
    return found


def run(arguments, groups):
    """Gives the count of rows whose outputs were wrong."""
    unsaved = arguments.check or (arguments.quick and not arguments.output)
    output = None if unsaved else arguments.output or results.PUBLISHED
    saved = results.resume(output, describe_machine(arguments.target)) if output else None
    with_memory, wrong = not (arguments.quick or arguments.no_memory), 0
    for group, cases in groups.items():
        print(f"\n{group}", flush=True)
        effort, rows = QUICK if arguments.quick else EFFORTS[group], []
        effort = dataclasses.replace(effort, target=arguments.target)
        peaks = None if arguments.check else print_peaks(arguments.threads)
        for case in cases:
            work = case.build()
            for threads in arguments.threads:
                label = f"{case.name}{f' ({case.note})' if case.note else ''}"
                print(f"{label:<50} {threads}", end="  ", flush=True)
                try:
                    if arguments.check:
                        print(check(work, threads, effort), flush=True)
                        continue
                    row = measure(group, case, work, threads, effort, peaks[threads], with_memory)
                except comparison.WrongOutput as error:
                    print(f"WRONG: {error}", flush=True)
                    wrong += 1
                    continue
                print(describe_row(row), flush=True)
                rows.append(row)
                if output:
                    saved = results.with_row(saved, row, arguments.seed)
                    results.write(saved, output)
        for threads in sorted({row.threads for row in rows}):
            print(f"threads={threads}: {results.means([r for r in rows if r.threads == threads])}")
    return wrong


def main(argv=None):
    parser = command_line()
    arguments = parser.parse_args(argv)
    groups = chosen_cases(parser, arguments, arguments.seed)
    if arguments.list:
        print(*(f"{g:<10} {case.name}" for g, cases in groups.items() for case in cases), sep="\n")
        return 0
    if arguments.target == avx2.TARGET:
        avx2.hold_peers()
    peers.configure_inductor(arguments.models / "inductor")
    # Loading a model would print into the middle of its row.
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    # glibc maps large arrays afresh, page by page, until it has freed a larger one. This puts it in
    # the state of a long-running process, so that a row does not depend on those before it.
    np.empty(31 << 20, "uint8")
    try:
        return 1 if run(arguments, groups) else 0
    except tvmops.Error as error:
        parser.exit(2, f"\n{error}\n")
    except ImportError as error:
        parser.exit(2, f'\n{error}; install the peers with: pip install -e ".[bench]"\n')


if __name__ == "__main__":
    sys.exit(main())
