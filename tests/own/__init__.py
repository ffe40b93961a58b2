"""Operators that users write: tracing, compiling, results and gradients."""
