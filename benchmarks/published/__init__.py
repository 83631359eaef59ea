"""The figures that the docs show, with their format and their chart."""
