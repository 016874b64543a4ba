"""The tokenizer's routes, as lm-evaluation-harness and vLLM's clients expect them."""

from fastapi import APIRouter, Response

from lwt_server.api.events import Json
from lwt_server.api.routing import JsonRoute
from lwt_server.api.transport import json_reply
from lwt_server.catalog.catalog import Catalog
from lwt_server.engine_link.client import EngineClient
from lwt_server.limits import MAX_PROMPT_TOKENS, check_window
from lwt_server.offload import offload
from lwt_server.pipeline.jobs import check_ids
from lwt_server.schema import replies
from lwt_server.schema.tokens import DetokenizeBody, TokenizeBody


def router(catalog: Catalog, engine: EngineClient) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    @routes.post("/tokenize", responses={200: {"model": replies.Tokens}})
    async def tokenize(body: TokenizeBody) -> Response:
        model = catalog.find(body.model)
        vocabulary, window = model.vocabulary, engine.max_context(model)

        def work() -> Response:
            opening = vocabulary.opening if body.add_special_tokens else []
            tokens = opening + vocabulary.encode(body.prompt, special_tokens=True)
            check_window(len(tokens), window)
            limit = window or MAX_PROMPT_TOKENS
            return json_reply({"tokens": tokens, "count": len(tokens), "max_model_len": limit})

        return await offload(work, len(body.prompt))

    @routes.post("/detokenize", responses={200: {"model": replies.Detokenized}})
    async def detokenize(body: DetokenizeBody) -> Response:
        model = catalog.find(body.model)

        def work() -> Response:
            check_ids(body.tokens, model, "tokens")
            text = model.vocabulary.spell(body.tokens).removeprefix(model.vocabulary.added_space)
            return json_reply({"prompt": text.decode(errors="replace")})

        return await offload(work, len(body.tokens))

    @routes.get("/tokenizer_info", response_model=replies.TokenizerInfo)
    async def tokenizer_info(model: str | None = None) -> Json:
        served = catalog.find(model)
        labels, config = served.vocabulary.labels, served.config
        return {
            "eos_token": served.named_tokens.get("eos_token", labels[config.eos_token_id]),
            "bos_token": served.named_tokens.get("bos_token", labels[config.bos_token_id]),
            "pad_token": served.named_tokens.get("pad_token"),
            "chat_template": served.chat_template and served.chat_template.source,
        }

    return routes
