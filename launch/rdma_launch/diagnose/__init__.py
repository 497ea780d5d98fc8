"""Finds the cause of a failure in a job's logs. `causes.py` holds what is known; the rest reads and weighs."""
