"""Attention over the KV cache, and where it enters the model."""
