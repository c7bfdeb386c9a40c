"""Tiny random checkpoints, saved by transformers, and transformers' own answers for them."""

from functools import lru_cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_TOKEN = 2
WORDS = ["yes", "no", "Yes", "No"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_tokenizer():
    """One token for each byte, the special tokens, and one for each of WORDS and their beginnings."""
    merges = [(word[:length], word[length]) for word in WORDS for length in range(1, len(word))]
    pieces = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL_TOKENS[END_TOKEN], chat_template=CHAT_TEMPLATE
    )


VOCAB_SIZE = len(tiny_tokenizer())


def tiny_llama(folder, *, seed=0, dtype=torch.float32, max_shard_size="1GB", **settings) -> Path:
    """Save a two-layer Llama with a tokenizer and a chat template. `settings` go to its LlamaConfig.

    Its head is untied and its weights are large, so that its greedy text depends on the whole prompt.
    """
    defaults = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,  # The smallest that FlashInfer has.
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": END_TOKEN,
    }
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = LlamaForCausalLM(LlamaConfig(**defaults | settings))
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2:
                parameter.normal_(std=1.5 * parameter.shape[1] ** -0.5)
            else:  # transformers starts norms at 1 and biases at 0, which would hide their absence.
                parameter.normal_(mean=float("norm" in name), std=0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


@lru_cache(maxsize=4)
def transformers_model(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


@torch.inference_mode()
def reference_logits(model, tokens):
    """transformers' float32 [tokens, vocabulary] logits, for a folder or a hub name."""
    return transformers_model(str(model))(torch.tensor([list(tokens)])).logits[0]


def reference_greedy(model, prompt, count):
    """The next `count` greedy tokens by transformers, end tokens or not."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference_logits(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
