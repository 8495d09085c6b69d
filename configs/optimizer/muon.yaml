# Muon on the wide matrices and Adam on the rest.
lr: 0.004 # the peak rate
