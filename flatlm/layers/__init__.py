"""What model.py's layers rest on: fast paths, positions, extras and LoRA."""
