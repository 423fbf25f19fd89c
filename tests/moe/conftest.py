from tests.attention.conftest import backend, gpu_backend, kernel_backend

__all__ = ["backend", "gpu_backend", "kernel_backend"]
