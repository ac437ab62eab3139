"""How tokens travel to experts on other ranks, and back."""
