"""Weights in, a verified deployable model out."""
