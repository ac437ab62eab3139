"""Our layers in transformers' ``Trainer`` and in TRL's trainers."""
