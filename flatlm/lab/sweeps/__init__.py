"""What ablate.py runs on: sweeps, and their tables and plots."""
