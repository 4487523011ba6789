"""`skip_padding`: the blocks of a Hugging Face model run on the real tokens alone.

`stacks.py` finds the lists of blocks, and `skipper.py` decides for each pass through one whether to skip. If so,
each block (`blocks.py`) packs its tokens into one row (`packing.py`), and takes that apart again for attention
(`attention.py`). Between the blocks, tensors keep their padded shapes, so no other transform has to know.

The first passes are observed: they compute everything, compare each block with its packed form, and follow the padded
positions through the rest of the step (`utils/shadowed.py`). `findings.py` keeps what they have shown.
"""
