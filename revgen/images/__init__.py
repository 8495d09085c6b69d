"""The image model: the law of u that a network gives, its loss, sampling, codes and editing."""
