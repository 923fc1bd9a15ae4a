"""Extracts detail from aligned references and fuses it."""
