# Muon on the wide matrices and Adam on the rest.
lr: 0.006 # the peak rate
weight_decay: 0.0 # each update shrinks the wide matrices by this times the rate
replay: true # on a GPU, replay each update as CUDA graphs
compile_blocks: null # in those graphs; by default in runs of 20 minutes or more
