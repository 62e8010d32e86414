"""Small models, their chats, and the oracle."""
