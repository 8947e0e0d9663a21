"""Running trials of one step: in disposable copies of the script, or on a step function."""
