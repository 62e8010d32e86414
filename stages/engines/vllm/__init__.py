"""The engine that runs vLLM inside its actor."""
