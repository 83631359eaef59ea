"""What a command names as its work: a model, an operator or an export, its inputs and its peer."""
