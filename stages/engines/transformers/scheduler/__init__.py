"""Continuous batching: which rows run in each step, and which token each gets."""
