"""Reverse-mode derivatives: of an expression, of an operator, and of a graph."""
