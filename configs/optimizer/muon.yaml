# Muon on the wide matrices and Adam on the rest.
lr: 0.006 # the peak rate
