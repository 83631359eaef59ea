"""`tvmops check model.onnx --vs onnxruntime`."""

import functools
import math
from typing import Any

from tvmops.cli.output import print_json, print_table
from tvmops.cli.reporting import Page
from tvmops.compiler.pipeline import compile
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.files.reading import naming
from tvmops.harness.peers.divergence import Comparison, compare
from tvmops.harness.peers.onnx_runs import tvmops_outputs
from tvmops.work.inputs import inputs_for, read_inputs
from tvmops.work.loading import load_model, names_model, taken_by
from tvmops.work.options import GraphOptions

_CAUSES = {
    "node": "The node itself differs: both sides were given the same inputs.",
    "rounding": (
        "No node differs when both sides are given the same inputs. "
        "This is rounding, which adds up or is magnified on the way."
    ),
    "fusion": (
        "The outputs agree when every value is stored. "
        "The difference comes from compiling this node together with those before it."
    ),
    "unconfirmed": "All values before it agree, but ONNX Runtime cannot run this node alone.",
}


def check_versus(
    peer: str,
    name: str | None,
    flags: GraphOptions,
    files: list[str] | None,
    seed: int,
    json: bool,
    page: Page | None,
    **settings: Any,
) -> int:
    """The exit status. `settings` are those of `compile`."""
    if peer.strip().lower() != "onnxruntime":
        raise BadValue(f"unknown peer {peer!r}; check compares only with --vs onnxruntime")
    if name is None or not names_model(name):
        raise BadValue("--vs onnxruntime needs a model, as in: tvmops check model.onnx --vs ...")
    given = read_inputs(files)
    model, specs, fixed = load_model(name, flags, given)
    feed = inputs_for(specs, taken_by(model, given), seed) | fixed
    build = functools.partial(compile, **settings)
    with naming(name):
        comparison = compare(model, feed, functools.partial(tvmops_outputs, build=build))
    (print_json if json else _print)(comparison)
    if page:
        from tvmops.reports.pages import versus_page

        page.write(versus_page(page.work, settings["target"], comparison, _CAUSES))
    return int(not comparison.passed)


def _print(comparison: Comparison) -> None:
    rows = [
        [each.name, each.type, "ok" if each.passed else "FAILED", _share(each.error)]
        for each in comparison.outputs
    ]
    print_table(["output", "type", "onnxruntime", "difference"], rows, left=3)
    verdict = "agree to" if comparison.passed else "differ by more than"
    print(f"\nThe outputs {verdict} {comparison.tolerance:.1e} of the largest value.")
    if node := comparison.node:
        print(
            f"The first node that differs is {node.name!r} ({node.op_type}, number {node.number}). "
            f"Its output {node.output.name!r} has {node.output.detail}.\n{_CAUSES[node.cause]}"
        )
    elif comparison.note:
        print(f"No node is named: {comparison.note}.")


def _share(error: float) -> str:
    return f"{error:.1e}" if math.isfinite(error) else "unequal"
