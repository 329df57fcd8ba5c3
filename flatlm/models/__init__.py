"""Models at rest and at work: building one, checkpoints, Transformers both ways, sampling."""
