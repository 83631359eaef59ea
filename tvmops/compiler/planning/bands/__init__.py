"""Runs a chain of tensors band by band, so that its large intermediates are never stored whole."""
