"""Messages as tokens, by a model's own Jinja template."""

import contextlib
import uuid
from collections.abc import Iterable
from functools import cached_property

from lwt_server.errors import ApiError
from lwt_server.text.template_sandbox import RenderError, Sandbox
from lwt_server.text.vocabulary import Vocabulary

Message = tuple[str, str]
"""A role and its text."""

_ROLES = {"developer": "system", "function": "tool"}
# Stands in for the turns of a session, whose log holds tokens and no messages.
_EARLIER_REPLY = uuid.uuid4().hex
_EARLIER_TURN = [("user", "Hello"), ("assistant", _EARLIER_REPLY)]

_sandbox = Sandbox()


class ChatTemplate:
    def __init__(self, source: str, named_tokens: dict[str, str], vocabulary: Vocabulary) -> None:
        self.source, self._named_tokens, self._vocabulary = source, named_tokens, vocabulary

    def encode(self, messages: list[Message], is_first: bool) -> list[int]:
        """Up to the start of the next reply. Unless they come first, from the end of the last."""
        if is_first:
            return self._vocabulary.encode_escaped(self._render(messages), continues=False)
        text = self._render(_EARLIER_TURN + messages)
        if _EARLIER_REPLY in text:
            text = text.rpartition(_EARLIER_REPLY)[2]
        else:
            # A template that forgets earlier turns would begin anew, which a session cannot.
            text = text.removeprefix(self._named_tokens.get("bos_token", ""))
        return self._vocabulary.encode_escaped(text, continues=True)

    @cached_property
    def reply_padding(self) -> bytes:
        """A space that it puts before each reply, but leaves the model to write before the next."""
        with contextlib.suppress(ApiError):
            padded = f"{self._render(_EARLIER_TURN[:1])} {_EARLIER_REPLY}"
            if self._render([*_EARLIER_TURN, ("user", "Go on")]).startswith(padded):
                return b" "
        return b""

    def _render(self, messages: Iterable[Message]) -> str:
        escaped = [
            {"role": _ROLES.get(role, role), "content": self._vocabulary.escape(text)}
            for role, text in messages
        ]
        asked = {"messages": escaped, "add_generation_prompt": True}
        try:
            return _sandbox.render(
                self.source, self._named_tokens | asked | {"tools": None, "documents": None}
            )
        except RenderError as error:
            cause = str(error)[:500].rstrip(".").encode(errors="replace").decode()
            message = f"This model's chat template cannot render these messages: {cause}."
            raise ApiError(400, message, "messages", "chat_template_error") from None
