"""The built-in scans and reductions: their results, arguments and transforms."""
