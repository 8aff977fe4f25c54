"""SGLang's own loader, models and updater in this process, on a CPU for which SGLang has no kernels."""

import contextlib
import copy
import dataclasses
import importlib.util
import inspect
import os
from pathlib import Path
from types import SimpleNamespace


def prepare():
    """Before anything else of SGLang is imported, in each process."""
    # Importing all its other models would take most of the tests' time.
    models = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    unused = {path.stem for path in models.glob("*.py")} - {"deepseek_v2", "llama", "qwen2_moe", "qwen3_moe"}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused)

    from sglang.srt.layers.moe.token_dispatcher import standard
    from sglang.srt.layers.rotary_embedding import base

    # SGLang knows that it runs on a CPU only if it has its kernels for one. These two modules need not have them.
    base._is_cpu = True
    standard.get_device = lambda: "cpu"


def server_options(folder, **options):
    return {
        "model_path": str(folder),
        "device": "cpu",
        "attention_backend": "torch_native",
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "skip_tokenizer_init": True,
        "disable_overlap_schedule": True,
        "max_total_tokens": 256,
        **options,
    }


def _call(function, **arguments):
    """With those that this version's signature has."""
    names = inspect.signature(function).parameters
    return function(**{name: value for name, value in arguments.items() if name in names})


class Harness:
    name = "sglang"
    can_generate = True

    def __init__(self, folder):
        prepare()
        from sglang.srt.plugins import load_plugins

        load_plugins()
        from octad.integrations.sglang import ENGINE

        self.plugin, self._store, self._has_groups = ENGINE, folder / "store", False

    def _publish(self, folder, **options):
        from sglang.srt import distributed, runtime_context
        from sglang.srt.configs.model_config import ModelConfig
        from sglang.srt.layers.dp_attention import initialize_dp_attention
        from sglang.srt.layers.moe import initialize_moe_config
        from sglang.srt.server_args import ServerArgs

        arguments = ServerArgs(**server_options(folder, **options))
        ranks = runtime_context.SpawnRanks(0) if hasattr(runtime_context, "SpawnRanks") else None
        _call(runtime_context.publish, server_args=arguments, role="scheduler", ranks=ranks)
        config = ModelConfig.from_server_args(arguments)
        _call(initialize_moe_config, server_args=arguments)
        if not self._has_groups:
            distributed.init_distributed_environment(1, 0, f"file://{self._store}", 0, "gloo")
            distributed.initialize_model_parallel(backend="gloo")
            self._has_groups = True
        _call(initialize_dp_attention, server_args=arguments, model_config=config)
        return config

    @contextlib.contextmanager
    def load(self, folder, rank=0, ranks=1, *, expert_parallel=False, load_format="auto", **options):
        """The model as one of `ranks` holds it. Nothing may communicate, since the others do not exist."""
        from sglang.srt.configs.device_config import DeviceConfig
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.model_loader import get_model
        from sglang.srt.runtime_context import get_parallel

        self._config = self._publish(folder, load_format=load_format, **options)
        places = {}
        for name in ("tp", "attn_tp", "moe_ep" if expert_parallel else "moe_tp"):
            group = copy.copy(get_parallel().tp_group)
            group.rank_in_group, group.world_size = rank, ranks
            places |= {f"{name}_rank": rank, f"{name}_size": ranks, f"{name}_group": group}
        places["moe_tp_size" if expert_parallel else "moe_ep_size"] = 1
        with get_parallel().override(**places):
            loading = LoadConfig(load_format="dummy" if load_format == "dummy" else "auto")
            yield get_model(model_config=self._config, load_config=loading, device_config=DeviceConfig("cpu"))

    def updater(self, model):
        from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
        from sglang.srt.runtime_context import get_server_args

        def nothing(*_, **__):
            """There is no model runner to tell."""

        fields = dataclasses.fields(WeightUpdater)
        required = {each.name: nothing for each in fields if each.default is each.default_factory}
        own = {"tp_rank": 0, "device": "cpu", "gpu_id": 0, "model_config": self._config, "custom_weight_loaders": {}}
        runner = SimpleNamespace(server_args=get_server_args())
        return WeightUpdater(**required | own | {"get_model": lambda: model, "get_model_runner": lambda: runner})

    def reload(self, model, saved):
        succeeded, message = self.updater(model).update_weights_from_disk(str(saved.folder), "auto")
        assert succeeded, message

    def experts_layer(self, block):
        return block.mlp.experts

    def experts_of(self, block):
        from sglang.srt.layers.moe.topk import StandardTopKOutput

        layer = self.experts_layer(block)
        assert type(layer.quant_method).__name__ == "OctadMoEMethod"
        return lambda x, ids, weights: layer(x, StandardTopKOutput(weights, ids, None))

    def absorbed_keys(self, attention):
        return attention.w_kc.float() * (1 if attention.w_scale is None else attention.w_scale)
