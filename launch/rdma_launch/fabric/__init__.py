"""The probe: facts about a node, and what follows from them. Standard library only."""
