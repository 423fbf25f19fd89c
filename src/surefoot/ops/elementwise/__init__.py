"""The small operators between a decoder's products: RMSNorm, gated activations, and RoPE with the cache write."""
