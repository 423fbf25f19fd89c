"""Other libraries' calls on Surefoot's core: `flashinfer` and `flash_attn`. They translate arguments, and no more."""
