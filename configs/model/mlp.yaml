widths: [32, 32, 32] # of the hidden layers
components: 8 # Gaussians in each mixture
