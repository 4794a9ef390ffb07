"""The files of a run, as docs/run-format.md specifies them."""
