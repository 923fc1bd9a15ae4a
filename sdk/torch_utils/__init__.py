"""The only part of `sdk` that imports torch."""
