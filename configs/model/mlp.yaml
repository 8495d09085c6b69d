widths: [64, 64, 64] # of the hidden layers
components: 8 # Gaussians in each mixture
