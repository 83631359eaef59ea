"""Checks that operators and graphs are right on every target."""
