"""Conditioners learned from data: the ladder, its loss, and the image model built on it."""
