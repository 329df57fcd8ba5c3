"""What check.py runs."""
