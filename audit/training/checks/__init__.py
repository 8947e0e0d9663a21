"""From what was watched and probed to findings."""
