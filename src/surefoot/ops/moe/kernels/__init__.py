"""The kernels of a layer of experts. A *slot* is one of a token's choices: ``slot = token * top_k + choice``.

logits     the router's product, where an adapter has only a few tokens
route      logits to ids and weights, if the call was given logits
plan       groups the slots by expert, into tiles
gemm       gathers each tile's rows of x, multiplies them by its expert's `w_in`, and activates
quantize   the linear layers', with `fp8_inputs`
gemm       the same again, with `w_out`
combine    adds up each token's slots, in their order

Between kernels a slot's row stays at the slot's own place, so nothing is permuted, and no result depends on which tile
a slot was in. For a few tokens, the first kernel also rounds x, and `route` does the planning.
"""
