"""Pure rules over history, one function each. `judge.py` lists and runs them."""
