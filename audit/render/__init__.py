"""Shows a document in the terminal, as a page and to CI systems. It knows nothing of audits."""
