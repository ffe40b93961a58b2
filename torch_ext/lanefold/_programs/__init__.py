"""From a user's functions to a program that the kernels can run, and its derivatives."""
