"""Sends too long a prompt through LiteLLM and LangChain: overflowing.py URL MODEL KEY.

It prints, for each way, whether the library raised its own error for a context overflow.
"""

import json
import sys

import litellm
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

url, model, key = sys.argv[1:]
messages = [{"role": "user", "content": "salt " * 100_000}]


def raises(kind, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Exception as error:
        return isinstance(error, kind) or repr(error)
    return "no error"


def through_litellm(provider, base):
    options = {"messages": messages, "api_base": base, "api_key": key, "max_tokens": 8}
    return raises(litellm.ContextWindowExceededError, litellm.completion, f"{provider}/{model}", **options)


def through_langchain(kind, base, **options):
    return raises(
        ContextOverflowError, kind(model=model, base_url=base, api_key=key, **options).invoke, messages
    )


litellm.suppress_debug_info = True
outcomes = {
    "LiteLLM, OpenAI": through_litellm("openai", f"{url}/v1"),
    "LiteLLM, vLLM": through_litellm("hosted_vllm", f"{url}/v1"),
    "LiteLLM, Anthropic": through_litellm("anthropic", url),
    "LangChain, chat": through_langchain(ChatOpenAI, f"{url}/v1"),
    "LangChain, Responses": through_langchain(ChatOpenAI, f"{url}/v1", use_responses_api=True),
    "LangChain, Anthropic": through_langchain(ChatAnthropic, url),
}
print(json.dumps(outcomes))
