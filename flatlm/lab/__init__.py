"""The lab extension: sweeps, verdicts on edits, scaling laws and reports on data."""
