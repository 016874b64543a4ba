"""Tool calls, reasoning and a model's defaults, through the openai SDK with its strict checks."""

import json
from hashlib import sha256

import openai
import pytest
from pydantic import TypeAdapter

from lwt_server.schema import replies
from lwt_server.schema.messages import ChatBody
from tests.helpers.agents import TEMPLATES, WEATHER, call, tool, write_agent
from tests.helpers.families import say
from tests.helpers.sessions import RETRY, checked, create, serving

HELLO = [say("user", "Hello")]
FLAT_WEATHER = {"type": "function", "strict": False, **WEATHER["function"]}
each_syntax = pytest.mark.parametrize("model", TEMPLATES)


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    """The model `xml` has its name and its template from flags."""
    folder = tmp_path_factory.mktemp("agents")
    first, template = write_agent(folder / "first", "xml"), folder / "xml.jinja"
    (first / "chat_template.jinja").rename(template)
    (first / "generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.9}')
    others = [write_agent(folder / syntax, syntax) for syntax in ("json", "python")]
    flags = "--served-model-name", "xml", "--chat-template", template, "--max-tokens", "300"
    with serving(folder / "data", first, *others, "lwt-nano", "--slots", "2", *flags) as http:
        yield http


@pytest.fixture(scope="module")
def sdk(agents):
    options = {"max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{agents.server.url}/v1", api_key="unused", **options)


def chat(agents, **fields):
    body = {"messages": HELLO, "tools": [WEATHER]} | fields
    reply = checked(agents.post("/v1/chat/completions", json=body))
    return TypeAdapter(replies.ChatCompletion).validate_python(reply)


def streamed_chat(sdk, **fields):
    with sdk.chat.completions.stream(stream_options={"include_usage": True}, **fields) as stream:
        return stream.get_final_completion()


def streamed_response(sdk, **fields):
    with sdk.responses.stream(**fields) as stream:
        events, response = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for kind in ("added", "done"):
        items = [event.item for event in events if event.type == f"response.output_item.{kind}"]
        assert [item.id for item in items] == [item.id for item in response.output]
    return response


@each_syntax
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_chat_calls_a_tool_and_answers_with_its_result(sdk, model, is_streamed):
    def ask(messages):
        fields = {"model": model, "messages": messages, "tools": [WEATHER]}
        return (
            streamed_chat(sdk, **fields) if is_streamed else sdk.chat.completions.create(**fields)
        )

    first = ask(HELLO)
    message, (made,) = first.choices[0].message, first.choices[0].message.tool_calls
    assert (message.reasoning_content, message.content) == ("Hm, ask.", "One moment.")
    assert (made.function.name, made.function.arguments) == ("weather", '{"city": "Oslo"}')
    assert first.choices[0].finish_reason == "tool_calls"
    assert first.usage.completion_tokens_details.reasoning_tokens == 4
    result = say("tool", "12") | {"tool_call_id": made.id}
    (last,) = ask([*HELLO, message.to_dict(), result]).choices
    assert (last.message.content, last.message.tool_calls) == ("It is mild.", None)
    assert last.finish_reason == "stop"


@each_syntax
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_response_calls_a_tool_and_answers_with_its_result(agents, sdk, model, is_streamed):
    def ask(**fields):
        fields |= {"model": model, "tools": [FLAT_WEATHER]}
        return streamed_response(sdk, **fields) if is_streamed else sdk.responses.create(**fields)

    first = ask(input="Hello")
    reasoning, _, made = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Hm, ask.", "One moment.")
    assert (made.name, made.arguments) == ("weather", '{"city": "Oslo"}')
    assert first.usage.output_tokens_details.reasoning_tokens == 4
    stored = checked(agents.get(f"/v1/responses/{first.id}"))
    assert TypeAdapter(replies.Response).validate_python(stored)["output"][2]["id"] == made.id

    result = {"type": "function_call_output", "call_id": made.call_id, "output": "12"}
    chained = ask(input=[result], previous_response_id=first.id)
    resent = ask(input=[*HELLO, *stored["output"], result])
    assert chained.output_text == resent.output_text == "It is mild."
    listed = sdk.responses.input_items.list(resent.id, order="asc")
    kinds = ["message", "reasoning", "message", "function_call", "function_call_output"]
    assert [item.type for item in listed] == kinds


@pytest.mark.parametrize(("limit", "kinds"), [(2, ["reasoning"]), (7, ["reasoning", "message"])])
def test_a_response_that_is_cut_off_has_no_call(sdk, limit, kinds):
    fields = {"model": "xml", "input": "a", "tools": [FLAT_WEATHER], "max_output_tokens": limit}
    *_, last = sdk.responses.create(stream=True, **fields)
    assert [item.type for item in last.response.output] == kinds
    assert last.response.status == last.response.output[-1].status == "incomplete"


def test_logprobs_are_of_the_answer(agents):
    (choice,) = chat(agents, logprobs=True)["choices"]
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["One moment.\n\n"]


@each_syntax
def test_a_choice_of_none_makes_no_call(agents, model):
    (choice,) = chat(agents, model=model, tool_choice="none", max_tokens=8, seed=0)["choices"]
    assert "tool_calls" not in choice["message"]
    assert choice["message"]["content"].startswith("One moment.")
    assert not choice["message"]["content"].startswith("One moment.\n\n<tool_call>")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "b"}}])
