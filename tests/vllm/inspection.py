"""A worker extension, for what only shows inside a loaded model."""

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights


class Inspection:
    def save_4_bit_layers(self, path):
        """Each one's bytes. For a linear layer, also its matrix as MLA reads it, and as compiled code sees it."""
        found = {}
        for name, layer in self.model_runner.get_model().named_modules():
            if hasattr(layer, "surefoot_verdict"):
                storages = [each.untyped_storage() for each in (*layer.parameters(), *layer.buffers())]
                found[name] = {"bytes": sum({each.data_ptr(): each.nbytes() for each in storages}.values())}
            if name in found and isinstance(layer, LinearBase):
                eye = torch.eye(layer.input_size, dtype=layer.params_dtype, device=self.device)
                compiled = torch.compile(layer.quant_method.apply, backend="aot_eager", fullgraph=True)
                found[name]["read"] = get_and_maybe_dequant_weights(layer, layer.params_dtype).cpu()
                found[name]["compiled"] = compiled(layer, eye).T.cpu()
        torch.save(found, path)
