"""The `openai` SDK and LangChain, on a model whose chat template knows no tools."""

from typing import Literal

import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from tests.stepring.gateway.support import NAME

BOB = "Bob, 52, lives in Rome."
QUESTION = "What is the weather in Paris?"
FORECAST = "It is 17 degrees and sunny in Paris."
OPTIONS = {"model": NAME, "temperature": 0, "max_completion_tokens": 64}


class Person(BaseModel):
    """Someone's name and age."""

    name: str
    age: int


class Weather(BaseModel):
    """Today's weather in a city."""

    city: Literal["Oslo", "Paris", "Rome"]


@tool(args_schema=Weather)
def weather(city):
    """Today's weather in a city."""
    return FORECAST if city == "Paris" else "Unknown."


@pytest.fixture(scope="module")
def chat(api):
    return ChatOpenAI(base_url=f"http://{api.address}/v1", api_key="none", max_retries=0, **OPTIONS)


def test_the_sdk_parses_an_answer(api):
    messages = [{"role": "user", "content": BOB}]
    answer = api.openai.chat.completions.parse(messages=messages, response_format=Person, **OPTIONS)
    assert answer.choices[0].message.parsed == Person(name="Bob", age=52)


def test_the_sdk_makes_a_round_trip_with_a_tool(api):
    messages = [{"role": "user", "content": QUESTION}]
    options = OPTIONS | {"messages": messages, "tools": [openai.pydantic_function_tool(Weather)]}
    with api.openai.chat.completions.stream(tool_choice="required", **options) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert call.function.parsed_arguments == Weather(city="Paris")

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": FORECAST}]
    assert "17" in api.openai.chat.completions.parse(**options).choices[0].message.content


def test_langchain_binds_tools(chat):
    messages, calling = [HumanMessage(QUESTION)], chat.bind_tools([weather], tool_choice="any")
    first, *rest = calling.stream(messages)
    for answer in sum(rest, first), calling.invoke(messages):
        [call] = answer.tool_calls
        assert (call["name"], call["args"]) == ("weather", {"city": "Paris"})
    messages += [answer, weather.invoke(call)]
    assert "17" in chat.bind_tools([weather]).invoke(messages).content


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(chat, method):
    person = chat.with_structured_output(Person, method=method).invoke(BOB)
    assert person == Person(name="Bob", age=52)
