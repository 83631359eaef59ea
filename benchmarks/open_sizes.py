"""One build for every size: against the peers on streams of new sizes, and against static builds.

    python benchmarks/open_sizes.py [streams static costs] [--only minilm] [--threads 1]

tvmops is given each model as ONNX Runtime is, with no bounds and no typical sizes. The tables go to
standard output, and the figures behind them to standard error.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import types
import warnings
from pathlib import Path

from cases.selection import MODELS_FOLDER, positive
from cases.streams import SERVICES
from measuring import memory, peers
from measuring.comparison import Effort, settle, take_turns
from measuring.timing import THREADS, print_row, require_close, untuned

import tvmops
from tvmops.core.timing import ratio

REQUESTS, REQUESTS_A_TURN, TOLERANCE = 48, 4, 1e-3
STATIC_SIZES, STATIC_EFFORT = 4, Effort(rounds=11, heats=11)


def session(model, threads):
    options = types.SimpleNamespace(intra_op_num_threads=threads)
    return functools.partial(tvmops.InferenceSession(model, options).run, None)


def exported(model, threads):
    with tempfile.TemporaryDirectory() as folder:
        library = tvmops.export(tvmops.from_onnx(model), f"{folder}/libmodel.so", check=False)
        program = tvmops.load(library, threads=threads)
    return lambda feed: [program(**feed)]


def serve(servers, feeds, first):
    """Each server's seconds for each request, which it sees once. All have seen `first`.

    They take turns of a few requests, each after an untimed call that wakes their threads.
    """
    times = {name: [] for name in servers}
    for number, start in enumerate(range(0, len(feeds), REQUESTS_A_TURN)):
        names, outputs = list(servers), {}
        for name in names[number % len(names) :] + names[: number % len(names)]:
            settle()
            servers[name](first)
            for n, feed in enumerate(feeds[start : start + REQUESTS_A_TURN]):
                began = time.perf_counter()
                results = servers[name](feed)
                times[name].append(time.perf_counter() - began)
                outputs[name, n] = results[0].copy()
        for (_, n), actual in outputs.items():
            require_close(actual, outputs[names[0], n], TOLERANCE)
    return times


def print_detail(*parts):
    print(*parts, sep="; ", file=sys.stderr, flush=True)


def streams(service, model, options):
    feeds = [service.feed(sizes) for sizes in service.sizes(REQUESTS, options.seed)]
    speeds = {}
    for threads in options.threads:
        theirs = {"ONNX Runtime": peers.onnxruntime_server(model, threads)}
        ours = {"session": session(model, threads)}
        if service.decides_sizes:
            ours["export"] = exported(model, threads)
        else:
            theirs["OpenVINO"] = peers.openvino_server(model, threads)
        times = serve(theirs | ours, feeds, service.feed(service.at("min")))
        totals = {name: sum(own) for name, own in times.items()}
        fastest = min(theirs, key=totals.get)
        for name in ours:
            each = [a / b for a, b in zip(times[fastest], times[name])]
            speeds.setdefault(name, []).append(f"{totals[fastest] / totals[name]:.2f}x")
            print_detail(
                f"{service.name}, {name}, threads={threads}",
                f"{totals[name] / REQUESTS * 1e3:.1f} ms a request",
                *(f"{totals[peer] / totals[name]:.2f}x {peer}" for peer in theirs),
                f"requests from {min(each):.2f}x to {max(each):.2f}x",
                f"median {statistics.median(each):.2f}x",
            )
    for name, own in speeds.items():
        print_row(f"{service.name}, {name}", *own)


def static_graph(model, feed):
    return tvmops.from_onnx(model, shapes={name: array.shape for name, array in feed.items()})


def static(service, model, options):
    """Neither build has tuning records."""
    chosen = [service.at("typical"), service.at("min"), *service.sizes(STATIC_SIZES, options.seed)]
    chosen.insert(2, {name: max(1, n // 3) for name, n in chosen[0].items()})
    graph = tvmops.from_onnx(model)
    for threads in options.threads:
        program, ratios = untuned(graph, threads), []
        for sizes in chosen:
            feed = service.feed(sizes)
            builds = {"open": program, "static": untuned(static_graph(model, feed), threads)}
            calls = {name: functools.partial(build, **feed) for name, build in builds.items()}
            require_close(calls["open"](), calls["static"](), TOLERANCE)
            times = take_turns(calls, calls, STATIC_EFFORT)
            ratios.append(ratio(times["open"], times["static"]))
            print_detail(
                f"{service.name}, {'x'.join(map(str, sizes.values()))}, threads={threads}",
                f"{statistics.median(times['static']) * 1e3:.2f} ms static",
                f"{ratios[-1]:.2f} open",
            )
        typical, *others = ratios
        print_row(
            service.name, threads, f"{typical:.2f}", f"{min(others):.2f} to {max(others):.2f}"
        )


def compile_seconds(service, model, is_open):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TVMOPS_CACHE"] = cache
        tvmops.compile(tvmops.trace(tvmops.ops.negative, tvmops.Spec((3,))))  # the runtime
        feed, start = service.feed(service.at("typical")), time.perf_counter()
        untuned(tvmops.from_onnx(model) if is_open else static_graph(model, feed), 1)
        return time.perf_counter() - start


def peak_bytes(service, model, stream):
    """Over what is resident once the model has answered its smallest request."""
    run = session(model, 1)
    run(service.feed(service.at("min")))
    baseline = memory.reset_peak()
    for sizes in [*stream, service.at("max")]:
        run(service.feed(sizes))
    return memory.peak() - baseline


def costs(service, model, options):
    """Each figure comes from a process of its own."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        kinds = (True,) if service.decides_sizes else (True, False)
        seconds = [pool.apply(compile_seconds, (service, model, kind)) for kind in kinds]
        lengths = ([], service.sizes(REQUESTS // 2, options.seed))
        peaks = [pool.apply(peak_bytes, (service, model, stream)) for stream in lengths]
    compiling = " against ".join(f"{n:.1f} s" for n in seconds)
    print_row(service.name, compiling, *(f"{peak / 2**20:.0f} MiB" for peak in peaks))


PARTS = {
    "streams": (streams,),
    "static": (static, "Threads", "Time at the typical size", "Time at six other sizes"),
    "costs": (
        costs,
        "Compiling, open against fixed",
        "Memory that the largest request adds",
        f"The same after {REQUESTS // 2} other sizes",
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--only", nargs="+", type=str.lower, choices=[s.file for s in SERVICES])
    parser.add_argument("--threads", type=positive, nargs="+", default=THREADS)
    parser.add_argument("--seed", type=int, default=0, help="of the sizes")
    parser.add_argument("--models", type=Path, default=MODELS_FOLDER, metavar="FOLDER")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()!r}")
    warnings.filterwarnings(
        "error", module="tvmops|__main__"
    )  # a session that compiles again warns
    for name in options.parts or PARTS:
        measure, *columns = PARTS[name]
        columns = columns or [f"{count} thread" + "s" * (count > 1) for count in options.threads]
        print_row("Model", *columns, heading=True)
        for service in SERVICES:
            chosen = service.file in (options.only or [service.file])
            if chosen and not (measure is static and service.decides_sizes):
                measure(service, service.model(options.models), options)
        print()


if __name__ == "__main__":
    main()
