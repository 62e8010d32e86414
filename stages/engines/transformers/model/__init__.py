"""The model itself: loading it, its vision tower, and attention over our KV cache."""
