"""The audit of a function that trains a language model.

`records` reads the texts, `training` calls the function, `games` plants the canaries, and `verdict`
has them judged. `findings` says what they showed.
"""
