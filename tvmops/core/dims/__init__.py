"""Sizes that are chosen at run time: their algebra, their conditions, and their storage."""
