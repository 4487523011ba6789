"""The memory that each rank will need, found on the CPU by running real steps on tensors without values."""
