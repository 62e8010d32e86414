"""`panscan check`."""
