"""Recording afterwards what a run would have recorded with further arguments."""
