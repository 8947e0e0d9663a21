"""The `dpaudit` command. It parses flags, calls the API and prints; it decides nothing."""
