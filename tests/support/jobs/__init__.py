"""Jobs whose replies a test knows in advance."""
