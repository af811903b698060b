"""A deterministic simulator: the product's own node core on virtual time, links and models."""
