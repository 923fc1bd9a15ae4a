"""Indexes and searches a library of reference images."""
