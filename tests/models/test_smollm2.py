"""A trained chat model, served by its Hub id, against `transformers`."""

import os
import re

import pytest
import torch
import transformers

from lwt_engine.diagnostics.whole_model import FLOAT16_KV_TOLERANCE, check_engine
from lwt_engine.engine import Engine
from lwt_engine.errors import ModelError
from lwt_engine.models.checkpoint import load_model
from lwt_engine.ops.cpu.backend import CpuOps
from lwt_server.catalog import hub
from lwt_server.importing.doctor import ModelDoctor
from tests.helpers.families import say
from tests.helpers.sessions import cached, checked, create, serving

pytestmark = pytest.mark.slow

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = (
    "What is the capital of France?",
    "And of Italy? Answer in one sentence.",
    "Which of those two cities is further north?",
)
MAX_TOKENS = 48


@pytest.fixture(scope="module")
def folder():
    try:
        return hub.download(REPOSITORY, f"{REPOSITORY} is not in the cache")
    except ModelError as error:
        if os.environ.get("REQUIRE_TOOLS"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def chat(folder):
    """The questions, each followed by the greedy reply of `transformers`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    messages = []
    for question in QUESTIONS:
        messages.append(say("user", question))
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        tokens = model.generate(**prompt, do_sample=False, max_new_tokens=MAX_TOKENS)[0]
        reply = tokens[prompt["input_ids"].shape[1] :]
        messages.append(say("assistant", tokenizer.decode(reply, skip_special_tokens=True)))
    assert "Paris" in messages[1]["content"]
    return messages


@pytest.fixture(scope="module")
def smollm2(folder, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("data"), REPOSITORY, "--slots", "2") as client:
        yield client


def assert_replies(client, messages, expected, **fields):
    body = {"model": REPOSITORY, "messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}
    reply = checked(client.post("/v1/chat/completions", json=body | fields))
    assert reply["choices"][0]["message"]["content"] == expected["content"]
    return reply


def test_rounding_stays_far_below_what_the_check_at_each_start_allows(folder):
    engine = Engine(load_model(folder, CpuOps(2)), 3)
    assert check_engine(engine, folder, every_bucket=False) < FLOAT16_KV_TOLERANCE / 5


def test_the_doctor_finds_it_plausible(folder, capsys):
    doctor = ModelDoctor()
    doctor.judge_model(Engine(load_model(folder, CpuOps(2)), 1), folder)
    loss, compared = capsys.readouterr().out.splitlines()
    assert float(re.search(r"(\S+) bits a byte", loss)[1]) == pytest.approx(0.77, abs=0.02)
    assert (float(compared.split()[-1]) < 0.02, doctor.faults) == (True, 0)


def test_a_resent_history_gets_the_replies_of_transformers(smollm2, chat):
    replies = [assert_replies(smollm2, chat[:turn], chat[turn]) for turn in (1, 3, 5)]
    assert cached(replies[2]) >= replies[1]["usage"]["prompt_tokens"]


def test_a_session_gets_the_replies_of_transformers(smollm2, chat):
    session = create(smollm2)
    replies = [
        assert_replies(smollm2, [chat[turn - 1]], chat[turn], session=session) for turn in (1, 3, 5)
    ]
    assert cached(replies[2]) >= replies[1]["usage"]["prompt_tokens"]
