"""What every layer shares: specs, dtypes, targets, errors, limits and the cache folder."""
