"""What compiles on demand: eager calls, `jit` and `value_and_grad`."""
