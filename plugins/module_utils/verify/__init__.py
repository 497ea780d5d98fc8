"""Checks of a provisioned node, and real traffic to its neighbour. Nothing here changes a setting."""
