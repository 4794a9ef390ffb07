"""A sweep apart from its Trainers: the configs, and the rounds of pruning."""
