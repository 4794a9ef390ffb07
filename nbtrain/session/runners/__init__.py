"""The ways to run a fit. They alone know of threads and signals."""
