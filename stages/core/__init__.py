"""The types that every stage shares: the record, the conversation, the engine's request, and errors."""
