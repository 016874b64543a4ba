"""Fields of vLLM, llama.cpp, SGLang, Ollama and TGI that it would mislead a caller to ignore.

Clients send many of them by default, at values that ask for nothing. Those pass, as do settings
that only tune one of these features, and fields that do not bear on the reply.
"""

from collections.abc import Container, Mapping
from typing import Any

from pydantic.alias_generators import to_camel

from lwt_server.errors import ApiError

_OFF: list[Any] = [False, "", [], {}]  # False equals 0

# Each field's values that ask for nothing.
_UNSUPPORTED: dict[str, list[Any]] = {
    **dict.fromkeys(
        (
            # Which tokens may come.
            "grammar", "guided_grammar", "ebnf", "structural_tag", "allowed_token_ids",
            "bad_words", "banned_strings", "logits_processors", "custom_logit_processor",
            "no_repeat_ngram_size", "stop_regex", "repetition_detection", "n_indent",
            # Samplers.
            "use_beam_search", "mirostat", "mirostat_mode", "dynatemp_range", "dry_multiplier",
            "xtc_probability", "top_a", "watermark",
            # What the model reads.
            "prompt_embeds", "input_ids", "input_prefix", "input_suffix", "suffix", "images",
            "image_data", "documents", "context", "system", "system_prompt", "instructions",
            "template", "chat_template", "continue_final_message", "raw", "truncate",
            "lora", "lora_path", "adapter_id", "session_params", "conversation",
            # What the reply holds.
            "echo", "return_full_text", "include_stop_str_in_output", "no_stop_trim",
            "return_token_ids", "return_tokens", "return_tokens_as_token_ids",
            "return_hidden_states", "logprob_token_ids", "decoder_input_details",
        ),
        _OFF,
    ),
    "typical_p": [0, 1],
    "tfs_z": [0, 1],
    "top_n_sigma": [-1, 0],
    "best_of": [0, 1],
    "num_beams": [0, 1],
    "truncate_prompt_tokens": [-1, 0],
    "prompt_logprobs": [],
    "skip_special_tokens": [True],
    "add_special_tokens": [False],
    "add_generation_prompt": [True],
    "chat_template_kwargs": [{}, {"enable_thinking": False}],
    "modalities": [[], ["text"]],
}  # fmt: skip

_LIMIT = "max_tokens", "max_completion_tokens", "max_output_tokens"
_FORMAT = "response_format", "text", "structured_outputs", "guided_json"
_STATE = "session", "previous_response_id"

# Other servers' names, each with this server's. Clients that serve many send them all together.
_RENAMED: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens", "max_output_tokens"), _LIMIT),
    **dict.fromkeys(("json_schema", "format"), _FORMAT),
    **dict.fromkeys(("session_id", "previous_response_id"), _STATE),
    **dict.fromkeys(
        ("n_probs", "logprobs", "top_logprobs"), ("top_logprobs", "logprobs", "include")
    ),
    "regex": ("guided_regex",),
    "min_new_tokens": ("min_tokens",),
    **dict.fromkeys(("stop_sequences", "stop_sequence", "stop_strings", "stop_words"), ("stop",)),
    "sampling_seed": ("seed",),
}
# JavaScript and Java clients may leave a name in camel case, be it another server's or ours.
_UNSUPPORTED |= {to_camel(name): values for name, values in _UNSUPPORTED.items()}
_RENAMED |= {to_camel(name): ours for name, ours in _RENAMED.items()}
_RENAMED |= {to_camel(name): ours for ours in (_LIMIT, _FORMAT) for name in ours if "_" in name}
_UNLIMITED = [-1, -2]

# Objects in which other servers take what is at the top here.
_WRAPPERS = "options", "parameters", "sampling_params", "extra_body"


def check_foreign(fields: Mapping[str, Any], known: Container[str]) -> None:
    """`fields` has no nulls, and `known` names those that the route reads."""
    for name, value in fields.items():
        if name in known:
            continue
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
            raise _refusal(name, "this route does not support it")
        if name in _RENAMED and value not in _OFF + _UNLIMITED:
            ours = [own for own in _RENAMED[name] if own in known]
            if not any(own in fields for own in ours):
                raise _refusal(name, f"here it is called '{ours[0]}'")
        if name == "do_sample" and value is False and fields.get("temperature") != 0:
            raise _refusal(name, "for a greedy reply, set 'temperature' to 0")
        if name in _WRAPPERS and isinstance(value, dict):
            _check_wrapped(name, value, fields, known)


def _check_wrapped(
    wrapper: str, wrapped: Mapping[str, Any], fields: Mapping[str, Any], known: Container[str]
) -> None:
    given = {k: v for k, v in wrapped.items() if v is not None and k not in _WRAPPERS}
    for name, value in given.items():
        if name in known and value != fields.get(name):
            raise _refusal(wrapper, f"put '{name}' at the top of the body")
    check_foreign(given | {name: fields[name] for name in fields if name in known}, known)


def _refusal(name: str, reason: str) -> ApiError:
    return ApiError(400, f"Invalid '{name}': {reason}.", name, "unsupported_parameter")
