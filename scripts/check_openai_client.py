"""Call a running `temper serve` with the official OpenAI client, and validate what comes back.

Give the server's URL, as in http://127.0.0.1:8000/v1. Its model needs a chat template with tools.
It needs the packages `openai` and `jsonschema`.
"""

import json
import sys
from typing import Any

import jsonschema
from openai import OpenAI
from pydantic import BaseModel

SAMPLES_PER_SCHEMA = 10
TEXT = {"type": "string", "maxLength": 20}
COUNT = {"type": "integer", "minimum": 0, "maximum": 120}


def record(**properties: object) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def list_of(items: object, least: int, most: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


SCHEMAS: list[dict[str, Any]] = [
    record(name={"type": "string"}, age=COUNT),
    record(mood={"enum": ["glad", "sad", None, 3]}),
    record(share={"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
    record(degrees={"type": "integer", "minimum": -40, "maximum": -5, "multipleOf": 5}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(nickname={"type": ["string", "null"], "minLength": 3, "maxLength": 8}),
    record(kind={"const": "person"}, alive={"type": "boolean"}),
    record(home=record(city=TEXT, place=record(floor=COUNT))),
    record(friends=list_of(record(name=TEXT, age=COUNT), 1, 3)),
    record(**{'größe "cm"': COUNT, "名前": TEXT}),
    record(contact={"anyOf": [record(phone=COUNT), record(street=TEXT), {"type": "null"}]}),
    record(
        pet={"oneOf": [record(kind={"const": "cat"}), record(kind={"const": "dog"}, age=COUNT)]}
    ),
    record(age={"allOf": [{"type": "integer", "minimum": 18}, {"maximum": 30}]}),
    record(name=TEXT, parent={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    {
        "$defs": {"word": TEXT},
        **record(first={"$ref": "#/$defs/word"}, last={"$ref": "#/$defs/word"}),
    },
    {**record(name=TEXT, age=COUNT, job=TEXT), "required": ["age"]},
    {"type": "object", "additionalProperties": COUNT, "maxProperties": 3},
    {"type": "array", "prefixItems": [TEXT, COUNT], "items": False, "minItems": 2},
    list_of(list_of({"type": "number"}, 2, 2), 2, 3),
]


class Person(BaseModel):  # type: ignore[misc]
    name: str
    age: int


def user(text: str) -> list[Any]:
    return [{"role": "user", "content": text}]


def check_structured_output(client: OpenAI) -> None:
    question = user("Ada is 36 years old. Give her name and age.")
    reply = client.chat.completions.parse(
        model="base", messages=question, response_format=Person, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, Person)
    print("structured output:", reply.choices[0].message.parsed)


def check_tool_round_trip(client: OpenAI) -> None:
    function = {"name": "get_weather", "description": "Get the current weather in a city."}
    tools = [
        {
            "type": "function",
            "function": function | {"parameters": record(city=TEXT), "strict": True},
        }
    ]
    turns = user("What is the weather in Oslo?")
    order = {"model": "base", "messages": turns, "tools": tools, "temperature": 0}
    with client.chat.completions.stream(**order) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    turns += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "3 C and snow"}]
    answer = client.chat.completions.create(**order).choices[0].message.content
    assert "snow" in answer
    print(f"tool round trip: {call.function.name}({call.function.arguments}), then {answer!r}")


def check_streamed_log_probs(client: OpenAI) -> None:
    order = {
        "model": "base",
        "messages": user("Say hello in Japanese."),
        "max_tokens": 24,
        "seed": 0,
    }
    chunks = client.chat.completions.create(**order, logprobs=True, top_logprobs=3, stream=True)
    choices = [chunk.choices[0] for chunk in chunks]
    tokens = [token for choice in choices for token in choice.logprobs.content]
    text = b"".join(bytes(token.bytes) for token in tokens).decode(errors="replace")
    assert text == "".join(choice.delta.content for choice in choices)
    assert all(token.logprob <= token.top_logprobs[0].logprob <= 0 for token in tokens)
    print(f"stream: {len(tokens)} tokens with log-probabilities, {text!r}")


def check_schemas(client: OpenAI) -> None:
    num_ended = 0
    for seed, schema in enumerate(SCHEMAS):
        response = client.chat.completions.create(
            model="base",
            messages=user("Describe a person in JSON."),
            response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
            n=SAMPLES_PER_SCHEMA,
            seed=seed,
            max_tokens=128,
        )
        for choice in response.choices:
            if choice.finish_reason == "stop":
                formats = jsonschema.FormatChecker()
                jsonschema.validate(
                    json.loads(choice.message.content), schema, format_checker=formats
                )
                num_ended += 1
    assert num_ended > 0
    total = len(SCHEMAS) * SAMPLES_PER_SCHEMA
    print(f"schemas: {num_ended} of {total} replies ended, and all of those are valid")


def main() -> None:
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    client = OpenAI(base_url=sys.argv[1], api_key="none")
    check_structured_output(client)
    check_tool_round_trip(client)
    check_streamed_log_probs(client)
    check_schemas(client)


if __name__ == "__main__":
    main()
