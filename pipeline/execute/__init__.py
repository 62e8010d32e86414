"""Runs the stages over the rows that need doing, in this process or on Ray, and commits them."""
