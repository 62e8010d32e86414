"""The engine for any chat-completions server."""
