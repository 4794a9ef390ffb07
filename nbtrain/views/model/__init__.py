"""From a run's records to one snapshot of bounded size."""
