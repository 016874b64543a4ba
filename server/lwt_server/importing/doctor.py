"""`lwt doctor`: the engine's own, which also judges the model on the built-in English text."""

import logging
import math
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, cast

import torch
from torch.nn.utils import parametrize

from lwt_engine import doctor
from lwt_engine.engine import Engine
from lwt_engine.errors import MismatchError, ModelError
from lwt_engine.messages import Request
from lwt_engine.models.checkpoint import Checkpoint
from lwt_engine.models.families import parameter_count
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.configs.decoder import DecoderConfig
from lwt_server.errors import ApiError
from lwt_server.importing.importer import loss_limit
from lwt_server.importing.text import Passage, read_passages
from lwt_server.text.tokenizer_config import read_conventions
from lwt_server.text.vocabulary import Vocabulary

TOLERANCE, INT8_TOLERANCE = 0.1, 1.0
"""In log-probability. They allow for rounding; a wrong wiring lands far above."""

# A larger model reads an evenly spread part of the text.
_WHOLE_TEXT_PARAMETERS = 2e8
_MIN_PASSAGES = 4
_COMPARED_TOKENS = 150
_HEAD_ROWS = 4096
_OWN_FAMILIES = "lwt", "microgpt"


class ModelDoctor(doctor.Doctor):
    def judge_model(self, engine: Engine, folder: Path) -> None:
        config = engine.config
        try:
            opening, passages = _read_english(folder, config)
        except (ApiError, ModelError) as error:
            doctor.say("loss", f"not measured. {error}")
            return
        self._judge_loss(engine, opening, passages)
        if config.model_type not in _OWN_FAMILIES:
            text = [*opening, *chain.from_iterable(passage.tokens for passage in passages)]
            self._compare(engine, folder, text[:_COMPARED_TOKENS][: engine.max_context])

    def _judge_loss(self, engine: Engine, opening: list[int], passages: list[Passage]) -> None:
        parameters, window = parameter_count(engine.config), engine.max_context or math.inf
        stride = min(math.ceil(parameters / _WHOLE_TEXT_PARAMETERS), len(passages) // _MIN_PASSAGES)
        passages = [p for p in passages[::stride] if len(opening + p.tokens) <= window]
        if not passages:
            doctor.say("loss", "not measured. The model's window is too short for the text.")
            return
        logprobs = [
            logprob
            for tokens, first_scored, _ in passages
            for logprob in _logprobs(engine, opening + tokens)[first_scored - len(tokens) :]
        ]
        bits = -sum(logprobs) / math.log(2) / sum(passage.scored_bytes for passage in passages)
        nats = -sum(logprobs) / len(logprobs)
        doctor.say("loss", f"{nats:.2f} nats a token, {bits:.2f} bits a byte, on English")
        if bits > (limit := loss_limit(parameters)):
            doctor.say(
                "IMPLAUSIBLE",
                f"A trained model of this size needs at most {limit:.2f} bits a byte. This one is "
                "untrained, does not know English, or is not being run as it should be.",
            )

    def _compare(self, engine: Engine, folder: Path, text: list[int]) -> None:
        if not find_spec("transformers"):
            doctor.say("transformers", "not installed; with it, its results are compared")
            return
        try:
            theirs = _logprobs_by_transformers(folder, text)
        except Exception as error:  # it raises anything for a model that it does not know
            cause = str(error).strip().partition("\n")[0]
            doctor.say("transformers", f"cannot run this model: {type(error).__name__}: {cause}")
            return
        largest = float((torch.tensor(_logprobs(engine, text)) - theirs).abs().max())
        doctor.say("transformers", f"log-probabilities differ by up to {largest:.1e}")
        if not largest <= (INT8_TOLERANCE if engine.weight_format == torch.int8 else TOLERANCE):
            self.fault(["transformers gives other results. Please report it, with this output."])


def _read_english(folder: Path, config: ModelConfig) -> tuple[list[int], list[Passage]]:
    """The tokens that open a text, and the passages."""
    conventions = read_conventions(folder, config)
    vocabulary = Vocabulary(
        folder / "tokenizer.json", config.vocab_size, config.eos_token_id, conventions
    )
    return vocabulary.opening, read_passages(vocabulary, is_sft=config.template is not None)


def _logprobs(engine: Engine, text: list[int]) -> list[float]:
    updates = engine.run(Request(0, text, 1, top_logprobs=0, score_prompt=True))[0]
    if error := updates[-1].error:
        raise MismatchError(error)
    return [score.logprob for update in updates for score in update.prompt_scores]


class _InFloat32(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


@torch.no_grad()
def _logprobs_by_transformers(folder: Path, text: list[int]) -> torch.Tensor:
    """In float32, with each weight converted only while it is used."""
    import transformers

    transformers.logging.set_verbosity(logging.ERROR)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="auto", trust_remote_code=False, use_safetensors=True
    )
    checkpoint = Checkpoint(folder)
    for name, weight in model.named_parameters():
        # It has rounded the few tensors that are stored in a finer type than the rest.
        ours = cast(DecoderConfig, checkpoint.config).tensor_name(name)
        if ours in checkpoint.shapes and (stored := checkpoint.read(ours)).dtype != weight.dtype:
            weight.data = stored
    # These two are too large to convert whole.
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    embedding.forward = lambda tokens: embedding.weight[tokens].float()
    # Some models round the head's input to its weight's type.
    parts, head.weight = head.weight.split(_HEAD_ROWS), torch.nn.Parameter(torch.empty(0))
    head.forward = lambda x: torch.cat([x @ part.float().T for part in parts], dim=-1)
    for module in set(model.modules()) - {embedding, head}:
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, _InFloat32(), unsafe=True)
    logits: torch.Tensor = model(torch.tensor([text]), use_cache=False).logits[0]
    return logits.log_softmax(1)[range(len(text) - 1), text[1:]]


if __name__ == "__main__":
    doctor.main(ModelDoctor())
