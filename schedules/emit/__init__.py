"""What templates write their loops with, and its translation to TIR."""
