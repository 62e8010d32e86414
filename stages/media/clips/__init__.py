"""When a player shows each frame of a clip, and how."""
