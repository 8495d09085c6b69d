"""Training with Lightning: the module, the data modules, and a run with its folder."""
