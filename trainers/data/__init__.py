"""Training data: images, their degraded versions, and random patches."""
