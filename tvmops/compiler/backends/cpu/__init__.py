"""The back end for CPUs, and the passes that only its templates can serve."""
