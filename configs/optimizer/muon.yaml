# Muon and Adam, with the defaults of OptimizerSettings.
{}
