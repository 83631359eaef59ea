"""Operators as records, the graphs that they form, and tracing."""
