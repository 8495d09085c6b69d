size: null # tiny, small, base, medium or large; by default it follows the device, the time and the data
widths: null # in place of the size's widths at each level, finest first, such as [48, 80, 96]
components: 2 # Gaussians in each mixture
autoregressive: true # each group of entries sees the earlier groups
objective: samples # or likelihood
dropout: 0.0 # the share of each block's hidden channels that training drops
repair: null # the share of images that teach it to inpaint and upscale; none, or that of init
autoencoder: null # a diffusers AutoencoderKL, by name or folder, whose latents it draws
network: null # your own: model.network._target_=MODULE.FUNCTION
