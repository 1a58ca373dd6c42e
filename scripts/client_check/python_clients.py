"""One client, with its default settings, asks a question that needs a tool. It prints the final answer.

It runs in the clients' own environment, whose variables name the server and the key.
"""

import asyncio
import json
import os
import sys

MODEL, QUESTION = "scripted", "What is the weather in Paris?"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def get_weather(city: str) -> str:
    """The weather in a city."""
    return os.environ["FORECAST"] if city == "Paris" else "unknown"


def openai_chat():
    import openai

    chat, messages = openai.OpenAI().chat.completions, [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}]
    said = chat.create(model=MODEL, messages=messages, tools=tools).choices[0].message
    (call,) = said.tool_calls
    result = get_weather(**json.loads(call.function.arguments))
    messages += [said, {"role": "tool", "tool_call_id": call.id, "content": result}]
    chunks = chat.create(model=MODEL, messages=messages, tools=tools, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def openai_responses():
    import openai

    responses, items = openai.OpenAI().responses, [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "name": "get_weather", "parameters": SCHEMA}]
    with responses.stream(model=MODEL, input=items, tools=tools) as stream:
        *_, call = output = stream.get_final_response().output
    result = get_weather(**json.loads(call.arguments))
    items += [*output, {"type": "function_call_output", "call_id": call.call_id, "output": result}]
    return responses.create(model=MODEL, input=items, tools=tools).output_text


def anthropic():
    import anthropic

    api, messages = anthropic.Anthropic().messages, [{"role": "user", "content": QUESTION}]
    asked = {"model": MODEL, "tools": [{"name": "get_weather", "input_schema": SCHEMA}]}
    with api.stream(**asked, messages=messages, max_tokens=1024) as stream:
        said = stream.get_final_message()
    call = said.content[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
    messages += [{"role": "assistant", "content": said.content}, {"role": "user", "content": [result]}]
    answer = api.create(**asked, messages=messages, max_tokens=1024)
    counted = api.count_tokens(**asked, messages=messages).input_tokens
    assert counted == answer.usage.input_tokens + answer.usage.cache_read_input_tokens
    return answer.content[-1].text


def openai_agents(streams=False):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Forecaster", model=MODEL, tools=[function_tool(get_weather)])

    async def streamed():
        result = Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result

    return (asyncio.run(streamed()) if streams else Runner.run_sync(agent, QUESTION)).final_output


def pydantic_ai(provider):
    from pydantic_ai import Agent

    return Agent(f"{provider}:{MODEL}", tools=[get_weather]).run_sync(QUESTION).output


def langchain():
    from langchain.agents import create_agent

    agent = create_agent(f"openai:{MODEL}", tools=[get_weather])
    return agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})["messages"][-1].text


CLIENTS = {
    "openai, chat": openai_chat,
    "openai, responses": openai_responses,
    "anthropic": anthropic,
    "openai-agents": openai_agents,
    "openai-agents, streamed": lambda: openai_agents(streams=True),
    "pydantic-ai, openai": lambda: pydantic_ai("openai"),
    "pydantic-ai, openai-chat": lambda: pydantic_ai("openai-chat"),
    "pydantic-ai, anthropic": lambda: pydantic_ai("anthropic"),
    "langchain": langchain,
}

if __name__ == "__main__":
    print(CLIENTS[sys.argv[1]]())
