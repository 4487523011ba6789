"""Around the loops: flags to objects, checks, defaults, and handing results back."""
