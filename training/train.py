"""Train a small LWT and its tokenizer: plain text first, then responses to instructions."""

import random
import time
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor

from lwt_engine.models.checkpoint import save_model
from lwt_engine.models.families import tensor_shapes
from lwt_engine.shared.configs.lwt import LWTConfig
from training import data
from training.objective import losses

HALF_LIVES = (3.0, 6.0, 11.0, 28.0)
TEXT_SHARE = 0.45
# A model this small loops in long replies; short ones teach it to stop.
MAX_RESPONSE_TOKENS = 96
BALANCE_WEIGHT = 0.01
MUON_MATRICES = ("q", "k", "v", "out", "premix", "up", "down")


def nano_config(vocab_size: int) -> LWTConfig:
    return LWTConfig(
        model_type="lwt",
        format=1,
        vocab_size=vocab_size,
        dim=256,
        layers=4,
        heads=4,
        head_dim=64,
        banks=len(HALF_LIVES),
        experts=8,
        active_experts=2,
        expert_dim=160,
        norm_eps=1e-5,
        bos_token_id=data.EOS_ID,
        eos_token_id=data.EOS_ID,
        template="alpaca",
    )


def initial_weights(config: LWTConfig) -> dict[str, Tensor]:
    def initial(role: str, shape: tuple[int, ...]) -> Tensor:
        if role.endswith("norm"):
            return torch.ones(shape)
        if role == "gate_bias":
            return (0.5 ** (1 / torch.tensor(HALF_LIVES))).logit().repeat_interleave(config.heads)
        return torch.randn(shape) * {"embed": 0.05, "out": 0.002, "down": 0.01}.get(role, 0.03)

    return {
        name: initial(name.split(".")[-1], shape).requires_grad_()
        for name, shape in tensor_shapes(config).items()
    }


def make_optimizers(weights: dict[str, Tensor]) -> list[torch.optim.Optimizer]:
    matrices, others = [], []
    for name, weight in weights.items():
        weight.grad = torch.zeros_like(weight)
        if name.split(".")[-1] not in MUON_MATRICES:
            others.append(weight)
            continue
        # Muon takes single matrices, so it gets views of each expert and of its gradient.
        stack = (-1, *weight.shape[-2:])
        for matrix, grad in zip(weight.detach().view(stack), weight.grad.view(stack), strict=True):
            matrix.grad = grad
            matrices.append(matrix)
    return [
        torch.optim.Muon(matrices, lr=2e-3, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=3e-3, betas=(0.9, 0.98), weight_decay=0.01, fused=True),
    ]


def fit(
    config: LWTConfig, batches: Iterator[data.TrainingBatch], steps: int, bfloat16: bool
) -> dict[str, Tensor]:
    weights = initial_weights(config)
    optimizers = make_optimizers(weights)

    def learning_rate_factor(step: int) -> float:
        return min((step + 1) / (0.02 * steps), 1, (steps - step) / (0.6 * steps))

    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, learning_rate_factor)
        for optimizer in optimizers
    ]
    started, recent = time.monotonic(), []
    for step, batch in enumerate(islice(batches, steps), 1):
        with torch.autocast("cpu", enabled=bfloat16):
            entropies, imbalance = losses(config, weights, batch)
        torch.autograd.backward(entropies.mean() + BALANCE_WEIGHT * imbalance)
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0, error_if_nonfinite=True)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            schedule.step()
        recent.append(entropies.mean().item())
        if step % max(1, steps // 100) == 0:
            loss, seconds = sum(recent) / len(recent), time.monotonic() - started
            print(f"step {step}/{steps}  loss {loss:.3f}  {seconds:.0f} s", flush=True)
            recent.clear()
    return weights


def _weighted(source: str) -> tuple[Path, float]:
    path, _, weight = source.partition("=")
    try:
        return Path(path), float(weight or 1)
    except ValueError:
        raise SystemExit(f"In {source}, the weight after = is not a number.") from None


def main(
    sources: Annotated[list[str], typer.Argument(help="FILE, or FILE=WEIGHT to repeat or thin it")],
    out: Annotated[Path, typer.Option(help="The model folder to write")],
    steps: Annotated[int, typer.Option(min=1)] = 5500,
    batch_tokens: Annotated[int, typer.Option(min=64)] = 4096,
    vocab_size: Annotated[int, typer.Option(min=257)] = 8192,
    bfloat16: Annotated[bool, typer.Option(help="Slow without AVX-512 BF16 or AMX")] = True,
    seed: int = 0,
) -> None:
    """Train a small LWT on JSON Lines with the keys instruction, input and output."""
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    rng = random.Random(seed)
    rows = [
        (row, weight)
        for path, weight in map(_weighted, sources)
        for row in data.read_rows(path)
        if not row.is_held_out
    ]
    tokenizer = data.train_tokenizer((row for row, _ in rows), vocab_size)
    # Made now, so that a bad path costs no training, but filled only when there is a model.
    out.mkdir(parents=True, exist_ok=True)
    texts, instructions = [], []
    for row, weight in rows:
        text = data.text_example(row, tokenizer)
        instruction = data.instruction_example(row, tokenizer)
        if max(len(text.tokens), len(instruction.tokens)) <= batch_tokens:
            texts.append((text, weight))
            if len(instruction.tokens) - instruction.prompt_length <= MAX_RESPONSE_TOKENS:
                instructions.append((instruction, weight))
    if not any(weight > 0 for _, weight in instructions):
        raise SystemExit(
            f"No row fits a batch with an output of at most {MAX_RESPONSE_TOKENS} tokens."
        )
    batches = chain(
        islice(data.pack(data.epochs(texts, rng), batch_tokens), int(TEXT_SHARE * steps)),
        data.pack(data.epochs(instructions, rng), batch_tokens),
    )
    config = nano_config(vocab_size)
    save_model(out, config, fit(config, batches, steps, bfloat16))
    tokenizer.save(str(out / "tokenizer.json"), pretty=False)


if __name__ == "__main__":
    typer.run(main)
