"""From kernels' objects to a library: the host function and its arena."""
