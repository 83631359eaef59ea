"""From a graph to one native function."""
