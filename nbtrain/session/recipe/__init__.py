"""What a Trainer sees of its job, and what a resume may not change of that."""
