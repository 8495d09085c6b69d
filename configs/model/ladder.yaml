widths: [32, 64, 80] # at each level, finest first; the last one repeats
components: 3 # Gaussians in each mixture
