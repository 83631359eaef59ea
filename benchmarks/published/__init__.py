"""The figures that the docs show, with their format, their goals and their chart."""
