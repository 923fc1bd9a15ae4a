"""Video files and pipes: decoding, encoding in segments, and copying the other streams."""
