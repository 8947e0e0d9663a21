"""The black-box audit of a function: search for neighbours and an attack, then confirm afresh."""
