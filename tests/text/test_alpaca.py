"""When a prompt is an instruction, what the model then reads, and which defaults apply."""

import pytest

from lwt_server.catalog.catalog import Catalog
from lwt_server.errors import ApiError
from lwt_server.pipeline.completions import completion_job
from lwt_server.schema.completions import CompletionBody
from lwt_server.text import alpaca
from tests.helpers.support import EOS, encode, text_of

WRAPPED = "### Instruction:\nSay hi\n\n### Response:\n"


@pytest.fixture(scope="module")
def prepare(base_folder, instruct_folder):
    catalog = Catalog([str(instruct_folder), str(base_folder)], base_folder)

    def prepare(**fields):
        body = CompletionBody.model_validate(fields)
        return completion_job(body, catalog.find(body.model), True).prompts[0]

    return prepare


@pytest.mark.parametrize(
    "prompt",
    ["Say hi", "\ufeff Say hi\r\n", WRAPPED, WRAPPED.rstrip(), WRAPPED.replace("\n", "\r\n")],
)
def test_an_instruction_is_wrapped_once(prepare, instruct_folder, prompt):
    prepared = prepare(prompt=prompt, stop="x")
    assert prepared.tokens == encode(instruct_folder, WRAPPED)
    assert (prepared.sampling.temperature, prepared.sampling.repetition_penalty) == (0.5, 1.3)
    assert prepared.stops == ["x", *alpaca.STOPS]


def test_input_gets_its_own_section(prepare, instruct_folder):
    expected = "### Instruction:\nFix\n\n### Input:\n  x = 1\n\n### Response:\n"
    assert prepare(prompt="Fix", input="  x = 1\n").tokens == encode(instruct_folder, expected)
    with pytest.raises(ApiError, match="already ends"):
        prepare(prompt=WRAPPED, input="lost")


@pytest.mark.parametrize(
    "fields",
    [{"raw": True}, {"echo": True}, {"max_tokens": 0}, {"model": "base"}, {"prompt": [9, 8]}],
)
def test_a_raw_prompt_gets_no_template_and_openais_defaults(prepare, instruct_folder, fields):
    prepared = prepare(**{"prompt": " hi\r\n"} | fields)
    assert prepared.tokens == fields.get("prompt", encode(instruct_folder, " hi\r\n"))
    assert (prepared.sampling.temperature, prepared.sampling.repetition_penalty) == (1, 1)
    assert prepared.stops == []


def test_an_empty_prompt_is_raw(prepare):
    prepared = prepare(prompt="")
    assert (prepared.tokens, prepared.sampling.temperature, prepared.stops) == ([EOS], 1, [])


def test_the_request_overrides_the_models_defaults(prepare):
    prepared = prepare(prompt="a", temperature=0, repeat_penalty=1, ignore_eos=True)
    assert (prepared.sampling.temperature, prepared.sampling.repetition_penalty) == (0, 1)
    assert prepared.stops == []


def test_special_token_text_in_an_instruction_stays_text(prepare):
    assert EOS not in prepare(prompt="<|endoftext|>", input="<|endoftext|>").tokens
    assert prepare(prompt="<|endoftext|>", raw=True).tokens == [EOS]


def test_the_server_applies_the_template_and_the_defaults(client):
    by_hand = {"prompt": WRAPPED, "temperature": 0.5, "repetition_penalty": 1.3}
    expected = text_of(client, model="base", seed=2, **by_hand)
    assert text_of(client, model="instruct", seed=2, prompt="Say hi") == expected
