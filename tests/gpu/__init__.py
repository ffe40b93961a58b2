"""The GPU kernels, their planner and runtimes, and the emulator that runs them."""
