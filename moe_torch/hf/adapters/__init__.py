"""Saving and loading adapters in PEFT's format, with all that has changed beside them."""
