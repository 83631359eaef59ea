"""TVM in and out: an operator of a PrimFunc, and an IRModule of a graph."""
