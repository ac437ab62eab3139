"""Reading and writing the experts of a transformers folder, one layer at a time."""
