"""What happens to one row. Nothing here knows of Ray."""
