"""Bundles: checks, tuning and benchmarks that are built here and run on another machine."""
