"""LWT a token at a time in float64, sharing no code with the engine."""

import json

import numpy as np
from safetensors.numpy import load_file


def oracle_logprobs(folder, tokens):
    """[tokens, vocab]: the distribution that follows each token."""
    config = json.loads((folder / "config.json").read_text())
    weights = {n: w.astype(np.float64) for n, w in load_file(folder / "model.safetensors").items()}
    banks, heads, size = config["banks"], config["heads"], config["head_dim"]
    states = np.zeros((config["layers"], banks, heads, size, size))

    def norm(x, gain):
        return x / np.sqrt(np.mean(x**2) + config["norm_eps"]) * gain

    def log_softmax(x):
        return x - np.logaddexp.reduce(x)

    rows = []
    for token in tokens:
        x = weights["embed"][token]
        for layer, state in enumerate(states):
            prefix = f"layers.{layer}."
            w = {name.removeprefix(prefix): weight for name, weight in weights.items()}
            h = norm(x, w["mix_norm"])
            q, k, v = ((w[name] @ h).reshape(heads, size) for name in "qkv")
            gate = 1 / (1 + np.exp(-(w["gate"] @ h + w["gate_bias"])))
            state[:] = gate.reshape(banks, heads, 1, 1) * state + np.einsum("hk,hv->hkv", k, v)
            x = x + w["out"] @ np.einsum("hk,bhkv->bhv", q / np.sqrt(size), state).ravel()
            h = norm(x, w["moe_norm"])
            scores = w["router"] @ h
            chosen = np.argsort(-scores)[: config["active_experts"]]
            for e, share in zip(chosen, np.exp(log_softmax(scores[chosen])), strict=True):
                z = np.tanh(norm(w["premix"][e] @ h, w["premix_norm"][e]))
                x = x + share * w["down"][e] @ (z * (w["up"][e] @ (2 * z**2 - 1)))
        rows.append(log_softmax(weights["embed"] @ norm(x, weights["final_norm"])))
    return np.array(rows)
