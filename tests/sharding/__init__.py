"""Tensors that are split over several processes."""
