"""`lwt chat`: a streaming chat on a session."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import openai

from lwt_client.sessions import Session, Sessions

_HELP = """\
/fork [ID]   go on in a copy of this session
/reset       start a new session; this one is kept
/resume ID   go on with another session
/sessions    list them
/quit        or Ctrl-D. Ctrl-C stops a reply. Begin with // to send a leading /."""
_DROPPED = "Stopped. The session does not keep this turn."
_KEPT = "The server had already finished, so the session keeps the whole reply."
_MAX_LISTED_SESSIONS = 20
_RECALLED_TOKENS = 200
# A terminal would obey these.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Chat:
    def __init__(self, sessions: Sessions, model: str | None, fields: dict[str, Any]) -> None:
        self._sessions, self._model, self._fields = sessions, model, fields
        self.session: Session | None = None
        """None until there is something to keep."""

    def take(self, line: str) -> None:
        if not line.startswith("/") or line.startswith("//"):
            return self._reply_to(line.removeprefix("/"))
        commands: dict[str, Callable[[str], None]] = {
            "/fork": self._fork,
            "/reset": self._reset,
            "/resume": self.resume,
            "/sessions": self._list,
        }
        name, _, argument = line.partition(" ")
        commands.get(name.lower(), lambda _: _tell(_HELP))(argument.strip())

    def resume(self, session_id: str) -> None:
        if not session_id:
            return self._list("")
        session = self._sessions.resume(session_id)
        text = session.text(_RECALLED_TOKENS)
        self.session, self._model = session, session.model
        _tell(f"Resumed {session.id}{', which ends:' if text else '.'}\n{text}".rstrip())

    def _reply_to(self, text: str) -> None:
        session = self._current()
        turns = session.info().turns
        try:
            with contextlib.closing(session.stream(text, **self._fields)) as reply:
                _show(reply)
        except KeyboardInterrupt:
            # The server can be ahead of the screen.
            _tell(_KEPT if session.info().turns > turns else _DROPPED, end="")
            raise

    def _current(self) -> Session:
        self.session = self.session or self._sessions.create(model=self._model)
        return self.session

    def _fork(self, session_id: str) -> None:
        parent = self._current()
        self.session = parent.fork(session_id or None)
        _tell(f"Now in {self.session.id}. To go back: /resume {parent.id}")

    def _reset(self, _: str) -> None:
        way_back = f" To go back: /resume {self.session.id}" if self.session else ""
        self.session = None
        _tell(f"Starting afresh.{way_back}")

    def _list(self, _: str) -> None:
        newest = islice(self._sessions, _MAX_LISTED_SESSIONS)
        lines = [f"{info.id}  {info.model}  turns: {info.turns}" for info in newest]
        _tell("\n".join(lines) or "There are no sessions yet.")


def run(url: str, api_key: str, session_id: str | None, model: str | None, **fields: Any) -> None:
    """Replies go to standard output and all else to standard error, so that it can be piped."""
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        import readline  # gives `input` line editing and history

        # Python turns this off, which makes each pasted line a turn or a command.
        readline.parse_and_bind("set enable-bracketed-paste on")
    root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    try:
        # Always with a key, or the SDK would send the one for OpenAI from the environment.
        client = openai.OpenAI(base_url=f"{root}/v1", api_key=api_key.strip() or "none")
        served = client.models.retrieve(model) if model else client.models.list().data[0]
        chat = Chat(Sessions(client), served.id, fields)
        if session_id:
            chat.resume(session_id)
    except Exception as error:
        raise SystemExit(_explain(error, root)) from None
    if is_interactive:
        _tell(f"Chatting with {(chat.session and chat.session.model) or served.id}. Try /help.")
    with contextlib.suppress(EOFError):
        while True:
            try:
                line = _read("> " if is_interactive else "").strip().removeprefix("\ufeff")
                if line.lower() in ("/quit", "/exit"):
                    break
                if line:
                    chat.take(line)
            except KeyboardInterrupt:
                _tell("")
                if not is_interactive:
                    raise
            except (openai.APIError, ValueError) as error:
                if not is_interactive:
                    raise SystemExit(_explain(error, root)) from None
                _tell(_explain(error, root))
    if chat.session:
        _tell(f"\nTo go on later: lwt chat {chat.session.id}")


def _read(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    # `input` would put the prompt among the replies.
    _tell(prompt, end="")
    return input()


def _show(reply: Iterator[str]) -> None:
    try:
        for piece in reply:
            print(_printable(piece), end="", flush=True)
    finally:
        print(flush=True)


def _explain(error: Exception, url: str) -> str:
    match error:
        case openai.APIConnectionError():
            message = f"No server answers at {url}. Start one with `lwt serve`, or pass --url."
        case openai.AuthenticationError():
            message = "The API key is missing or wrong. Set LWT_API_KEY, or pass --api-key."
        case openai.APIError(body={"message": str(message)}):
            pass
        case _:
            message = str(error)
    return _printable(f"Error: {message}")


def _printable(text: str) -> str:
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def _tell(text: str, end: str = "\n") -> None:
    print(_printable(text), end=end, file=sys.stderr, flush=True)
