"""Everything that knows Slurm's commands and formats. Standard library only."""
