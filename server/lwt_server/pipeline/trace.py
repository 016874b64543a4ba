"""What a model does with its memory while it reads a text."""

import codecs
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lwt_engine.messages import Request, Update
from lwt_server import limits
from lwt_server.catalog.catalog import ServedModel
from lwt_server.engine_link.client import EngineClient, Inbox, failure_of, request_ids
from lwt_server.errors import ApiError
from lwt_server.pipeline.jobs import check_ids
from lwt_server.schema import replies

# What a gate of 1 is reported as, since JSON has no infinity.
_LONGEST_HALF_LIFE = 1e9
_DECIMALS = 4


def tokens_to_trace(prompt: str | list[int], model: ServedModel) -> list[int]:
    vocabulary, config = model.vocabulary, model.config
    if isinstance(prompt, str):
        tokens = vocabulary.encode(prompt, special_tokens=True)
        # A session's text already spells its opening.
        if tokens[: len(vocabulary.opening)] != vocabulary.opening:
            tokens = vocabulary.opening + tokens
    else:
        check_ids(tokens := prompt, model, "prompt")
    if not prompt or not tokens:
        raise ApiError(400, "Invalid 'prompt': there is nothing to trace.", "prompt")
    limits.check_window(len(tokens), config.max_context)
    limits.check_trace(len(tokens), len(config.gated_layers) * config.timescales)
    return tokens


@dataclass(frozen=True)
class TraceRun:
    model: ServedModel
    tokens: list[int]
    updates: list[Update]

    @classmethod
    async def of(
        cls, tokens: list[int], model: ServedModel, engine: EngineClient, owner: str = ""
    ) -> "TraceRun":
        # The last token is read only to choose one more.
        request = Request(
            next(request_ids), tokens, 1, top_logprobs=0, score_prompt=True, owner=owner
        )
        inbox, updates = Inbox(), list[Update]()
        engine.submit(model.index, [request], inbox, traced=True)
        try:
            while not (updates and updates[-1].finish):
                updates.append(await inbox.get())
                if updates[-1].error:
                    raise failure_of(updates[-1])
        finally:
            engine.abort([request.id])
        return cls(model, tokens, updates)

    def report(self) -> replies.Trace:
        traces = [update.trace for update in self.updates if update.trace]
        forget_rates = np.concatenate([trace.forget_rates for trace in traces])
        experts = np.concatenate([trace.experts for trace in traces])
        weights = np.concatenate([trace.expert_weights for trace in traces])
        logprobs = [None, *(s.logprob for update in self.updates for s in update.prompt_scores)]
        each_token = zip(
            self.tokens,
            self._texts(),
            logprobs,
            _half_lives(forget_rates),
            experts.tolist(),
            weights.round(_DECIMALS).tolist(),
            strict=True,
        )
        return {
            "object": "trace",
            "model": self.model.name,
            "lacks": [
                part
                for part, seen in (("gates", forget_rates), ("experts", experts))
                if not seen.size
            ],
            "gated_layers": self.model.config.gated_layers,
            "half_lives": _half_lives(forget_rates.mean((0, 1))) if forget_rates.size else [],
            "layer_half_lives": _half_lives(forget_rates.mean(0)),
            "expert_use": [
                np.bincount(layer.ravel(), minlength=traces[0].expert_count).tolist()
                for layer in experts.swapaxes(0, 1)
            ],
            "tokens": [
                {
                    "id": token,
                    "text": text,
                    "logprob": logprob,
                    "half_lives": half_lives,
                    "experts": chosen,
                    "expert_weights": shares,
                }
                for token, text, logprob, half_lives, chosen, shares in each_token
            ],
        }

    def _texts(self) -> list[str]:
        """A character that spans tokens goes with the last of them."""
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        *earlier, last = (self.model.vocabulary.spellings[token] for token in self.tokens)
        return [*map(decode, earlier), decode(last, True)]


def _half_lives(forget_rates: NDArray[np.float64]) -> Any:
    with np.errstate(divide="ignore"):
        rates = np.maximum(np.log1p(-forget_rates) / math.log(0.5), 1 / _LONGEST_HALF_LIFE)
    return (1 / rates).round(_DECIMALS).tolist()
