"""Where a check runs: targets, emulation, guard bytes and child processes."""
