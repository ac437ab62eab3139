"""Finding a model's MoE blocks, checking them, and the blocks that take their place."""
