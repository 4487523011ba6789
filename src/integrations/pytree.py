"""torch's functions for nested containers, which have no public module.

They enter tuples, lists, dicts and the classes that libraries have registered, such as transformers' outputs.
"""

from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]
