"""Operators and traceable functions inside PyTorch."""
