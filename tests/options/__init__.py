"""Masks, segments, initial values and the other options that torch's operators lack."""
