"""Transformers, peft and lm-evaluation-harness: their models as ours, and ours as theirs."""
