"""Decides what the reply to a conversation may hold: reasoning, calls, a constrained answer."""

from dataclasses import replace

from msgspec.structs import replace as replace_struct

from lwt_server.catalog.catalog import ServedModel
from lwt_server.errors import ApiError
from lwt_server.generation.job import Job
from lwt_server.generation.parameters import arguments_schema
from lwt_server.generation.reply_parser import ReplyRules
from lwt_server.pipeline.conversation import messages_of
from lwt_server.pipeline.reply_grammar import reply_grammar
from lwt_server.schema.messages import ChatBody, ConversationBody, ResponseBody
from lwt_server.schema.tools import function_of
from lwt_server.text.reply_format import BARE_CALL, ReplyFormat

# Enough for a marker spelled byte by byte, and the blanks after it.
_TAIL_TOKENS = 32


def hides_tools(body: ConversationBody, model: ServedModel) -> bool:
    """Whether the model is not shown some of the request's tools."""
    shown = body.functions_listed if _format_of(model).calls else []
    return len(shown) < len(body.tools)


def with_rules(job: Job, body: ChatBody | ResponseBody) -> Job:
    """With a parser and a grammar for reasoning and calls, where the reply can have any."""
    (prompt,) = job.prompts
    rules = _rules(prompt.tokens, body, job.model)
    calls = _format_of(job.model).calls
    if calls and body.tools and body.tool_choice == "none":
        # The tools stay in the prompt, and so in the cache.
        token = job.model.vocabulary.markers.get(calls.markers.start)
        bias = prompt.sampling.logit_bias | ({} if token is None else {token: -100.0})
        prompt = replace(prompt, sampling=replace_struct(prompt.sampling, logit_bias=bias))
    if rules.reasoning or rules.calls:
        prompt = replace(prompt, rules=rules)
    job = replace(job, prompts=[prompt])
    if not rules.calls:
        is_bound = rules.reasoning and job.grammar
        return replace(job, grammar=reply_grammar(rules, job.grammar)) if is_bound else job
    if body.ignore_eos or body.min_tokens:
        message = "Invalid 'tools': they cannot go with ignore_eos or min_tokens."
        raise ApiError(400, message, "tools")
    is_parallel = body.parallel_tool_calls and isinstance(body.tool_choice, str)
    strict = {function["name"] for function in body.functions_listed if function.get("strict")}
    answer = None if body.must_call else job.grammar
    grammar = reply_grammar(rules, answer, body.must_call, is_parallel, strict)
    return replace(job, grammar=grammar, grammar_param="tools")


def _format_of(model: ServedModel) -> ReplyFormat:
    return model.chat_template.reply_format if model.chat_template else ReplyFormat()


def _rules(tokens: list[int], body: ChatBody | ResponseBody, model: ServedModel) -> ReplyRules:
    reasoning, calls = _format_of(model)
    tail = model.vocabulary.spell(tokens[-_TAIL_TOKENS:]).decode(errors="replace").rstrip()
    is_open = reasoning is not None and tail.endswith(reasoning.start)
    if reasoning and body.continue_final_message:
        # The message may stop in the middle of its reasoning.
        is_open |= reasoning.start in messages_of(body)[-1].content.rpartition(reasoning.end)[2]
    if reasoning and not is_open and (tail.endswith(reasoning.end) or body.continue_final_message):
        reasoning = None
    functions = [] if body.tool_choice == "none" else body.functions_listed
    if isinstance(body.tool_choice, dict):
        name = function_of(body.tool_choice)["name"]
        functions = [function for function in functions if function["name"] == name]
    calls = (calls or BARE_CALL) if body.must_call else calls
    return ReplyRules(
        reasoning=reasoning,
        starts_in_reasoning=is_open,
        calls=calls if functions else None,
        schemas={function["name"]: arguments_schema(function) for function in functions},
        calls_after_text=not body.must_call and body.constraint is None,
        marker_tokens=model.vocabulary.markers,
    )
