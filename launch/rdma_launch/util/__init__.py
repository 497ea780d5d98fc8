"""Files, processes, secrets and JSON, with no knowledge of jobs. Standard library only."""
