"""Quantised networks against ONNX Runtime and OpenVINO, and a 4-bit product written in TE.

python benchmarks/low_precision.py [--folder models]
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from cases.onnx_files import INT8_TOLERANCE, work_of
from cases.quantized import TITLES, four_bit_products, quantized
from fetch_models import fetch
from measuring.timing import THREADS, median_times, print_row, require_close, untuned

ROUNDS = 15


def networks(folder):
    cases = {f"{title}, QDQ": (quantized(folder, name), None) for name, title in TITLES.items()}
    cases["MiniLM in int8, 128 tokens"] = *fetch(folder, ["minilm_int8"]), {"input_ids": (1, 128)}
    print_row("Model", "Threads", "Time", "Over ONNX Runtime", "Over OpenVINO", heading=True)
    for title, (path, shapes) in cases.items():
        work = work_of(path, shapes)
        for threads in THREADS:
            ours = work.start(untuned(work.graph, threads))
            peers = [peer.start(threads) for peer in work.peers]
            require_close(np.asarray(ours()), peers[0]()[0], INT8_TOLERANCE)
            times, ratios = median_times([ours, *peers], threads, ROUNDS)
            speeds = (f"{1 / ratio:.2f}x" for ratio in ratios[1:])
            print_row(title, threads, f"{times[0] * 1e3:.1f} ms", *speeds)


def products():
    print_row("Rows, by 8192 x 2048", "Threads", "Imported", "Speed of the TE", heading=True)
    for rows in (1, 128):
        x, *graphs = four_bit_products(rows, 8192, 2048)
        for threads in THREADS:
            written, imported = (partial(untuned(graph, threads), x) for graph in graphs)
            require_close(written(), imported(), 1e-5)
            times, ratios = median_times([imported, written], threads, ROUNDS)
            print_row(rows, threads, f"{times[0] * 1e3:.2f} ms", f"{ratios[1]:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path("models"))
    networks(parser.parse_args().folder)
    print()
    products()
