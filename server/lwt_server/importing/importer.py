"""From a file and its tokenizer to a model folder, or to a refusal."""

import math
import os
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from lwt_engine.devices.backends import cpu_backend
from lwt_engine.errors import ModelError
from lwt_engine.models.checkpoint import save_model
from lwt_engine.shared.files import read_text
from lwt_server.importing import report
from lwt_server.importing.folding import Checkpoint
from lwt_server.importing.names import read_header
from lwt_server.importing.roles import RoleGuess, guess_roles
from lwt_server.importing.scoring import Scorer
from lwt_server.importing.search import Outcome, Track, search
from lwt_server.importing.text import find_eos, read_passages
from lwt_server.importing.wiring import Overrides, search_space
from lwt_server.text.vocabulary import Vocabulary

MAX_BITS_PER_BYTE_BY_PARAMETERS = {1e6: 2.5, 1e7: 2.2, 8e7: 1.6}
REPORT_FILE = "import.txt"


def import_file(
    path: Path, out: Path, overrides: Overrides, eos: str | None, is_sft: bool | None, track: Track
) -> str:
    """Write the folder `out`, and return the report."""
    guess = read_roles(path, overrides)
    space = search_space(guess, overrides)
    tokenizer = path.with_name("tokenizer.json")
    eos_id = find_eos(tokenizer, eos)
    vocabulary = Vocabulary(tokenizer, guess.sizes.vocab, eos_id)
    is_sft = "sft" in path.name.lower() if is_sft is None else is_sft
    checkpoint = Checkpoint(path, guess, overrides, eos_id, is_sft)
    try:
        _check_destination(out)
        scorer = Scorer(checkpoint, read_passages(vocabulary, is_sft), cpu_backend(None).ops)
        outcome = search(scorer, space, track)
        limit = overrides.loss_limit or loss_limit(sum(map(math.prod, guess.shapes.values())))
        _check_loss(path, outcome, limit, is_users_limit=overrides.loss_limit is not None)

        config = checkpoint.config(outcome.best)
        summary = report.describe(guess, config, outcome, limit, vocabulary.labels[eos_id])
        with TemporaryDirectory(prefix=".importing-", dir=out.resolve().parent) as scratch:
            save_model(folder := Path(scratch, "model"), config, checkpoint.weights(outcome.best))
            (folder / tokenizer.name).write_text(read_text(tokenizer), "utf-8")
            (folder / REPORT_FILE).write_text(summary + "\n", "utf-8")
            # This replaces an empty folder, and fails on one that has been filled since.
            folder.rename(out.resolve())
    except OSError as error:
        raise ModelError(f"Cannot write {out}: {error.strerror or error}.") from error
    return summary


def read_roles(path: Path, overrides: Overrides) -> RoleGuess:
    ignored = [overrides.ignore] if isinstance(overrides.ignore, str) else overrides.ignore
    shapes = {
        name: info.shape
        for name, info in read_header(path).items()
        if not any(fnmatchcase(name, pattern) for pattern in ignored)
    }
    guess = guess_roles(shapes, overrides.head_dim, overrides.banks, overrides.roles)
    if faults := guess.faults():
        raise ModelError(
            f"{path} cannot be read as an LWT with {overrides.banks} banks and heads of "
            f"{overrides.head_dim}: {'; '.join(faults[:3])}. `lwt inspect` lists its tensors, and "
            "`lwt import --wiring` can state their roles."
        )
    return guess


def loss_limit(parameters: int) -> float:
    """The highest loss on the built-in text that a trained model of this size may have."""
    sizes, limits = zip(*MAX_BITS_PER_BYTE_BY_PARAMETERS.items(), strict=True)
    return float(np.interp(math.log(parameters), np.log(sizes), limits))


def _check_destination(out: Path) -> None:
    """Fail now, and not after the search."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ModelError(f"{out} already exists and is not an empty folder; choose another.")
    (parent := out.resolve().parent).mkdir(parents=True, exist_ok=True)
    if not os.access(parent, os.W_OK):
        raise ModelError(f"Cannot write {out}: {parent} is not writable.")


def _check_loss(path: Path, outcome: Outcome, limit: float, is_users_limit: bool) -> None:
    if outcome.bits_per_byte > limit:
        which = "the limit" if is_users_limit else "the limit for its size"
        fault = f"where {which} is {limit:.2f}"
    elif outcome.unneeded_blocks and not is_users_limit:
        fault = f"and does as well without its {' or its '.join(outcome.unneeded_blocks)}"
    else:
        return
    raise ModelError(
        f"The best wiring for {path} ({report.wiring(outcome.best)}) has a loss of "
        f"{outcome.bits_per_byte:.2f} bits a byte on English, {fault}. It is untrained, has "
        "another tokenizer, or is wired in a way that this importer does not know."
    )
