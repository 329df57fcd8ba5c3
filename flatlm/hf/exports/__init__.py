"""What export.py writes: a Transformers folder with its model card, peft adapters, or GGUF."""
