"""Which rank holds what, and the collectives that keep the ranks in step."""
