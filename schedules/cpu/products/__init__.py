"""Templates for sums of products, and the loops that they share."""
