"""Sizes, numbers and lists, as env files and people write them."""

from pathlib import Path

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from lwt_server.api.access import Access
from lwt_server.cli import app
from lwt_server.flags.values import byte_size

PARAMETERS = typer.main.get_command(app).commands["serve"].params
SIZES = [parameter.envvar for parameter in PARAMETERS if parameter.metavar == "SIZE"]
CLEAN = dict.fromkeys(SIZES, "3GB") | {
    "LWT_MODELS": "first owner/second",
    "LWT_PORT": "9000",
    "LWT_ALLOW_HOST": "lwt.example my_proxy:8080 [::1]",
    "LWT_ALLOW_ORIGIN": "https://app.example chrome-extension://abc http://[::1]:3000",
    "LWT_API_KEYS": "first-key second-key",
    "LWT_ALLOW_UNAUTHENTICATED": "1",
    "LWT_DRAIN_SECONDS": "2.5",
    "LWT_DATA_DIR": "/no/such folder",
    "LWT_DEVICE": "cpu",
    "LWT_WEIGHTS": "int8",
    "LWT_GRAPHS": "0",
    "LWT_SLOTS": "8",
    "LWT_THREADS": "2",
    "LWT_REPLICAS": "2",
}


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("512B", 512),
        ("20kB", 20_000),
        (" 10 mb ", 10_000_000),
        ("2G", 2_000_000_000),
        ("2Gi", 2 << 30),
        ("1.5GiB", 3 << 29),
        ("0.125GiB", 1 << 27),
        ("4.35GB", 4_350_000_000),
        ("1073741824", 1 << 30),
        ("999EiB", 2**63 - 1),
    ],
)
def test_a_size_is_read(text, size):
    assert byte_size(text) == size


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,000MB", "a comma"),
        ("1,5GB", "a comma"),
        ("1.000MB", "Write 1000"),
        ("4", "needs a unit"),
        ("4096", "needs a unit"),
        ("0.5", "needs a unit"),
        *((text, "not a size") for text in ("1 000MB", "1GB 500MB", "1e9", "-1GB", "4Gbit", "GB")),
    ],
)
def test_a_size_that_could_be_misread_is_refused(refused, text, cause):
    assert cause in refused(LWT_RESPONSE_DISK=text)


@given(st.integers(0, 10**6), st.sampled_from(",_'-/+:"), st.integers(0, 999))
def test_no_size_is_read_only_up_to_a_mark(before, mark, after):
    assert byte_size(f"{before}{after}kB") == int(f"{before}{after}") * 1000
    with pytest.raises(typer.BadParameter):
        byte_size(f"{before}{mark}{after}kB")


@pytest.mark.parametrize("form", ["{}\r", " {} \r\n", "\ufeff{}"])
def test_line_endings_spaces_and_a_bom_change_nothing(parse, form):
    clean = CLEAN | {"LWT_HOST": "::1", "LWT_STORE": "postgresql:///lwt", "RAY_ADDRESS": "auto"}
    assert parse(**{name: form.format(value) for name, value in clean.items()}) == parse(**clean)


@pytest.mark.parametrize("blank", ["", " ", "\r"])
def test_an_empty_variable_is_unset(parse, blank):
    assert parse(**{parameter.envvar: blank for parameter in PARAMETERS}) == parse()


@pytest.mark.parametrize("name", CLEAN)
def test_quotes_and_comments_are_refused(refused, name):
    is_typed = name not in SIZES and " " not in CLEAN[name]
    for form, cause in ('"{}"', "quotes"), ("'{}'", "quotes"), ("{} # note", "a comment"):
        message = refused(**{name: form.format(CLEAN[name])})
        assert cause in message or is_typed


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("LWT_MODELS", "lwt-nano,microgpt", "a comma"),
        ("LWT_MODELS", "${MODEL}", "not expanded"),
        ("LWT_ALLOW_HOST", "a.example, b.example", "a comma"),
        ("LWT_ALLOW_HOST", "https://a.example", "not a host name"),
        ("LWT_ALLOW_HOST", "*.example", "not a host name"),
        ("LWT_ALLOW_ORIGIN", '["https://a.example"]', "brackets"),
        ("LWT_ALLOW_ORIGIN", "https://a.example,https://b.example", "a comma"),
        ("LWT_ALLOW_ORIGIN", "a.example", "such as https://"),
        ("LWT_ALLOW_ORIGIN", "https://a.example/chat", "no path"),
        ("LWT_ALLOW_ORIGIN", "https://a.example # not *", "a comment"),
        *((name, "~no-such-user/a", "no home") for name in ("LWT_DATA_DIR", "LWT_API_KEYS_FILE")),
        ("LWT_SLOTS", "1,000", "whole number"),
        ("LWT_SLOTS", "1025", "from 1 to 1024"),
        ("LWT_THREADS", "0", "1 or more"),
        ("LWT_SLOTS", "1.000", "whole number"),
        ("LWT_PORT", "8.000", "whole number"),
        *(("LWT_DRAIN_SECONDS", text, "seconds") for text in ("nan", "inf", "-1", "1,5", "30s")),
    ],
)
def test_a_value_that_would_not_do_what_it_says_is_refused(refused, name, value, cause):
    assert cause in refused(**{name: value})


def test_a_path_that_exists_may_have_any_name(parse, tmp_path):
    (data_dir := tmp_path / "disk #2").mkdir()
    (data_dir / "models" / "a,b").mkdir(parents=True)
    options = parse("a,b", "--data-dir", data_dir)
    assert (options.models, options.data_dir) == (["a,b"], Path(data_dir))


def test_origins_are_matched_as_browsers_send_them(parse):
    options = parse(LWT_ALLOW_ORIGIN="HTTPS://App.example:443/ http://b.example:8080 *")
    assert Access.of(options).origins == ["https://app.example", "http://b.example:8080", "*"]
