"""Games, the search for an attack, and its confirmation on fresh runs, within one budget."""
