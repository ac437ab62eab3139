"""What a router counts in training, and how backward reaches that."""
