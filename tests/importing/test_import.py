"""Whole imports, of the trained lwt-nano in disguise."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from typer.testing import CliRunner

import lwt_server
from benchmarks.untrained import write_untrained
from lwt_engine.errors import ModelError
from lwt_engine.shared.configs.read import read_config
from lwt_server.cli import app
from lwt_server.importing.importer import loss_limit
from lwt_server.importing.text import find_eos
from tests.helpers.import_disguises import Disguise, disguised, write_foreign
from tests.helpers.support import TINY

NANO = Path(lwt_server.__file__).parent / "embedded" / "lwt-nano"
CONFIG, WEIGHTS = read_config(NANO), load_file(NANO / "model.safetensors")
KNOWN = [
    "gate_sign=sigmoid",
    "q_scale=1/sqrt_k",
    "qk_map=none",
    "head_norm=none",
    "outer_axis=bank",
]
ALL_BUT_THE_ROUTER = [f"--set={setting}" for setting in KNOWN]


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def refusal(*arguments):
    status, output = run(*arguments)
    assert status == 1
    return output[output.index("Error: ") :]


def foreign(folder, tensors, name="lwt-sft.safetensors"):
    return write_foreign(folder / "download", tensors, NANO / "tokenizer.json", name)


def scaled(**factors):
    return {n: w.float() * factors.get(n.split(".")[-1], 1) for n, w in WEIGHTS.items()}


def assert_is_nano(folder):
    assert replace(read_config(folder), router_softmax="chosen") == CONFIG
    torch.testing.assert_close(load_file(folder / "model.safetensors"), WEIGHTS, rtol=0, atol=0)


@pytest.fixture(scope="module")
def nano(tmp_path_factory):
    return foreign(tmp_path_factory.mktemp("nano"), disguised(CONFIG, WEIGHTS, Disguise()))


def test_loss_finds_the_wiring_and_the_layout(tmp_path):
    how = Disguise(
        "gpt2",
        mixer_transposed=True,
        experts="apart",
        qkv="by_head",
        heads_outermost=True,
        dtype=torch.float32,
    )
    path = foreign(tmp_path, disguised(CONFIG, scaled(gate=-1, gate_bias=-1, v=1 / 8), how))
    command = [sys.executable, "-P", "-m", "lwt_server.importing", path, tmp_path / "new" / "out"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "gate_sign=exp_softplus q_scale=1 sum_scale=1 qk_map=none" in result.stdout
    assert re.search(r"Loss: +1\.\d+ bits a byte", result.stdout)
    assert "Screening" in result.stderr
    assert_is_nano(tmp_path / "new" / "out")
    assert [entry.name for entry in (tmp_path / "new").iterdir()] == ["out"]


def test_loss_tells_apart_what_names_do_not(tmp_path):
    tensors = disguised(CONFIG, WEIGHTS, Disguise())
    for name, mask in {"wq": "third", "wk": "first", "wv": "second"}.items():
        tensors = {n.replace(name, mask): tensor for n, tensor in tensors.items()}
    path = foreign(tmp_path, tensors)
    assert "k or q or v" in run("inspect", path)[1]
    assert run("import", path, tmp_path / "out", *ALL_BUT_THE_ROUTER)[0] == 0
    assert_is_nano(tmp_path / "out")


def test_a_near_tie_says_how_to_pick_the_other(nano, tmp_path):
    _, output = run("import", nano, tmp_path / "first", *ALL_BUT_THE_ROUTER)
    [flags] = re.findall("Near tie: .* with (.*)", output)
    _, output = run("import", nano, tmp_path / "other", *ALL_BUT_THE_ROUTER, *shlex.split(flags))
    assert "Near tie" not in output
    routers = {read_config(tmp_path / name).router_softmax for name in ("first", "other")}
    assert routers == {"chosen", "all"}


def test_a_file_saved_on_windows_states_roles_and_wiring(tmp_path):
    swapped = {
        name.replace("wq", "w?").replace("wk", "wq").replace("w?", "wk"): tensor
        for name, tensor in disguised(CONFIG, WEIGHTS, Disguise()).items()
    }
    path = foreign(tmp_path, swapped | {"adam.step": torch.tensor(9)}, "lwt.safetensors")
    lines = ['{} = "{}"'.format(*setting.split("=")) for setting in [*KNOWN, "router_softmax=all"]]
    lines += ['ignore = ["adam.*"]', "[roles]", 'q = "*.wk.weight"', 'k = "*.wq.weight"']
    (wiring := tmp_path / "wiring.toml").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    tokenizer = path.with_name("tokenizer.json")
    tokenizer.write_text(tokenizer.read_text("utf-8"), "utf-8-sig")
    (out := tmp_path / "out").mkdir()
    assert run("import", path, out, "--wiring", wiring, "--sft")[0] == 0
    assert_is_nano(out)
    assert read_config(out).router_softmax == "all"


def test_flags_override_the_name_and_the_tokenizer(nano, tmp_path):
    flags = "--base", "--eos=5", "--set=router_softmax=chosen"
    assert run("import", nano, tmp_path, *ALL_BUT_THE_ROUTER, *flags)[0] == 0
    assert read_config(tmp_path) == replace(CONFIG, template=None, bos_token_id=5, eos_token_id=5)


def test_untrained_weights_are_refused(tmp_path):
    folder = write_untrained(tmp_path / "untrained", replace(TINY, layers=1, heads=1))
    message = refusal("import", folder / "model.safetensors", tmp_path / "out")
    assert re.search(r"loss of \d+\.\d+ bits a byte on English, where the limit", message)
    assert list(tmp_path.iterdir()) == [folder]


def test_half_a_model_is_refused_under_any_limit_for_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr("lwt_server.importing.importer.MAX_BITS_PER_BYTE_BY_PARAMETERS", {1: 99})
    path = foreign(tmp_path, disguised(CONFIG, scaled(out=0), Disguise()))
    arguments = "import", path, tmp_path / "out", *ALL_BUT_THE_ROUTER, "--set=router_softmax=all"
    assert "does as well without its recurrence" in refusal(*arguments)
    assert run(*arguments, "--set=loss_limit=9")[0] == 0


def test_one_model_under_two_descriptions_is_no_tie(tmp_path):
    """With a tensor for each bank and no concatenation, outer_axis has nothing to reorder."""
    summed = {n: w[:, : CONFIG.dim] if n.endswith(".out") else w for n, w in WEIGHTS.items()}
    tensors = disguised(replace(CONFIG, merge="sum"), summed, Disguise(banks="apart"))
    settings = "gate_sign=sigmoid", "qk_map=none", "head_norm=after_sum", "loss_limit=99"
    flags = [f"--set={setting}" for setting in (*settings, "router_softmax=all")]
    status, output = run("import", foreign(tmp_path, tensors), tmp_path / "out", *flags)
    assert status == 0
    assert "Near tie" not in output


def test_the_limit_falls_with_size():
    assert loss_limit(10**3) == loss_limit(10**6) > loss_limit(10**7) > loss_limit(80_374_656)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--set=qk_map", "takes KEY=VALUE"),
        ("--set=qk_map=relu", "qk_map cannot be relu; it is one of none, silu"),
        ("--set=rope=yes", "cannot be rope"),
        ("--set=banks=0", "banks"),
        ("--set=head_dim=48", "heads of 48"),
        ("--set=active_experts=9", "fewer experts than 9"),
        ("--set=head_norm=after_sum", "the tensors allow only none or each_bank"),
        ("--set=roles.query=*", "A role cannot be query"),
        ("--set=roles.q=*.wz", "matches no tensor"),
        ("--set=roles.q=*.attention.w*", "matches layers.* and layers"),
        ("--set=roles.q=*.w1.weight", "nothing explains"),
        ("--wiring=absent.toml", "absent.toml is missing"),
        (f"--wiring={NANO / 'config.json'}", "is not TOML"),
        ("--eos=<stop>", "has no token <stop>"),
        ("--eos=8192", "has no token 8192"),
    ],
)
def test_a_bad_flag_is_named(nano, tmp_path, flag, message):
    assert re.search(message, refusal("import", nano, tmp_path, flag))


def test_nothing_is_overwritten(nano, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for out in tmp_path, notes:
        assert "already exists" in refusal("import", nano, out)
    assert "Cannot write" in refusal("import", nano, notes / "out")
    assert notes.read_text() == "mine"


def test_a_broken_download_is_named(nano, tmp_path):
    (path := tmp_path / nano.name).write_bytes(nano.read_bytes())
    assert "tokenizer.json is missing" in refusal("import", path, tmp_path / "out")
    path.with_name("tokenizer.json").write_text('{"version": ')
    assert "tokenizer.json is cut short" in refusal("import", path, tmp_path / "out")
    path.write_bytes(nano.read_bytes()[:-9])
    assert "cut short" in refusal("import", path, tmp_path / "out")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in refusal("inspect", path)


@pytest.mark.parametrize(
    ("special", "eos"),
    [
        (["<pad>", "<s>", "</s>"], 2),
        (["<|pad|>", "<|end_of_text|>"], 1),
        (["[UNK]", "[EOS]"], 1),
        (["<|stop|>"], 0),
        (["<pad>"], None),
        (["<|endoftext|>", "</s>"], None),
        ([], None),
    ],
)
def test_eos_is_asked_for_where_it_is_unclear(tmp_path, special, eos):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(path := tmp_path / "tokenizer.json"))
    if eos is None:
        with pytest.raises(ModelError, match="--eos"):
            find_eos(path, None)
    else:
        assert find_eos(path, None) == find_eos(path, special[eos]) == eos


def test_inspect_lists_any_file(nano, tmp_path):
    _, output = run("inspect", nano)
    assert re.search(r"layers.3.feed_forward.gate.weight +F16 +\[8, 256\] +router\n", output)
    assert "An LWT: 4 layers of width 256" in output
    odd = {"[bold]7": torch.zeros(2, 0), "": torch.ones(3, dtype=torch.bfloat16)}
    save_file(odd | {"steps": torch.tensor(3)}, tmp_path / "odd.safetensors")
    status, output = run("inspect", tmp_path / "odd.safetensors")
    assert status == 0
    assert re.search(r"\[bold]7 +F32 +\[2, 0] +\?\nsteps +I64 +\[] +\?\nNot readable", output)


def test_a_stack_of_gains_may_be_transposed_like_the_matrices(tmp_path):
    tensors = {
        n: w.mT.contiguous() if w.dim() > 1 and n != "embed" else w for n, w in WEIGHTS.items()
    }
    status, output = run(
        "import", foreign(tmp_path, tensors), tmp_path / "out", *ALL_BUT_THE_ROUTER
    )
    assert status == 0, output
    assert_is_nano(tmp_path / "out")
