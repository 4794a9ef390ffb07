"""The files of a run, as docs/reference/run-format.md specifies them."""
