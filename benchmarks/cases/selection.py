"""All the cases by group, and the options that choose among them."""

import argparse
import fnmatch
from pathlib import Path

from measuring import avx2
from measuring.timing import THREADS

from cases import operators
from cases.models import models
from cases.onnx_files import onnx_models
from cases.training import STEPS

MODELS_FOLDER = Path(__file__).parents[2] / "models"


def all_cases(folder=MODELS_FOLDER, seed=0):
    return {
        "operators": operators.FIXED,
        "models": models(folder),
        "training": STEPS,
        "random": operators.drawn(seed),
        "onnx": onnx_models(folder),
    }


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"it must be at least 1, not {text}")
    return number


def parser_for(description, groups):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    several = {"nargs": "+", "action": "extend"}
    parser.add_argument("--group", type=str.lower, choices=groups, **several)
    parser.add_argument(
        "--only", metavar="PATTERN", help="part of a case's name; * matches anything", **several
    )
    parser.add_argument("--threads", type=positive, nargs="+", default=THREADS)
    parser.add_argument("--models", type=Path, default=MODELS_FOLDER, metavar="FOLDER")
    parser.add_argument(
        "--avx2",
        dest="target",
        action="store_const",
        const=avx2.TARGET,
        default="llvm",
        help=f"build for {avx2.TARGET}, and hold the peers to AVX2",
    )
    parser.set_defaults(groups=groups)
    return parser


def chosen_cases(parser, arguments, seed=0):
    """The cases that the options name, by group. A pattern that names none is an error."""
    groups = {
        group: cases
        for group, cases in all_cases(arguments.models, seed).items()
        if group in (arguments.group or arguments.groups)
    }

    def matches(case, pattern):
        return fnmatch.fnmatchcase(case.name.lower(), f"*{pattern.lower()}*")

    patterns = arguments.only or ["*"]
    for pattern in patterns:
        if not any(matches(case, pattern) for cases in groups.values() for case in cases):
            parser.error(f"no case matches {pattern!r}; see python benchmarks/cpu.py --list")
    return {
        group: kept
        for group, cases in groups.items()
        if (kept := [case for case in cases if any(matches(case, p) for p in patterns)])
    }
