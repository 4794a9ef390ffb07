"""Keras 3 models on the JAX backend. Only a Keras model makes anything import this."""
