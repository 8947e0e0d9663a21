"""An unedited script as a function from a table to what it prints and writes."""
