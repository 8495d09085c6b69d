"""Ways to look at a model."""
