"""The kernels that model.py calls by name, and the trial of those that only a GPU can run."""
