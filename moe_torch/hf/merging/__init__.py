"""Merging an adapter into a folder, and quantising or expanding one, a piece at a time."""
