"""Templates for sorts, scans and scatters."""
