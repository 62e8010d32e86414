"""Finds the input, and streams its rows."""
