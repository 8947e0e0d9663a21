"""The user's tables and text files."""
