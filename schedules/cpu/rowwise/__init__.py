"""Templates for several passes over each row, attention among them."""
