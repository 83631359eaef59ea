"""One row of the benchmark: checks every contender's outputs, then times them in turns."""

import gc
import statistics
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from published.results import Row, Speed

import tvmops
from measuring.peers import COMPILED, Refused
from measuring.timing import untuned
from tvmops.core.timing import in_turns, ratio
from tvmops.core.tolerance import relative_error

_TURN_SECONDS, _LONGEST_SPIN_SECONDS = 0.004, 1.0
_FAR_BEHIND = 1.4


class WrongOutput(Exception):
    """tvmops disagrees with the reference, so its time would mean nothing."""


@dataclass(frozen=True)
class Effort:
    """After `heats` of the `rounds`, peers that are far behind the fastest drop out."""

    rounds: int
    heats: int
    tuned: bool = True
    compiled: bool = True
    target: str = "llvm"


@dataclass(frozen=True)
class Entrants:
    """The calls whose outputs are right, and why each other peer is left out."""

    calls: dict
    errors: dict[str, float]
    left_out: dict[str, str]


def programs_for(work, threads, effort):
    """By "untuned" and "tuned". Where no record applies, they are one program."""
    plain = untuned(work.graph, threads, effort.target)
    if not effort.tuned:
        return {"untuned": plain}
    tuned = tvmops.compile(work.graph, effort.target, threads=threads)
    return {"untuned": plain, "tuned": plain if tuned.kernels == plain.kernels else tuned}


def _outputs(call):
    results = call()
    results = results if isinstance(results, tuple | list) else [results]
    return [np.array(r.detach().numpy() if hasattr(r, "detach") else r) for r in results]


def enter(work, programs, threads, effort):
    """Starts every contender, and checks its first call against that of the first peer."""
    calls, left_out = {}, {}
    for peer in work.peers:
        try:
            if effort.compiled or peer.product != COMPILED:
                calls[peer.name] = peer.start(threads)
        except Refused as refusal:
            left_out[peer.name] = str(refusal)
    distinct = {program: name for name, program in reversed(programs.items())}
    calls |= {name: work.start(program) for program, name in distinct.items()}
    outputs = {name: _outputs(call) for name, call in calls.items()}
    expected, errors = outputs[work.peers[0].name], {}
    for name, actual in outputs.items():
        each = np.array([relative_error(a, e) for a, e in zip(actual, expected, strict=True)])
        errors[name] = float(each.max())
        if not (each <= work.tolerance).all():
            left_out[name] = f"its outputs differ by {errors[name]:.1e} of the largest"
            del calls[name]
            if name in programs:
                raise WrongOutput(f"tvmops, {name}: {left_out[name]}")
    return Entrants(calls, errors, left_out)


def _busy_threads():
    """How many other threads of this process are running, or waiting for a core."""
    own, count = str(threading.get_native_id()), 0
    for task in Path("/proc/self/task").iterdir():
        try:
            count += task.name != own and b") R " in (task / "stat").read_bytes()
        except (FileNotFoundError, ProcessLookupError):  # it has just ended
            continue
    return count


def settle():
    """Waits until the last contender's threads have stopped spinning."""
    deadline = time.monotonic() + _LONGEST_SPIN_SECONDS
    while _busy_threads() and time.monotonic() < deadline:
        time.sleep(0.001)


def take_turns(calls, ours, effort):
    """Each contender's seconds for one call, in each round that it ran."""
    times, running = {name: [] for name in calls}, list(calls)
    gc.disable()
    try:
        for number in range(effort.rounds):
            if number == effort.heats:
                best = {name: min(own) for name, own in times.items() if name not in ours}
                bar = _FAR_BEHIND * min(best.values())
                running = [name for name in running if name in ours or best[name] <= bar]
            # Reversed every other round and rotated, so that none always follows the same one.
            first = number // 2 % len(running)
            order = running[first:] + running[:first]
            for name in order[::-1] if number % 2 else order:
                settle()
                # The first half of a turn wakes the threads and fills the caches.
                ((_, seconds),) = in_turns([calls[name]], 2, _TURN_SECONDS, warm_up=False)
                times[name].append(seconds)
    finally:
        gc.enable()
    return times


def summarise(group, case, work, programs, entrants, times, peaks):
    """Of the peers that ran every round, the fastest is the one that we gain least on."""
    ours = {name: times.get(name, times["untuned"]) for name in programs}
    peers = {peer.name: peer.product for peer in work.peers if peer.name in times}
    finalists = [name for name in peers if len(times[name]) == len(times["untuned"])]
    fastest = min(finalists, key=lambda name: sum(ratio(times[name], o) for o in ours.values()))

    def speed(name):
        own, seconds = ours[name], statistics.median(ours[name])
        ratios = [theirs / mine for theirs, mine in zip(times[fastest], own)]
        lower, median, upper = statistics.quantiles(ratios, method="inclusive")
        over = {}
        for peer, product in peers.items():
            gain = ratio(times[peer], own[: len(times[peer])])
            over[product] = min(gain, over.get(product, gain))
        return Speed(
            seconds=seconds,
            ratio=median,
            lower_quartile=lower,
            upper_quartile=upper,
            over=over,
            error=entrants.errors.get(name, entrants.errors["untuned"]),
            templates=tuple(sorted({kernel.template for kernel in programs[name].kernels})),
        )

    program = programs.get("tuned", programs["untuned"])
    return Row(
        group=group,
        name=case.name,
        threads=program.threads,
        note=case.note,
        flops=work.flops,
        nbytes=work.nbytes,
        peaks=peaks,
        fastest=fastest,
        peer_seconds={name: statistics.median(times[name]) for name in peers},
        left_out=entrants.left_out,
        untuned=speed("untuned"),
        tuned=speed("tuned") if "tuned" in ours else None,
        kernels=len(program.kernels),
        tuned_kernels=sum(kernel.tuned for kernel in program.kernels),
        fallbacks=[k.workload for k in program.kernels if k.template == "fallback"],
    )
