"""A generic QDQ INT8 quantizer."""
