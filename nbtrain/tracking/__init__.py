"""The run folder: its writer, its reader, its TensorBoard files and its pandas queries."""
