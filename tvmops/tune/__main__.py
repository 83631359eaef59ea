"""`python -m tvmops.tune` is `tvmops tune`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "tune")
    runpy.run_module("tvmops", run_name="__main__")
