"""The one writer of a run, with its queue, its compaction and its uploads."""
