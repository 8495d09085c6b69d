"""Reversals that are computed from a known law: in closed form, by quadrature, or affine."""
