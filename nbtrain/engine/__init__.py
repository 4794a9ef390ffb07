"""All the JAX: steps, chunks, feeds, the mesh and checkpoints. It yields events."""
