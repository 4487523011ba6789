"""`fused_loss`: the output layer returns logits that are computed only when they are used.

`heads.py` finds the output layers and makes them return the `LazyLogits` of `logits.py`. Those follow views and casts,
and with `steps.py` scales and soft caps, by adding to a `Recipe`. `functions.py` has what reduces them over the words,
such as the cross-entropy, which `chunks.py` computes for a few rows at a time. Any other operator gets the real values.

To autograd they are an ordinary tensor, whose gradient is lazy too (`gradient.py`). So hooks work on them.
"""
