"""Validation, schemas, concurrency and progress bars."""
