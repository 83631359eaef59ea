"""Tuning records that ship with tvmops, in one folder for each target."""
