"""A module on its ranks: the plan, the transforms that carry it out, and the model that runs the result."""
