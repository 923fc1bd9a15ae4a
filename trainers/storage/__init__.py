"""The stored formats: weights and checkpoints."""
