"""From a job file to a queued run."""
