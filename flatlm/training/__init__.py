"""What surrounds train.py's loop: engines, the plan, the run folder, tracking and guards."""