def test_a_model_with_no_template_can_be_made_to_call(agents, choice):
    tools = [tool(name, city={"enum": ["Oslo", "Rome"]}) for name in "ab"]
    history = [*HELLO, say("assistant", None) | {"tool_calls": [call("a")]}, say("tool", "12")]
    reply = chat(agents, model="lwt-nano", messages=history, tools=tools, tool_choice=choice)
    (made,) = reply["choices"][0]["message"]["tool_calls"]
    assert made["function"]["name"] in ("ab" if choice == "required" else "b")
    assert json.loads(made["function"]["arguments"])["city"] in ("Oslo", "Rome")


@pytest.mark.parametrize(
    ("model", "tools", "header"),
    [
        ("lwt-nano", [WEATHER], "not-shown"),
        ("lwt-nano", [], None),
        ("xml", [WEATHER], None),
        ("xml", [{"type": "web_search"}], "not-shown"),
    ],
)
def test_a_header_tells_of_tools_that_were_not_shown(agents, model, tools, header):
    body = {"model": model, "tools": tools, "max_tokens": 1, "stream": True}
    for route, fields in (("chat/completions", {"messages": HELLO}), ("responses", {"input": "a"})):
        response = agents.post(f"/v1/{route}", json=body | fields)
        assert (response.status_code, response.headers.get("x-lwt-tools")) == (200, header)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [tool("a b")]},
        {"tools": [WEATHER, WEATHER]},
        {"tools": [tool("f", a={"const": "\ud800"})]},
        {
            "tools": [
                tool(
                    "f",
                    a={"$ref": "#/nowhere"},
                    b={"type": 5},
                    c={"type": "integer", "$ref": "#/no"},
                )
            ]
        },
        {"tool_choice": {"type": "function", "function": {"name": "other"}}},
        {"chat_template_kwargs": {"messages": []}},
        {"add_generation_prompt": False},
        {
            "messages": [
                say("assistant", "")
                | {"tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
            ]
        },
    ],
)
def test_a_mistake_is_refused_by_its_field(agents, fields):
    body = json.dumps({"messages": HELLO, "tools": [WEATHER]} | fields)
    response = agents.post("/v1/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))


@pytest.mark.parametrize(
    ("route", "fields", "tokens"),
    [
        ("chat/completions", {"messages": HELLO}, 300),
        ("chat/completions", {"messages": HELLO, "max_tokens": -1}, 300),
        ("completions", {"prompt": "a", "max_tokens": -1}, 256),
    ],
)
def test_only_a_chat_template_has_the_longer_default_limit(agents, route, fields, tokens):
    reply = checked(agents.post(f"/v1/{route}", json=fields | {"ignore_eos": True}))
    assert reply["usage"]["completion_tokens"] == tokens


def test_a_limit_is_lowered_to_fit(agents):
    (choice, _) = chat(agents, max_tokens=10**9, n=2)["choices"]
    assert choice["finish_reason"] == "tool_calls"


def test_sampling_defaults_come_from_the_models_folder(sdk):
    default, stated = (
        sdk.responses.create(model="xml", input="a", **f) for f in ({}, {"top_p": 1})
    )
    assert (default.temperature, default.top_p, stated.top_p) == (0.6, 0.9, 1)


def test_requests_that_differ_in_tools_or_reasoning_have_different_digests():
    changes = [
        {},
        {"tools": [WEATHER]},
        {"tools": [WEATHER], "parallel_tool_calls": False},
        {"reasoning_effort": "low"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"messages": [HELLO[0] | {"tool_call_id": "a"}]},
        {"messages": [HELLO[0] | {"reasoning_content": "a"}]},
    ]
    digests = {ChatBody.model_validate({"messages": HELLO} | change).digest() for change in changes}
    assert len(digests) == len(changes)


def test_fields_that_were_once_ignored_leave_a_digest_as_it_is_stored():
    fields = {"tools": [WEATHER], "reasoning_effort": "low", "max_tokens": 256, "top_p": 1}
    body = ChatBody.model_validate({"messages": [HELLO[0] | {"tool_call_id": "a"}]} | fields)
    stored = sha256(json.dumps({"messages": HELLO}, sort_keys=True).encode()).digest()
    assert body.digest().startswith(stored)


@each_syntax
def test_a_session_reads_a_tool_loop_as_a_resent_history_does(agents, model):
    session, history = checked(agents.post("/v1/sessions", json={"model": model}))["id"], []
    new = HELLO
    for _ in range(3):
        history += new
        resent = chat(agents, model=model, messages=history, temperature=0)
        stored = chat(agents, session=session, messages=new, temperature=0)
        assert stored["usage"]["prompt_tokens"] == resent["usage"]["prompt_tokens"]
        history.append(message := stored["choices"][0]["message"])
        calls = message.get("tool_calls") or []
        new = [say("tool", "Mild") | {"tool_call_id": made["id"]} for made in calls] or HELLO
    assert "tool" in [message["role"] for message in history]


def test_a_retry_that_answers_another_call_alike_is_a_new_turn(agents):
    session = create(agents, model="xml")

    def answer(made):
        result = say("tool", "ok") | {"tool_call_id": made["id"]}
        body = {"session": session, "messages": [result], "tools": [WEATHER]}
        return agents.post("/v1/chat/completions", json=body, headers=RETRY).status_code

    first, second = (
        chat(agents, session=session)["choices"][0]["message"]["tool_calls"][0] for _ in range(2)
    )
    assert [answer(first), answer(second), answer(second)] == [200, 200, 409]


def test_a_template_that_takes_one_system_message_gets_the_first_ones_joined(sdk):
    def prompt_tokens(instructions, *messages):
        fields = {"instructions": instructions, "input": [*messages, *HELLO]}
        return sdk.responses.create(model="xml", **fields).usage.input_tokens

    assert prompt_tokens("a", say("developer", "b")) == prompt_tokens("a\n\nb")


@pytest.mark.parametrize("marker", ["<|over|>", "</tool_call>"])
def test_a_name_in_a_call_completes_no_marker(agents, marker):
    def prompt_tokens(name):
        made = say("assistant", None) | {"tool_calls": [call(name, **{name: 1})]}
        reply = chat(agents, messages=[*HELLO, made, say("tool", "12")], max_tokens=0)
        return reply["usage"]["prompt_tokens"]

    name = marker.removesuffix(">")
    assert prompt_tokens(name) == prompt_tokens("a" * len(name))
