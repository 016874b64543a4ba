"""Log-probabilities for requests that ask for them."""

import torch
from torch import Tensor

from lwt_engine.messages import Score

MIN_LOGPROB = -9999.0


def score(logits: Tensor, tokens: list[int], top_counts: list[int]) -> list[Score]:
    """Score each row's token, beside that row's number of the likeliest tokens."""
    logprobs = logits.log_softmax(1)
    columns = torch.tensor(tokens, device=logits.device).clamp_min(0)[:, None]
    own = logprobs.gather(1, columns).flatten().clamp_min(MIN_LOGPROB)
    top, top_tokens = logprobs.topk(min(max(top_counts), logits.shape[1]))
    top = top.clamp_min(MIN_LOGPROB)
    rows = zip(own.tolist(), top_tokens.tolist(), top.tolist(), top_counts, strict=True)
    return [Score(logprob, ids[:count], values[:count]) for logprob, ids, values, count in rows]
