"""Metadata blocks, handled as bytes so that unknown fields and text encodings are preserved."""
