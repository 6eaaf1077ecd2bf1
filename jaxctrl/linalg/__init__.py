"""Matrix equations: arrays in, arrays out."""
