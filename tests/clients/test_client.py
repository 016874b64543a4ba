"""`lwt_client`, and `lwt chat` in a terminal."""

import io
import os
import subprocess

import openai
import pexpect
import pytest

from benchmarks.launch import LWT
from lwt_client import Sessions, terminal
from lwt_client import sessions as client_module
from tests.helpers.sessions import create, log_of
from tests.helpers.support import complete, encode, eventually


@pytest.fixture
def sessions(server):
    return Sessions(openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused"))


def test_a_session_is_used_forked_moved_and_deleted(sessions):
    session = sessions.create(model="instruct")
    letters = {"logit_bias": {"70": 100}, "max_tokens": 3}
    streamed = "".join(session.stream("Hi", **letters))
    assert session.text() == f"### Instruction:\nHi\n\n### Response:\n{streamed}"
    assert session.text(last=3) == streamed
    branch = session.fork()
    assert branch.chat("More", **letters).choices[0].message.content == streamed
    for state in True, False:
        copy = sessions.import_(branch.export(state=state))
        assert (copy.model, copy.text()) == ("instruct", branch.text())
    assert [each.info().turns for each in (session, branch, copy)] == [1, 2, 2]
    assert sessions.resume(session.id) == session
    session.delete()
    with pytest.raises(openai.NotFoundError):
        session.info()


def test_a_turn_whose_reply_is_lost_is_retried_and_appended_once(server):
    lost = []

    def lose_the_first(response):
        if response.url.path.endswith("completions") and not lost:
            lost.append(response.read())
            response.status_code = 502

    http = openai.DefaultHttpxClient(event_hooks={"response": [lose_the_first]})
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", http_client=http)
    session = Sessions(client).create()
    assert session.complete("a", max_tokens=4).id.encode() in lost[0]
    assert session.info().turns == 1
    session.complete("a", max_tokens=4)
    assert session.info().turns == 2


def test_listing_crosses_pages(sessions, monkeypatch):
    monkeypatch.setattr(client_module, "_PAGE", 2)
    made = {sessions.create().id for _ in range(5)}
    listed = [info.id for info in sessions]
    assert made <= set(listed)
    assert listed == sorted(set(listed), reverse=True)


@pytest.mark.parametrize("session_id", ["", "..", "a/export"])
def test_an_id_cannot_name_another_route(sessions, session_id):
    with pytest.raises(ValueError, match="not a session's id"):
        sessions.resume(session_id)


def test_the_terminal_chat(server, client, base_folder, sessions):
    complete(client, session=create(client, id="typed"), prompt="Red \x1b[31m", max_tokens=0)
    flags = ["--url", server.url, "--temperature", "0", "--max-tokens", "200000"]
    chat = pexpect.spawn(LWT, ["chat", "typed", *flags], encoding="utf-8", timeout=30)
    chat.expect_exact("Red \ufffd[31m")
    chat.expect_exact("> ")
    # The greedy reply to this one goes round in a loop, and so is still running when stopped.
    chat.sendline("Hello 42")
    chat.expect(r"Hello 42\r\n.{50}")
    chat.sendintr()
    chat.expect_exact("Stopped.")
    for line, answer in (
        ("/fork typed-2", "Now in typed-2"),
        ("/resume nowhere", "Error: No such session."),
        ("/reset", "/resume typed-2"),
        ("/what", "/sessions"),
        ("/resume typed", "Resumed typed"),
    ):
        chat.expect_exact("> ")
        chat.sendline(line)
        chat.expect_exact(answer)
    chat.expect_exact("> ")
    chat.sendeof()
    chat.expect_exact("lwt chat typed")
    assert chat.wait() == 0
    assert log_of(client, "typed-2") == encode(base_folder, "Red \x1b[31m")
    assert sessions.resume("typed").info().turns == 1


def test_pasted_lines_are_one_turn(server, sessions):
    session = sessions.create(model="instruct")
    command = ["chat", session.id, "--url", server.url, "--max-tokens", "1"]
    environment = os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8"}
    chat = pexpect.spawn(LWT, command, encoding="utf-8", env=environment)
    # A terminal marks a paste only once it is asked to.
    chat.expect_exact("\x1b[?2004h")
    chat.send("\x1b[200~Un café\r/reset\x1b[201~\r/quit\r")
    chat.expect(pexpect.EOF)
    assert session.text().startswith("### Instruction:\nUn café\n/reset\n\n### Response:\n")


def test_only_replies_are_redirected(server, tmp_path):
    command = f'"$0" chat --url {server.url} > "$1"'
    chat = pexpect.spawn("sh", ["-c", command, str(LWT), str(tmp_path / "replies")])
    chat.expect_exact("> ")
    chat.sendline("/quit")
    chat.expect(pexpect.EOF)
    assert (tmp_path / "replies").read_text() == ""


def test_a_stop_that_comes_too_late_says_so(sessions, monkeypatch, capsys):
    def lagging(reply):
        next(reply)
        eventually(lambda: chat.session.info().turns == 1)
        raise KeyboardInterrupt

    monkeypatch.setattr(terminal, "_show", lagging)
    chat = terminal.Chat(sessions, None, {"logit_bias": {"70": 100}, "max_tokens": 3})
    with pytest.raises(KeyboardInterrupt):
        chat.take("Hi")
    assert "the session keeps the whole reply" in capsys.readouterr().err


def test_ctrl_c_ends_piped_input(server, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(terminal, "_show", interrupted)
    monkeypatch.setattr("sys.stdin", lines := io.StringIO("One\nTwo\n"))
    with pytest.raises(KeyboardInterrupt):
        terminal.run(server.url, "", None, None)
    assert lines.read() == "Two\n"


def test_piped_lines_are_turns_and_errors_are_one_line(server, sessions):
    def run(*flags, lines=""):
        command = [LWT, "chat", "--url", f"{server.url}/v1/", "--max-tokens", "2", *flags]
        return subprocess.run(command, input=lines, text=True, capture_output=True)

    done = run("--model", "instruct", lines="One\r\n\r\n//two\r\n")
    session = sessions.resume(done.stderr.split()[-1])
    assert (done.returncode, session.model, session.info().turns) == (0, "instruct", 2)
    assert "### Instruction:\n/two\n" in session.text()
    refused = run("--model", "other")
    assert refused.returncode == 1
    assert refused.stderr == "Error: No such model. This server has: base, instruct.\n"
