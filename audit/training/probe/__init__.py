"""Running trials in disposable copies of the script."""
