"""Reversals that are computed from a known distribution, in closed form or by quadrature."""
