"""One snapshot of a run, shown as a widget, as terminal text or as an HTML page."""
