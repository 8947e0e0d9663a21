"""Test differential-privacy claims by attacking the code that makes them."""
