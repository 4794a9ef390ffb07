"""One fit, on the host: its arguments, its schedule, its loop and its recorder."""
