"""An agent of the OpenAI Agents SDK: sdk_agent.py MODEL TASK whole|streamed. It prints what came of it."""

import asyncio
import json
import subprocess
import sys

from agents import Agent, Runner, function_tool


@function_tool
def shell(command: str) -> str:
    """Run a shell command."""
    return f"exit status {subprocess.run(command, shell=True).returncode}"


async def main(model, task, manner):
    rules = "\n".join(f"Rule {n}: after step {n}, check the file before you go on." for n in range(100))
    agent = Agent(name="Writer", instructions=rules, model=model, tools=[shell])
    if manner == "streamed":
        result = Runner.run_streamed(agent, task)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, task)
    usages = [response.usage for response in result.raw_responses]
    turns = [(usage.input_tokens_details.cached_tokens, usage.input_tokens) for usage in usages]
    print(json.dumps({"answer": result.final_output, "turns": turns}))


asyncio.run(main(*sys.argv[1:]))
