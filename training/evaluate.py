"""Score a model on the rows that training held out, through the serving engine."""

from math import log
from pathlib import Path
from statistics import mean
from typing import Annotated

import typer
from tokenizers import Tokenizer

from lwt_engine.devices.backends import cpu_backend
from lwt_engine.engine import Engine
from lwt_engine.messages import Request, Sampling
from lwt_engine.models.checkpoint import load_model
from lwt_engine.shared.settings import WeightFormat
from lwt_server.text import alpaca
from training import data

MAX_TOKENS = 256


def response_losses(engine: Engine, examples: list[data.Example]) -> list[float]:
    """In nats, for each token of each response, EOS included."""
    requests = [
        Request(index, example.tokens, 0, top_logprobs=0, score_prompt=True)
        for index, example in enumerate(examples)
    ]
    losses = []
    for index, updates in sorted(engine.run(*requests).items()):
        scores = [score for update in updates for score in update.prompt_scores]
        losses += [-score.logprob for score in scores[examples[index].prompt_length - 1 :]]
    return losses


def replies(engine: Engine, examples: list[data.Example]) -> list[list[int]]:
    """With the model's own sampling defaults, and no stop strings."""
    defaults = engine.config.sampling
    requests = [
        Request(
            index,
            example.tokens[: example.prompt_length],
            MAX_TOKENS,
            Sampling(
                defaults.temperature, repetition_penalty=defaults.repetition_penalty, seed=index
            ),
        )
        for index, example in enumerate(examples)
    ]
    updates = engine.run(*requests)
    return [[u.token for u in updates[r.id] if u.token is not None] for r in requests]


def main(
    model: Path,
    files: Annotated[list[Path], typer.Argument(help="The training files")],
    weight_format: Annotated[WeightFormat, typer.Option("--weights")] = "float16",
) -> None:
    """Print the held-out loss, and how many replies end by themselves and keep the format."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    engine = Engine(load_model(model, cpu_backend(None, weight_format).ops), slots=32)
    rows = [row for path in files for row in data.read_rows(path) if row.is_held_out]
    if not rows:
        raise SystemExit("These files are too small to have a held-out row.")
    examples = [data.instruction_example(row, tokenizer) for row in rows]
    losses, generated = response_losses(engine, examples), replies(engine, examples)
    bits_per_byte = sum(losses) / log(2) / sum(len(row.output.encode()) for row in rows)
    texts = tokenizer.decode_batch(generated)
    in_format = [bool(t.strip()) and not any(stop in t for stop in alpaca.STOPS) for t in texts]
    print(f"{len(rows)} held-out rows")
    print(f"response loss: {mean(losses):.4f} nats a token, {bits_per_byte:.3f} bits a byte")
    print(f"ended with EOS: {mean(tokens[-1] == data.EOS_ID for tokens in generated):.1%}")
    print(f"not empty, and no section header: {mean(in_format):.1%}")


if __name__ == "__main__":
    typer.run(main)
