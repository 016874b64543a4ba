"""The Alpaca format, without its preamble, as LWT SFT models were trained on it."""

INSTRUCTION = "### Instruction:"
INPUT = "### Input:"
RESPONSE = "### Response:"
BETWEEN = "\n\n"
"""Between sections, and so between a reply and the next instruction."""

STOPS = [
    blank + header for header in (INSTRUCTION, INPUT, RESPONSE) for blank in ("\n\n", "\n", "")
]
"""A new section ends a reply, and takes the blank line before it along."""


def render(text: str, input_text: str = "") -> str:
    input_text = tidy(input_text)
    return ask([instruction(text), *([f"{INPUT}\n{input_text}"] if input_text else [])])


def instruction(text: str) -> str:
    return f"{INSTRUCTION}\n{tidy(text).lstrip()}"


def ask(sections: list[str]) -> str:
    return BETWEEN.join([*sections, f"{RESPONSE}\n"])


def is_rendered(prompt: str) -> bool:
    return prompt.rstrip().endswith(RESPONSE)


def complete(rendered: str) -> str:
    """End a prompt that the client wrapped itself as the model saw it in training."""
    return tidy(rendered).lstrip() + "\n"


def tidy(text: str) -> str:
    """Undo what editors and shells add: a byte order mark, CRLF and outer blank lines."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").lstrip("\n").rstrip()
