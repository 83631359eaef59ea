"""Golden snapshots and their files."""
