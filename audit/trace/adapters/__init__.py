"""One file for each library whose mechanisms draw their own noise. All are loaded."""
