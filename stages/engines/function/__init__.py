"""The engine of a step that is the user's own function or class."""
