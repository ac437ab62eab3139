"""Training checkpoints, which load in any layout."""
