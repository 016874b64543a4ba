"""The recurrence as a differentiable function, a chunk of tokens at a time."""

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK = 64


def chunked_recurrence(
    q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Run one sequence from `state` [A, B, K, V]; return its unscaled `y` and last state.

    Shapes are those of `Ops.recurrence`. Every exponent is a sum of log gates and so is never
    positive: dividing by a cumulative decay would overflow at short half-lives.
    """
    tokens = len(q)
    q, k, v, log_gate = (_into_chunks(x) for x in (q, k, v, log_gate.float()))
    cumulative = log_gate.cumsum(-2)
    total = cumulative[..., -1:, :]

    future = torch.full((_CHUNK, _CHUNK), -torch.inf, device=q.device).triu(1)
    decay = (cumulative[..., :, None, :] - cumulative[..., None, :, :] + future[..., None]).exp()
    if log_gate.shape[-1] == 1:
        attention = (q @ k.mT) * decay.squeeze(-1).to(q.dtype)
    else:
        attention = (q[..., :, None, :] * k[..., None, :, :] * decay).sum(-1)

    updates = (k * (total - cumulative).exp().to(k.dtype)).mT @ v
    initial_states = []
    for chunk_decay, update in zip(total.exp().mT.unbind(), updates.unbind(), strict=True):
        initial_states.append(state.to(q.dtype))
        state = torch.addcmul(update, chunk_decay, state)

    y = attention @ v + (q * cumulative.exp().to(q.dtype)) @ torch.stack(initial_states)
    return y.movedim(-2, 1).flatten(0, 1)[:tokens], state


def _into_chunks(x: Tensor) -> Tensor:
    """[tokens, A, B, N] to [chunks, A, B, chunk, N]. Zero padding leaves the state as it is."""
    padded = functional.pad(x, (0, 0, 0, 0, 0, 0, 0, -len(x) % _CHUNK))
    return torch.unflatten(padded, 0, (-1, _CHUNK)).movedim(1, -2).contiguous()
