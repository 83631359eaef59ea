"""What operators are checked on: samples, shapes, values and kinds of array."""
