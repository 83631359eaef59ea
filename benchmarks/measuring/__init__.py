"""How it is measured, and against which other products."""
