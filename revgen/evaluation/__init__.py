"""Scores of image models and of saved samples, and the plots and pictures that show them."""
