"""What the plugins for SGLang and vLLM share. Nothing here imports either engine."""
