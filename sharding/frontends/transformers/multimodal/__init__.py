"""The encoders and vision towers that come before a decoder."""
