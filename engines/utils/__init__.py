"""Atomic file writes, hashes and the user cache."""
