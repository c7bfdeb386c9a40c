"""A small chat template in the syntax of each family of models, and tokenizers for them."""
# ruff: noqa: RUF001 - DeepSeek's markup has full-width bars.

import re
from functools import cache
from typing import NamedTuple

import tokenizers
from transformers import TokenizersBackend

from actors.frontend.settings import ChatSettings
from actors.frontend.tokenizer import Tokenizer
from tests.unit.text.kit import byte_level

THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
ARGUMENTS = "{{ c.function.arguments | tojson }}"
NAME = "{{ c.function.name }}"
_SPECIAL = (
    r"<\|[^<>]*>|<[a-z_]+\|>|<｜t[^<>]*>|｜DSML｜|\[/?[A-Z_]+\]|</?(?:think|tool_call|arg_key|arg_value)>"
)


class Family(NamedTuple):
    name: str
    calls: str
    thought: str = THINK
    lead: str = ""  # Between text and calls.
    most_calls: int = 3
    answer: str = ""
    macros: str = ""

    @property
    def template(self):
        text = self.macros + (
            "{% if tools %}<turn>tools {{ tools | tojson }}</s>{% endif %}"
            "{% for m in messages %}<turn>{{ m.role }}:"
            f"{{% if m.reasoning_content or m.thinking %}}{self.thought}{{% endif %}}"
            f"{{% if m.role == 'assistant' and not m.tool_calls %}}{self.answer}{{% endif %}}"
            "{{ m.content }}{% if m.tool_calls %}"
            f"{{% if m.tool_calls | length > {self.most_calls} %}}{{{{ raise_exception('too many') }}}}"
            f"{{% endif %}}{{% if m.content %}}{self.lead}{{% endif %}}{self.calls}{{% endif %}}</s>"
            "{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}"
        )
        return text.replace("\n", "{{ '\\n' }}")  # Jinja would drop those after a block.


def each(call, between=""):
    return f"{{% for c in m.tool_calls %}}{{% if not loop.first %}}{between}{{% endif %}}{call}{{% endfor %}}"


def pairs(before, after, plain="v is string"):
    value = f"{{{{ v if {plain} else v | tojson }}}}"
    return f"{{% for k, v in c.function.arguments.items() %}}{before}{value}{after}{{% endfor %}}"


def json_call(key="arguments", more=""):
    return f'{{{{ "{{" }}}}"name": "{NAME}", "{key}": {ARGUMENTS}{more}}}'


def qwen(plain):
    values = pairs("<parameter={{ k }}>\n", "\n</parameter>\n", plain)
    call = f"<tool_call>\n<function={NAME}>\n{values}</function>\n</tool_call>"
    return Family("qwen_xml", each(call, "\n"), lead="\n\n")


def glm(gap):
    values = pairs(f"<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>", f"</arg_value>{gap}")
    return Family("glm", each(f"<tool_call>{NAME}{gap}{values}</tool_call>", gap), lead=gap)


def mistral(calls):
    check = "{% if c.id | length != 9 or not c.id.isalnum() %}{{ raise_exception('bad id') }}{% endif %}"
    return Family("mistral", each(check) + calls, "[THINK]{{ m.reasoning_content }}[/THINK]")


def deepseek(call, between=""):
    calls = each(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>", between)
    return Family("deepseek", f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>")


_DSML_VALUES = pairs(
    '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">', "</｜DSML｜parameter>\n"
)
_DSML = each(f'<｜DSML｜invoke name="{NAME}">\n{_DSML_VALUES}</｜DSML｜invoke>\n')
_GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
FAMILIES = {
    "hermes": Family("hermes", each(f"<tool_call>\n{json_call()}\n</tool_call>", "\n"), lead="\n"),
    "qwen": qwen("v is string"),
    "qwen-python": qwen("v is string or v is boolean or v is none"),
    "llama": Family("llama3", each(json_call("parameters")), most_calls=1),
    "mistral": mistral(each(f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}")),
    "mistral-ids": mistral(each(f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{ARGUMENTS}")),
    "mistral-list": mistral("[TOOL_CALLS] [" + each(json_call(more=', "id": "{{ c.id }}"'), ", ") + "]"),
    "gemma": Family(
        "gemma4",
        each(f"<|tool_call>call:{NAME}{{{{ show(c.function.arguments) }}}}<tool_call|>"),
        "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
        macros=_GEMMA_VALUE,
    ),
    "glm": glm(""),
    "glm-lines": glm("\n"),
    "deepseek": deepseek(f"{NAME}<｜tool▁sep｜>{ARGUMENTS}"),
    "deepseek-fenced": deepseek(f"function<｜tool▁sep｜>{NAME}\n```json\n{ARGUMENTS}\n```", "\n"),
    "deepseek-dsml": Family("deepseek", f"<｜DSML｜tool_calls>\n{_DSML}</｜DSML｜tool_calls>", lead="\n\n"),
    "granite": Family("granite", f"<|tool_call|>[{each(json_call(), ', ')}]"),
    "harmony": Family(
        "harmony",
        each(f" to=functions.{NAME}<|channel|>commentary json<|message|>{ARGUMENTS}"),
        "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant",
        most_calls=1,
        answer="<|channel|>final<|message|>",
    ),
}


@cache
def backend(template, special):
    """With `special`, the family's markers are special tokens, and otherwise text."""
    inner = tokenizers.Tokenizer.from_str(byte_level().backend_tokenizer.to_str())
    if special:
        inner.add_special_tokens(sorted(set(re.findall(_SPECIAL, template))))
    return TokenizersBackend(tokenizer_object=inner, chat_template=template)


@cache
def tokenizer_for(template, special=True, **settings):
    return Tokenizer(backend(template, special), ChatSettings(**settings))
