"""How one GPU is cut into slices, with no models."""
