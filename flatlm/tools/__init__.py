"""What the commands other than train.py are made of: checks, comparisons and reports."""
