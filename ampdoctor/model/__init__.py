"""The records that pass between layers. Standard library only."""
