"""The body of a completion."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from lwt_server.limits import MAX_CHOICES
from lwt_server.schema.common import GenerationBody
from lwt_server.schema.fields import Count, Several, Text, TopLogprobs, expecting


class CompletionBody(GenerationBody):
    prompt: Annotated[
        Text | Several[int] | Several[Text] | Several[Several[int]] | None,
        expecting("text, a non-empty list of token ids, or a non-empty list of either"),
    ]
    input: Text = ""
    raw: bool = False
    add_special_tokens: bool = Field(True, exclude=True)
    echo: bool = False
    logprobs: TopLogprobs | None = None
    suffix: Annotated[Literal[""], expecting("none, as this server cannot fill in")] = ""
    best_of: Count = 1

    @field_validator("prompt", mode="before")
    @classmethod
    def _not_too_many(cls, prompt: Any) -> Any:
        if (
            isinstance(prompt, list)
            and len(prompt) > MAX_CHOICES
            and not isinstance(prompt[0], int)
        ):
            raise ValueError(f"a request takes at most {MAX_CHOICES} prompts")
        return prompt

    @field_validator("best_of")
    @classmethod
    def _within_n(cls, count: int, info: ValidationInfo) -> int:
        if count > info.data.get("n", count):
            raise ValueError("more candidates than n are not supported")
        return count

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = "" if self.prompt is None else self.prompt
        is_single = isinstance(prompt, str) or isinstance(prompt[0], int)
        return [prompt] if is_single else prompt
