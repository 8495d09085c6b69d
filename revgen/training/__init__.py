"""Training with Lightning: the module, the data module, and a run with its folder."""
