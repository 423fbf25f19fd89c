"""From a model to its kernels: its config, its specs, and a bundle that holds them."""
