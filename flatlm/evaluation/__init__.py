"""What eval.py and `generate.py --data` run on."""
