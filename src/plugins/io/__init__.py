"""How a checkpoint gets to storage and back."""
