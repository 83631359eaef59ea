"""Templates for small sliding windows."""
