"""Finding runs, and reading their records as arrays and tables."""
