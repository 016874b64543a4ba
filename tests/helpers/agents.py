"""Chat templates in the three syntaxes of a call, and models that say what they are told to."""

import json

import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from lwt_engine.diagnostics.untrained import save_untrained
from tests.helpers.families import MAMBA

_TEMPLATE = """
{%- if reasoning_effort is defined and reasoning_effort not in ('low', 'xhigh') -%}
  {{ raise_exception('No such effort') }}
{%- endif -%}
{%- if reasoning_effort %}{{ '(' + reasoning_effort + ')' }}{% endif -%}
{%- if motto %}{{ motto }}{% endif -%}
{%- if tools %}{{ '<|turn|>tools\\n' + tools | tojson + '<|over|>' }}{% endif -%}
{%- for m in messages -%}
  {%- if m.role == 'system' and not loop.first %}{{ raise_exception('Too late') }}{% endif -%}
  {{ '<|turn|>' + m.role + ';' }}
  {%- if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif -%}
  {{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}
  {%- if m.tool_calls -%} CALLS {%- endif -%}
  {{ '<|over|>' }}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{ '<|turn|>assistant' + (':' if messages[-1].role == 'tool' else ';') }}
  {%- if enable_thinking %}{{ '<think>' }}{% elif enable_thinking is false -%}
    {{ '<think></think>' }}
  {%- endif -%}
{%- endif -%}"""
_CALLS = {
    "xml": """{%- for call in m.tool_calls -%}
      {{ '<tool_call>\\n<function=' + call.function.name + '>\\n' }}
      {%- for key, value in call.function.arguments | items -%}
        {{ '<parameter=' + key + '>\\n' }}
        {{- (value if value is string else value | tojson) + '\\n</parameter>\\n' }}
      {%- endfor -%}
      {{ '</function>\\n</tool_call>\\n' }}
    {%- endfor -%}""",
    "json": """{%- for call in m.tool_calls -%}
      {{ '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
      {{- call.function.arguments | tojson + '}\\n</tool_call>' }}
    {%- endfor -%}""",
    "python": """{{ '<|tool_call_start|>[' }}{%- for call in m.tool_calls -%}
      {{ call.function.name + '(' }}
      {%- for key, value in call.function.arguments | items -%}
        {{ key + '=' + (value | tojson if value is iterable else value | string) }}
        {{- '' if loop.last else ', ' }}
      {%- endfor -%}
      {{ ')' if loop.last else '), ' }}
    {%- endfor -%}{{ ']<|tool_call_end|>' }}""",
}
TEMPLATES = {syntax: _TEMPLATE.replace("CALLS", calls) for syntax, calls in _CALLS.items()}

END_OF_TURN = "<|over|>"
"""No config names it."""
MARKERS = [
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>",
    "<|tool_call_start|>", "<|tool_call_end|>",
]  # fmt: skip
CALL_OF_WEATHER = {
    "xml": [
        "<tool_call>",
        "\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n",
        "</tool_call>",
    ],
    "json": [
        "<tool_call>",
        '\n{"name": "weather", "arguments": {"city": "Oslo"}}\n',
        "</tool_call>",
    ],
    "python": ["<|tool_call_start|>", "[weather(city='Oslo')]", "<|tool_call_end|>"],
}
_SIZE = 288


def write_scripted(folder, template, scripts=(), markers=MARKERS):
    """Each piece of a script is one token, and is followed by the next. The first is its cue.

    Where a grammar allows several, the earliest script wins.
    """
    alphabet = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({text: i for i, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<|end|>", "<|turn|>", END_OF_TURN, *(m for m in markers if m.startswith("<|"))]
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([marker for marker in markers if marker not in special])
    pieces = [piece for script in scripts for piece in script[1:]]
    new = [piece for piece in pieces if tokenizer.token_to_id(piece) is None]
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in new])

    config = replace(MAMBA, vocab_size=_SIZE, dim=_SIZE, heads=36, tie_word_embeddings=False)
    save_untrained(folder, config)
    head = torch.zeros(_SIZE, _SIZE)
    for rank, script in enumerate(scripts):
        tokens = [tokenizer.encode(piece).ids[-1] for piece in [*script, END_OF_TURN]]
        head[tokens[1:], tokens[:-1]] = 4 - rank / 2
    weights = load_file(folder / "model.safetensors")
    weights["backbone.layers.0.mixer.out_proj.weight"].zero_()
    weights["backbone.norm_f.weight"].fill_(1)
    weights |= {"backbone.embeddings.weight": torch.eye(_SIZE), "lm_head.weight": head}
    save_file(weights, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    return folder


def write_agent(folder, syntax):
    """It reasons and calls `weather`, and answers once it has the result."""
    asking = [";", "<think>", "Hm, ", "ask.", "</think>", "One moment.\n\n"]
    start, _, end = CALL_OF_WEATHER[syntax]
    # The grammar dictates all of the call but these.
    value = {
        "xml": ["\n", "Oslo\n</parameter>\n"],
        "json": ['"', 'Oslo"'],
        "python": ["=", "'Oslo'"],
    }
    scripts = [[*asking, start], [end], [":", "It is ", "mild."], value[syntax], [")", "]"]]
    return write_scripted(folder, TEMPLATES[syntax], scripts)


def tool(name, required=None, **properties):
    required = list(properties) if required is None else required
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": "call_1", "type": "function", "function": function}


WEATHER = tool("weather", city={"type": "string"})
