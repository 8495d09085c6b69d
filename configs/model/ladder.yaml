widths: null # at each level, finest first, such as [48, 80, 96]; by default they follow the time
components: 2 # Gaussians in each mixture
autoregressive: true # each group of entries sees the earlier groups
objective: samples # or likelihood
