"""Scores finished rows against their references."""
