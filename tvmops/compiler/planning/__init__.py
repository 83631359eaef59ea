"""From a graph to the calls of kernels: inlining, layouts and grouping."""
