"""LWT a token at a time in float64, sharing no code with the engine."""

import json

import numpy as np
from safetensors.numpy import load_file

QK_MAPS = {
    "none": lambda x: x,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "elu+1": lambda x: np.where(x > 0, x + 1, np.exp(np.minimum(x, 0))),
    "l2": lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
}
GATES = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "exp_softplus": lambda x: np.exp(-np.logaddexp(0, x)),
}


def oracle_logprobs(folder, tokens):
    """[tokens, vocab]: the distribution that follows each token."""
    config = json.loads((folder / "config.json").read_text())
    return logprobs_of(config, load_file(folder / "model.safetensors"), tokens)


def oracle_trace(folder, tokens):
    """[tokens, layers, ...]: each bank's mean gate, the chosen experts, and their weights."""
    config, seen = json.loads((folder / "config.json").read_text()), ([], [], [])
    logprobs_of(config, load_file(folder / "model.safetensors"), tokens, seen)
    return [np.reshape(values, (len(tokens), config["layers"], -1)) for values in seen]


def logprobs_of(config, weights, tokens, seen=None):
    """Also takes what an import folds away: gate_sign, the scales, shared or absent tensors."""
    weights = {name: np.asarray(weight, np.float64) for name, weight in weights.items()}
    banks, heads, size = config["banks"], config["heads"], config["head_dim"]
    qk_map, to_gate = (
        QK_MAPS[config.get("qk_map", "none")],
        GATES[config.get("gate_sign", "sigmoid")],
    )
    q_scale = 1 if config.get("q_scale") == "1" else 1 / np.sqrt(size)
    sum_scale = 1 / banks if config.get("sum_scale") == "1/banks" else 1
    states = np.zeros((config["layers"], banks, heads, size, size))

    gates, choices, all_shares = seen or ([], [], [])

    def norm(x, gain):
        return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + config["norm_eps"]) * gain

    def log_softmax(x):
        return x - np.logaddexp.reduce(x)

    def by_state(values):
        """One for each bank, each head of it, or each key channel of that."""
        return values.reshape(banks, 1 if values.size == banks else heads, -1, 1)

    def mix(w, h, state):
        q, k, v = ((w[name] @ h).reshape(heads, size) for name in "qkv")
        gate = to_gate(by_state(w["gate"] @ h) + by_state(w.get("gate_bias", np.zeros(banks))))
        gates.append(gate.mean((1, 2, 3)))
        state[:] = gate * state + np.einsum("hk,hv->hkv", qk_map(k), v)
        y = np.einsum("hk,bhkv->bhv", qk_map(q) * q_scale, state)
        gain = w.get("head_norm", np.ones(size))
        gain = gain if gain.size == size else gain.reshape(-1, heads, size)
        if config.get("head_norm") == "each_bank":
            y = norm(y, gain)
        if config.get("merge", "concat") != "concat":
            y = y.sum(0) * sum_scale
        if config.get("head_norm") == "after_sum":
            y = norm(y, gain)
        return y.ravel() if config.get("merge") == "bare_sum" else w["out"] @ y.ravel()

    def feed_forward(w, h):
        scores = w["router"] @ h
        chosen = np.argsort(-scores)[: config["active_experts"]]
        over_all = config.get("router_softmax") == "all"
        shares = np.exp(log_softmax(scores)[chosen] if over_all else log_softmax(scores[chosen]))
        choices.append(chosen)
        all_shares.append(shares)
        gains = np.broadcast_to(w.get("premix_norm", 1), w["premix"].shape[:2])
        for e, share in zip(chosen, shares, strict=True):
            z = np.tanh(norm(w["premix"][e] @ h, gains[e]))
            yield share * w["down"][e] @ (z * (w["up"][e] @ (2 * z**2 - 1)))

    rows = []
    for token in tokens:
        x = weights["embed"][token]
        for layer, state in enumerate(states):
            prefix = f"layers.{layer}."
            w = {name.removeprefix(prefix): weight for name, weight in weights.items()}
            x = x + mix(w, norm(x, w.get("mix_norm", 1)), state)
            x = x + sum(feed_forward(w, norm(x, w.get("moe_norm", 1))))
        rows.append(log_softmax(weights["embed"] @ norm(x, weights.get("final_norm", 1))))
    return np.array(rows)
