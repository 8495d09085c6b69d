"""The method itself: the monotone cdf and its inverse, conditioners, reverse steps and chains.

A forward step is x_next = f(x, u), with noise u, and x = g(x_next, u) undoes it. The reverse step
therefore only has to draw u given x_next. It does so by inverse transform sampling: u = psi(x_next,
v) for uniform v, where psi inverts the conditional cdf v = h(x_next, u).

These are the paper's symbols, with `x_next` for its x_{k+1}. The code works with the standard
normal z = Phi^-1(v) instead of v, because v rounds to 1 in the upper tail. Throughout `core`,
`encode` maps u to z and `decode` maps z to u. A "law" is a probability distribution.
"""
