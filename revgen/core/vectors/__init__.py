"""Forward systems on vectors, their laws, and what their conditioners share."""
