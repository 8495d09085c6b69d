"""Systems on vectors: forward steps, their exact and learned reversals, and statistical checks.

States have n entries and noise has m. "Rows" means a 2-D batch, such as (N, n). A "spread" is the
robust standard deviation that `laws.median_and_spread` computes. Numbers of equations, lemmas and
theorems are the paper's, which docs/paper.md maps to the code.
"""
