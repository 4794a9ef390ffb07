"""Faster forms of some operations, for XLA's CPU backend. Each equals XLA's own to rounding."""
