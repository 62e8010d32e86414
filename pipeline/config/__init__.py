"""A job's settings: the model of them, loading them, and giving each part its own."""
