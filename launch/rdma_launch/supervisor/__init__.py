"""What runs on the batch host and takes the job's decisions. Standard library only."""
