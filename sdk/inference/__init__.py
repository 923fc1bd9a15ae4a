"""Runs a model on images: programs, engines and tiles."""
