"""What scale.py runs on: ladders of runs, and scaling laws."""
