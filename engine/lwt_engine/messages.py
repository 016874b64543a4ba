"""What goes into the engine and what comes out. Importing this does not import torch."""

from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length"]
Fault = Literal["request", "missing origin", "model"]

GREEDY_BELOW = 1e-5


class Sampling(Struct, frozen=True):
    """Applied in this order: bias, penalties, temperature, top_k, top_p, min_p."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    ignore_eos: bool = False
    seed: int | None = None


class Origin(Struct, frozen=True):
    """The state that a request's prompt follows."""

    name: bytes
    """See `chain.py`."""
    is_seed: bool = True
    """Whether that is the empty state."""
    referrer: str = ""
    """Who the request's snapshots are kept for."""
    state: memoryview | None = None
    """The state itself, where the engine has no snapshot of it. Its pages are asked for later."""


class Request(Struct, frozen=True):
    id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    top_logprobs: int | None = None
    """Score each generated token, beside this many of the likeliest."""
    score_prompt: bool = False
    """With `top_logprobs`, score the prompt as well, but for its first `unscored` tokens."""
    unscored: int = 1
    origin: Origin | None = None
    """Without one, the request neither uses snapshots nor leaves any."""
    shares_prompt_with: int | None = None
    """A request just added whose prompt this shares. `prompt` is then only the last token of it."""
    grammar: str | None = None
    """In llguidance's form. It decides when EOS may come, so `min_tokens` does not apply."""
    position: int = 0
    """How many tokens the state has read before `prompt`."""
    owner: str = ""
    """Slots and steps are shared equally among owners."""
    output: list[int] | None = None
    """Set when a request that lost its origin while paused is sent again: its reply so far."""
    snapshot_at: list[int] = []
    """Where to leave snapshots, if not before the prompt's last token. Counted as `position` is."""


class Score(Struct, array_like=True, gc=False):
    """Log-probabilities of the raw logits, before any sampling setting."""

    logprob: float
    top_tokens: list[int]
    top_logprobs: list[float]


class Trace(Struct, array_like=True, gc=False):
    """Of the tokens that a step read. Lists are by token, then by each layer that has the op."""

    forget_rates: list[list[list[float]]]
    """One minus each bank's mean gate, which float32 holds better than a gate near 1."""
    experts: list[list[list[int]]]
    expert_weights: list[list[list[float]]]
    expert_count: int


class SavedSnapshot(Struct, array_like=True, gc=False):
    length: int
    """How many tokens its state has read in all."""
    name: bytes


class Update(Struct, array_like=True, gc=False):
    """What one step did for one request. An empty one says that its grammar has compiled."""

    id: int
    token: int | None = None
    score: Score | None = None
    prompt_scores: list[Score] = []
    """For the prompt's next tokens. All of them come before the first generated token."""
    finish: FinishReason | None = None
    error: str | None = None
    cached: int | None = None
    """How many prompt tokens a snapshot saved. It comes first and alone, if there is an origin."""
    fault: Fault | None = None
    """Whose the error is, unless the engine's."""
    trace: Trace | None = None
    wants_pages: bool = False
    """It has its slot and its origin's state, and waits for all of that state's pages."""
    saved: list[SavedSnapshot] = []
    """On a request's first token and its last update: the snapshots taken since, in order."""
