"""Paths, URLs and their credentials; HTTP; retries; atomic writes."""
