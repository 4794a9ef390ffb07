"""All that one Trainer owns: its state, its run, its updates and its journal."""
