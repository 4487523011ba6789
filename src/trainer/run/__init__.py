"""What the loops work with: hooks, data, and the ranks' agreement."""
