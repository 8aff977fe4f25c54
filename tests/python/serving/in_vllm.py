"""vLLM's own loader, models and reloader in this process. Its PyPI build has no kernels for a CPU."""

import contextlib
import gc
import importlib.util
from unittest import mock


class Harness:
    name = "vllm"

    def __init__(self, folder):
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        from octad.integrations.vllm import ENGINE

        self.plugin, self._store, self._has_groups = ENGINE, folder / "store", False
        self.can_generate = importlib.util.find_spec("vllm._C_AVX2") is not None

    @contextlib.contextmanager
    def load(self, folder, rank=0, ranks=1, *, expert_parallel=False, **options):
        """The model as one of `ranks` holds it. Nothing may communicate, since the others do not exist."""
        from vllm import distributed
        from vllm.config import set_current_vllm_config
        from vllm.engine.arg_utils import EngineArgs
        from vllm.model_executor.model_loader import get_model

        arguments = EngineArgs(
            str(folder), skip_tokenizer_init=True, enforce_eager=True, enable_expert_parallel=expert_parallel, **options
        )
        # It asks for a Triton that compiles for CPUs, which loading does not use, and would start a process to look at
        # each model's class.
        in_process = mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call())
        with in_process, mock.patch("vllm.triton_utils.HAS_TRITON", True):
            self.config = arguments.create_engine_config()
        # Each load collects garbage twice, which takes a second among all that is imported.
        gc.freeze()
        with set_current_vllm_config(self.config):
            if not self._has_groups:
                distributed.init_distributed_environment(1, 0, f"file://{self._store}", 0, "gloo")
                distributed.initialize_model_parallel(backend="gloo")
                self._has_groups = True
            with mock.patch.multiple(distributed.get_tp_group(), rank_in_group=rank, world_size=ranks):
                yield get_model(vllm_config=self.config)

    def reload(self, model, saved):
        from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

        initialize_layerwise_reload(model)
        model.load_weights(sorted(saved.tensors.items()))
        finalize_layerwise_reload(model, self.config.model_config)

    def experts_layer(self, block):
        return block.mlp.experts.routed_experts

    def experts_of(self, block):
        layer = self.experts_layer(block)
        assert type(layer.quant_method).__name__ == "OctadMoEMethod"
        return lambda x, ids, weights: layer.forward_modular(x, weights, ids)

    def absorbed_keys(self, attention):
        return attention.mla_attn.mla_attn.W_UK_T
