"""The engine, fetch and CPU actors, and what keeps them alive."""
