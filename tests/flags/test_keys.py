"""Plain keys and the file of named ones."""

import pickle
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lwt_server.flags.keys import KEYLESS_OWNER, Key, is_name, read_key_file

FILE = """\
# The team
ann = 's3cret-1'  # since May
"bob.lee@example.org" = ['s3cret-2', "s3cret-3"]
gone = []
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys.toml"


def owners(options):
    return {key.secret: key.owner for key in options.keys}


def test_a_plain_keys_owner_is_the_one_in_released_stores():
    assert Key("key-ann").owner == "df42598ab820f41da819ecd2afc7cec0"


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("s3cret # production key", "a comment"),
        ("s3cret #production", "a comment"),
        ("s3cret ; production", "a comment"),
        ("s3cret# production key", "a comment"),
        ("s3cret#prod key", "a comment"),
        ("s3cret //production key", "a comment"),
        ("s3cret// production", "a comment"),
        ("s3cret - production key", "a comment"),
        ("s3cret /* prod */", "a comment"),
        ("s3cret /*prod*/", "a comment"),
        ("ann: s3cret", "a name and its key"),
        ("<your key here>", "a placeholder"),
        ("s3cret (production key)", "a remark"),
        ("$api_key", "not expanded"),
        ("%API_KEY%", "not expanded"),
        ('""', "quotes"),
        ("''", "quotes"),
        ('"s3cret"', "quotes"),
        ("'s3cret other'", "quotes"),
        ('["s3cret", "other"]', "brackets"),
        ("s3cret,other", "a comma"),
        ("s3cret!, other", "a comma"),
        ("s3cret;other", "a semicolon"),
        ("s3cret ${OTHER_KEY}", "not expanded"),
        ("$(API_KEY)", "not expanded"),
        ("Bearer s3cret", "the word Bearer"),
        ("ann = s3cret", "a name and its key"),
        ("“s3cret”", "ASCII"),
    ],
)
def test_a_slip_among_plain_keys_is_refused_without_the_key(refused, value, cause):
    message = refused(LWT_API_KEYS=value)
    assert cause in message
    assert "s3cret" not in message


@pytest.mark.parametrize(
    "key", ["ann:x", "ann=x", "YWJj+/==", "a#b", "it's", '"a', "x7$,L!", "$3c"]
)
def test_punctuation_in_a_plain_key_is_part_of_it(parse, key):
    assert parse(LWT_API_KEYS=f"{key} other").keys == [Key(key), Key("other")]


def test_generated_passwords_are_not_taken_for_comments_names_or_variables(parse):
    keys = [
        "x7Lq9#",
        "Zk2!p:",
        "//8Aq+Zw==",
        "$Xk29fLq",
        "<p4!x",
        "-Tr0u/*",
        "q8>",
        "YWJjZA=",
        "k9",
    ]
    assert parse(LWT_API_KEYS=" ".join(keys)).keys == list(map(Key, keys))


@pytest.mark.parametrize("text", [FILE, "\ufeff" + FILE.replace("\n", " \r\n"), FILE.strip()])
def test_the_file_gives_keys_their_owners(parse, file, text):
    file.write_bytes(text.encode())
    assert owners(parse("--api-keys-file", file, LWT_API_KEYS="plain s3cret-1")) == {
        "plain": Key("plain").hashed_owner,
        "s3cret-1": "ann",
        "s3cret-2": "bob.lee@example.org",
        "s3cret-3": "bob.lee@example.org",
    }


@given(st.text(st.characters(min_codepoint=0x21, max_codepoint=0x7E), min_size=2))
def test_the_file_can_hold_any_key(tmp_path_factory, secret):
    file = tmp_path_factory.getbasetemp() / "any-key.toml"
    escaped = secret.replace("\\", "\\\\").replace('"', '\\"')
    file.write_text(f'a = "{escaped}"')
    assert read_key_file(str(file)).keys == (Key(secret, "a"),)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "holds no key"),
        (b"# ann = 's3cret'\nbob = []", "holds no key"),
        (b"s3cret\n", "not TOML, at line 1"),
        (b"ann = 'a'\nbob = s3cret\n", "not TOML, at line 2"),
        (b"ann = 's3cret", "not TOML, at its end"),
        (b"[s3cret]\n[s3cret]\n", "not TOML, at line 2"),
        (b"ann = 'a'\nann = 's3cret'\n", "repeats a name, at line 2"),
        (b"ann = 's3cret'\nbob = 's3cret'", "repeats a key"),
        (b"ann = 's3cret'\ns3cret = 'a'", "also a name"),
        (b"ann = 's3cret other'", "bad key"),
        (b"ann = ''", "bad key"),
        (b"ann = 1234", "not a name and its keys"),
        (b"ann.lee = 's3cret'", "not a name and its keys"),
        (b"'s3cret!' = 'ann'", "bad name"),
        ("ann = 's3cret'".encode("utf-16"), "not UTF-8"),
        pytest.param(b"#" * (2 << 20), "over 1 MiB", id="huge"),
    ],
)
def test_a_bad_file_is_refused_without_the_key(refused, file, data, cause):
    file.write_bytes(data)
    message = refused(LWT_API_KEYS_FILE=str(file)).replace(str(file), "")
    assert cause in message
    assert "s3cret" not in message


def test_a_key_given_as_the_files_name_is_not_repeated(refused):
    assert refused("--api-keys-file", "s3cret") == (
        "The file cannot be read: No such file or directory."
    )


def test_no_name_is_the_keyless_owner_or_a_plain_keys():
    assert not any(map(is_name, [KEYLESS_OWNER, "keyless", Key("a").hashed_owner]))


def test_options_carry_the_keys_to_replicas_and_never_show_them(parse, file):
    file.write_text(FILE)
    options = parse("--api-keys-file", file, "--api-key", "s3cret-4", "--store", "s3cret-5")
    file.unlink()
    assert owners(pickle.loads(pickle.dumps(replace(options, threads=1)))) == owners(options)
    assert "s3cret" not in repr(options)
