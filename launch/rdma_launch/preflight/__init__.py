"""What is tried in the allocation before the program starts. Standard library only."""
