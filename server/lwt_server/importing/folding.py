"""Converts a file's tensors to our format. Choices that have no config key go into the weights."""

from collections.abc import Hashable
from pathlib import Path

import torch
from torch import Tensor

from lwt_engine.errors import ModelError
from lwt_engine.models.checkpoint import check_floats
from lwt_engine.models.lwt import LWT
from lwt_engine.shared.configs.lwt import LWTConfig, Merge
from lwt_engine.shared.files import open_tensors
from lwt_server.importing.roles import RoleGuess
from lwt_server.importing.wiring import EXPERT_MATRICES, MIXER_MATRICES, Candidate, Overrides

_BY_BANK_AND_HEAD = "gate", "gate_bias", "head_norm", "out"


class Checkpoint:
    def __init__(
        self, path: Path, guess: RoleGuess, overrides: Overrides, eos: int, is_sft: bool
    ) -> None:
        self._guess, self._overrides, self._eos, self._is_sft = guess, overrides, eos, is_sft
        self._layers = guess.layers
        with open_tensors(path) as file:
            self._tensors = {name: file.get_tensor(name) for name in guess.shapes}
        for name, tensor in self._tensors.items():
            check_floats(name, tensor, torch.float16)
        if overrides.active_experts > guess.sizes.experts:
            raise ModelError(
                f"{path} has fewer experts than {overrides.active_experts} active ones."
            )
        if "out" not in (roles := guess.assignments[0]) and guess.sizes.dim != self._channels:
            raise ModelError(f"{path} has no output projection, but its heads are not its width.")
        if "lm_head" in roles:
            embed, head = (self._stack(0, "out_in", role, None) for role in ("embed", "lm_head"))
            # One may have been rounded to bfloat16 and the other not.
            if not torch.allclose(embed, head, rtol=2**-7, atol=1e-6):
                raise ModelError(
                    f"{roles['lm_head'].pattern} differs from {roles['embed'].pattern}, "
                    "but an LWT's head is tied to its embedding."
                )

    @property
    def _channels(self) -> int:
        return self._guess.sizes.heads * self._guess.sizes.head_dim

    def config(self, candidate: Candidate) -> LWTConfig:
        sizes = self._guess.sizes
        stacks = {
            role: sizes.forms(role, group)[0].stack
            for role, group in self._guess.assignments[candidate.assignment].items()
        }
        gates = [stacks[role].outputs for role in ("gate", "gate_bias") if role in stacks]
        merge: Merge = "bare_sum"
        if "out" in stacks:
            merge = "sum" if stacks["out"].parts == 1 else "concat"
        return LWTConfig(
            model_type="lwt",
            format=1,
            vocab_size=sizes.vocab,
            dim=sizes.dim,
            layers=len(self._layers),
            heads=sizes.heads,
            head_dim=sizes.head_dim,
            banks=sizes.banks,
            experts=sizes.experts,
            active_experts=self._overrides.active_experts,
            expert_dim=sizes.expert_dim,
            norm_eps=self._overrides.norm_eps,
            bos_token_id=self._eos,
            eos_token_id=self._eos,
            template="alpaca" if self._is_sft else None,
            gate="channel" if max(gates) > sizes.heads else "head",
            qk_map=candidate.qk_map,
            merge=merge,
            head_norm=candidate.head_norm,
            router_softmax=candidate.router_softmax,
        )

    def weights(self, candidate: Candidate) -> dict[str, Tensor]:
        shapes = LWT.tensor_shapes(self.config(candidate))
        return {name: self.weight(candidate, name, shape) for name, shape in shapes.items()}

    def cache_key(self, candidate: Candidate, name: str) -> Hashable:
        """Equal for candidates that make the same matrix of it."""
        role = name.rpartition(".")[2]
        assignment = self._guess.assignments[candidate.assignment]
        layout = (candidate.outer_axis, candidate.qkv_order) if role in MIXER_MATRICES else ()
        return (
            assignment.get(role),
            _storage(candidate, role),
            layout,
            self._factor(candidate, role),
        )

    def weight(self, candidate: Candidate, name: str, shape: tuple[int, ...]) -> Tensor:
        """The tensor of our format that has this name and shape."""
        *place, role = name.split(".")
        layer = self._layers[int(place[1])] if place else None
        assignment, sizes = self._guess.assignments[candidate.assignment], self._guess.sizes
        source = "qkv" if "qkv" in assignment and role in ("q", "k", "v") else role
        if source not in assignment:
            neutral = 0.0 if role == "gate_bias" else 1.0
            return torch.full(shape, neutral * self._factor(candidate, role))

        group = assignment[source]
        x = self._stack(candidate.assignment, _storage(candidate, role), source, layer)
        x = x.mT if role == "out" else x
        # Parts and heads can be in either order only where they share one stored axis.
        rows = len(x) * x.shape[1]
        share_an_axis = group.parts == 1 and len(group.shape) <= 2 and rows in group.shape
        if source == "qkv":
            by_head = share_an_axis and candidate.qkv_order == "by_head"
            x = (_heads_inside(x, sizes.heads) if by_head else x)["qkv".index(role)]
        if role in _BY_BANK_AND_HEAD and candidate.outer_axis == "head" and share_an_axis:
            has_heads = x.shape[1] > (sizes.head_dim if role == "head_norm" else 1)
            x = _heads_inside(x, sizes.heads) if has_heads else x
        x = x.flatten(0, 1).T if role == "out" else x

        copies = torch.Size(shape).numel() // x.numel()
        if role in ("gate", "gate_bias"):
            x = x.repeat_interleave(copies, dim=1)
        elif copies > 1:
            # A gain for each bank is shared by its heads, and a single one by all.
            x = x.repeat(1, copies, 1)
        return x.reshape(shape) * self._factor(candidate, role)

    def _factor(self, candidate: Candidate, role: str) -> float:
        sizes = self._guess.sizes
        mean = 1 / sizes.banks if candidate.sum_scale == "1/banks" else 1.0
        # y is linear in v, so v can carry the scales of q and of the sum, up to a norm.
        is_after_norm = candidate.head_norm == "each_bank"
        q_scale = sizes.head_dim**0.5 if candidate.q_scale == "1" else 1.0
        # exp(-softplus(x)) is sigmoid(-x).
        sign = -1.0 if candidate.gate_sign == "exp_softplus" else 1.0
        factors = {
            "v": q_scale * (1.0 if is_after_norm else mean),
            "head_norm": mean if is_after_norm else 1.0,
            "gate": sign,
            "gate_bias": sign,
            candidate.ablated: 0.0,
        }
        return float(factors.get(role, 1.0))

    def _stack(self, assignment: int, storage: str, role: str, layer: int | None) -> Tensor:
        """[parts, outputs, inputs]."""
        group = self._guess.assignments[assignment][role]
        stack, order = max(self._guess.sizes.forms(role, group), key=lambda f: f.storage == storage)
        parts = [self._tensors[name] for name in group.layers[layer]]
        stored = torch.stack(parts).float().view([stack[axis] for axis in order])
        return stored.movedim((0, 1, 2), order)


def _storage(candidate: Candidate, role: str) -> str:
    if role in EXPERT_MATRICES:
        return candidate.expert_storage
    return candidate.mixer_storage if role in MIXER_MATRICES else "out_in"


def _heads_inside(x: Tensor, heads: int) -> Tensor:
    """For [parts, outputs, inputs] whose rows really run over heads first, then over parts."""
    return x.reshape(heads, len(x), -1).transpose(0, 1).reshape(x.shape)
