"""From a replayed step to its rows, its layers, its line of code and a remedy."""
