"""The Alpaca format, without its preamble, as LWT SFT models were trained on it."""

INSTRUCTION = "### Instruction:"
INPUT = "### Input:"
RESPONSE = "### Response:"
HEADERS = (INSTRUCTION, INPUT, RESPONSE)


def render(instruction: str, input_text: str = "") -> str:
    """Wrap an instruction. Line ends and outer blank space, which editors add, are evened out."""
    sections = [f"{INSTRUCTION}\n{_tidy(instruction)}"]
    if input_text := _tidy(input_text):
        sections.append(f"{INPUT}\n{input_text}")
    return "\n\n".join([*sections, f"{RESPONSE}\n"])


def is_rendered(prompt: str) -> bool:
    return prompt.rstrip().endswith(RESPONSE)


def _tidy(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").strip()
