"""What ``--attention-backend SUREFOOT`` adds to attention and sampling. Start with `model`.

vLLM builds its model as usual. Before the weights are loaded, each module that we can serve gets our forward pass. The
modules, their names and their parameters stay, so loading, LoRA, sleep mode and reloading need know nothing of it.
"""
