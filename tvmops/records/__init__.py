"""The tuning log: what was measured to be fastest, for which kernel on which machine."""
