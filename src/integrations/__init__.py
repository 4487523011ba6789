"""Every private name of another library that Fulmen uses, and every patch that it applies to one.

A file is named for a library, or for a part of torch. Each function says what it assumes. Nothing here knows of ranks,
strategies or loops: where a patch needs those, it takes a callback. `make lint` keeps private names out of other
folders, and `torch_internals.py` lists those of torch.
"""
