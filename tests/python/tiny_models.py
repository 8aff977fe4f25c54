"""Small random models with a tokenizer, made without the network."""

from pathlib import Path

import torch

# Words that rich would take for markup, or choke on.
WORDS = ["[bold]", "[/bold]", "[/]", "[red]", ":smile:", "[link=x]", *(f"[/tag{index}]" for index in range(56))]
VOCABULARY = ["<unknown>", "<user>", *WORDS]
POSITIONS = 32


def save(folder: Path, architecture: str) -> Path:
    """`llama` has bfloat16 linear layers and a chat template; `gpt2` has float32 Conv1D layers and none."""
    import tokenizers
    import transformers

    vocabulary = {word: index for index, word in enumerate(VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)

    # No end token, so that answers run to their limit; 144 and 272 leave partial blocks.
    common = {"vocab_size": len(vocabulary), "bos_token_id": None, "eos_token_id": None, "initializer_range": 0.1}
    sizes = {"hidden_size": 144, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": POSITIONS}
    torch.manual_seed(0)
    if architecture == "llama":
        tokenizer.chat_template = "{% for message in messages %}<user> {{ message.content }}{% endfor %}"
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=272, **sizes, **common))
        model.bfloat16()
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **common))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
