"""Looks after tuning logs: what they hold, whether it is right, merging and pruning."""
