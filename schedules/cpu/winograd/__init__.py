"""Convolutions with small square filters, and their gradients, with fewer multiplications."""
