"""Upscaling many files: output paths, the journal of finished work, and local or Ray execution."""
