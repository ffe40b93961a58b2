"""Derivatives of the built-in operators."""
