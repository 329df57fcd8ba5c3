"""From sources to numbered rows of tokens. data.py makes batches of them."""
