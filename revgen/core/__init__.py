"""The method: forward systems, the monotone cdf and its inverse, the walk, steps and chains.

Throughout, `x_next` is the paper's x_{k+1}, u the forward noise, v the uniform reverse noise
and z = Phi^-1(v). The code carries z, because v rounds to 1 in the upper tail.
"""
