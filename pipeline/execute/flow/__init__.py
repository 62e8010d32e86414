"""How rows get to an engine: in blocks, and then one by one, within a budget of bytes."""
