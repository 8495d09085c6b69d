widths: [32, 48, 64] # at each level, finest first; the last one repeats
components: 3 # Gaussians in each mixture
