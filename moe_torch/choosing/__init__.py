"""Seeing which experts some data uses, and pruning or training by that."""
