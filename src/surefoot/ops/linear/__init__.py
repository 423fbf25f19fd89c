"""Linear layers: ``y = x @ weight.T + bias``, over 16-bit and fp8 weights."""
