"""Everything on vectors: forward systems, their exact and learned reversals, and checks."""
