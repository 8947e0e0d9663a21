"""What runs inside the script, and the recording that it leaves."""
