"""The weight shapes (N, K) of real models' linear layers."""

MODELS: dict[str, list[tuple[int, int]]] = {
    "deepseek-v3": [(2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048)],
    "qwen3-8b": [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)],
    "llama-3-70b": [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)],
    "qwen2.5-7b": [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)],
}

GPU_MODELS = ["deepseek-v3", "qwen3-8b"]
GPU_TOKENS = [1, 16, 64, 128, 512, 4096]

CPU_SHAPES = [(4096, 4096), (12288, 4096)]
CPU_TOKENS = [1, 16, 512]


def shapes_of(models: list[str]) -> list[tuple[int, int]]:
    return list(dict.fromkeys(shape for model in models for shape in MODELS[model]))
