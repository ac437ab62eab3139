"""PEFT's own LoRA on our experts."""
