"""Going back to a step of a run: for a fork, for an explanation, and after an error."""
