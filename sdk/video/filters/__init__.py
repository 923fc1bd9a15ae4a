"""The filters between the decoder and the encoder."""
