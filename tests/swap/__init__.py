"""Unchanged programs with the swap-in on."""
