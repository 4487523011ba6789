"""`plan`: which set-ups of a model fit on some devices.

`profile.py` measures the model once, without its arithmetic. `set_ups.py` lists what could run it, best first, and
`formula.py` guesses each one's memory. `search.py` has the estimator confirm those that seem to fit.
"""
