"""A Slurm cluster in namespaces on this machine, with no route out."""
