"""Saving and loading the adapters of ``add_lora``, in PEFT's format."""
