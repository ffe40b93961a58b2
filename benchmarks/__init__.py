"""Times lanefold beside stock torch and its peers. Run ``python -m benchmarks --help``."""
