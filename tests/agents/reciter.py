"""A Llama whose weights are set by hand, so that it recites five calls of an agent's shell tool.

Its layers add nothing, so each token decides the next. The chat template ends its prompt with a cue that
names the tool on offer and the number of calls so far. Its cache works as any model's does.
"""

import json
from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from tests.model.checkpoints import REAL_MODEL

CALLS = 5
ANSWER = "All five lines are written."
LOG = "log.txt"
SHELL_TOOLS = {
    "exec_command": "cmd",
    "Bash": "command",
    "shell": "command",
}  # Codex, Claude Code, the SDK's test.

_END, _DONE = "<|im_end|>", "<|done|>"
_TEMPLATE = """
{%- set state = namespace(tool=none, calls=0) %}
{%- macro cue() %}
    {%- if state.tool and state.calls < CALLS %}<|{{ state.tool }} {{ state.calls }}|>
    {%- else %}<|done|>{% endif %}
{%- endmacro %}
{%- for tool in tools or [] %}
    {%- if tool.function.name in SHELL_TOOLS %}{% set state.tool = tool.function.name %}{% endif %}
    {{- '<|im_start|>tool definition\\n' ~ tool.function | tojson ~ '<|im_end|>\\n' }}
{%- endfor %}
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\\n' ~ (cue() if message.role == 'assistant' else '') }}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
        {%- set state.calls = state.calls + 1 %}
        {{- '<tool_call>\\n' ~ call.function | tojson ~ '\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' ~ cue() }}{% endif %}
""".replace("CALLS", str(CALLS)).replace("SHELL_TOOLS", json.dumps(list(SHELL_TOOLS)))


def _lines():
    """For each cue, the pieces of its reply. A call is cut inside its arguments, so that they stream."""
    lines = {_DONE: [ANSWER]}
    for name, parameter in SHELL_TOOLS.items():
        for turn in range(CALLS):
            call = json.dumps({"name": name, "arguments": {parameter: f"echo line {turn} >> {LOG}"}})
            head, redirection, tail = f"<tool_call>\n{call}\n</tool_call>".partition(" >>")
            lines[f"<|{name} {turn}|>"] = [head, redirection + tail]
    return lines


def reciter(folder):
    """Its vocabulary is a real one with the pieces added, so that prompts have about their real lengths."""
    lines, spelling = _lines(), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [spelling.pre_tokenize_str(piece)[0][0] for line in lines.values() for piece in line]
    words = dict.fromkeys(
        [*sorted(AutoTokenizer.from_pretrained(REAL_MODEL).get_vocab()), *spelling.alphabet(), *pieces]
    )
    backend = Tokenizer(models.Unigram([(word, -1.0) for word in words]))
    backend.pre_tokenizer, backend.decoder = spelling, decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", _END, *lines])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, chat_template=_TEMPLATE)
    tokenizer.save_pretrained(folder)

    replies = [tokenizer.encode("".join([cue, *line, _END])) for cue, line in lines.items()]
    successors = dict(pair for reply in replies for pair in pairwise(reply))
    shape = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        head_dim=16,
        max_position_embeddings=2**17,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        **shape,
    )
    model = AutoModelForCausalLM.from_config(config)
    (layer,), embedding = model.model.layers, model.model.embed_tokens
    with torch.no_grad():
        for matrix in (embedding, layer.self_attn.o_proj, layer.mlp.down_proj, model.lm_head):
            matrix.weight.zero_()
        for dimension, (token, successor) in enumerate(successors.items()):
            embedding.weight[token, dimension], model.lm_head.weight[successor, dimension] = 1, 10
    model.save_pretrained(folder)
    return str(folder)
