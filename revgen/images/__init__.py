"""The image model: how a network becomes a reverse step, and its loss, sampling and editing."""
