"""4-bit linear layers and experts. Start with `choice`.

vLLM's 4-bit methods choose a kernel, and pad for it, as their layer is built. So these layers are taken over then.
vLLM's method still creates the checkpoint's tensors and loads them, and we replace all that comes after.
"""
