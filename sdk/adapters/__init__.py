"""Exposes the caller's image objects as planes."""
