"""Runs programs on a GPU, or on its simulator."""
