"""Converts PyTorch networks to stage graphs."""
