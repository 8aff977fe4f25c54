"""SGLang's quantization layer as thin calls of octad, with a module for each of upstream's under its last name.

docs/sglang-compat.md lists the modules, what is left out, and every difference.
"""
