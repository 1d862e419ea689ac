"""The private names of transformers' server, as `_compat` holds the others. Only `serve` imports this.

Its routes and handlers speak the protocol. We replace the part of a handler that finds a model and runs it, which each
release does in its own way, and pass the rest whichever arguments it names.
"""

from __future__ import annotations

import asyncio
import inspect
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from fastapi import HTTPException
from fastapi.exceptions import RequestValidationError

from ex_kernels.transformers._version import lacks
from ex_kernels.transformers.commands import requests
from ex_kernels.transformers.commands.gate import error_response
from ex_kernels.transformers.commands.requests import Refusal
from ex_kernels.transformers.commands.service import Service
from ex_kernels.transformers.commands.settings import Settings
from ex_kernels.transformers.common import note

try:
    from transformers.cli.serving import utils
    from transformers.cli.serving.chat_completion import ChatCompletionHandler
    from transformers.cli.serving.completion import CompletionHandler
    from transformers.cli.serving.response import ResponseHandler
    from transformers.cli.serving.server import build_server
    from transformers.cli.serving.utils import Modality, _StreamError
    from transformers.generation.continuous_batching.utils import WorkloadHints
except ImportError as error:
    raise lacks(error) from error

# Its other routes load and unload models, or take audio.
_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health")
_OPENING_TOKENS = 64  # more than any template puts before an answer
_READ_HERE = {"max_completion_tokens", "reasoning_effort", "chat_template_kwargs", *requests.SAMPLING_EXTRAS}


def _call(function: Callable[..., Any], **offered: Any) -> Any:
    """With those of the arguments that it names."""
    parameters = inspect.signature(function).parameters
    if unknown := [name for name, given in parameters.items() if name not in offered and given.default is given.empty]:
        raise lacks(ImportError(f"{function.__qualname__} takes {unknown[0]}"))
    return function(**{name: value for name, value in offered.items() if name in parameters})


def batching_manager(model: Any, generation_config: Any, context_length: int) -> tuple[Any, int]:
    """One that is not started yet, and the most tokens that its cache holds for one request."""
    hints = WorkloadHints(max_prompt_length=context_length - 1, max_generated_length=1)
    manager = model.init_continuous_batching(generation_config, workload_hints=hints)
    manager.warmup()
    return manager, manager.batch_processor.cache.max_single_request_tokens


def forget_request(manager: Any, request: str) -> None:
    """A manager drops the handler of a finished request, but not that of a cancelled one."""
    manager.output_router.result_handlers.pop(request, None)


def _detokenizer(tokenizer: Any, queue: asyncio.Queue[Any], parser: Any) -> tuple[Any, Callable[[int], None]]:
    """What puts text, reasoning and tool calls on the queue, and the function that gives it a token."""
    backend = tokenizer.backend_tokenizer
    if hasattr(utils, "Detokenizer"):
        stream = vars(utils)["Detokenizer"](backend, queue, parser)
        return stream, stream.put_token
    manager = SimpleNamespace(cancel_request=lambda _: None)  # the gate cancels
    stream = vars(utils)["CBStreamer"](manager, "", backend, asyncio.get_running_loop(), queue, parser)
    output = SimpleNamespace(generated_tokens=[])

    def put_token(token: int) -> None:
        output.generated_tokens.append(token)
        stream.put(output)

    return stream, put_token


def _parser_config(service: Service, prompt: list[int]) -> SimpleNamespace:
    """The model type picks a parser of reasoning and tool calls, for a tokenizer that brings none."""
    config = SimpleNamespace(model_type=service.model.config.model_type.removesuffix("_text"))  # as it was published
    template = _call(
        utils.get_response_template, processor=service.tokenizer, config=config, model=SimpleNamespace(config=config)
    )
    anchors = (template or {}).get("start_anchor", [])
    ending = service.tokenizer.decode(prompt[-_OPENING_TOKENS:])
    # With another chat template than its family's, the parser would take the whole prompt for a part of the answer.
    fits = any(anchor in ending for anchor in ([anchors] if isinstance(anchors, str) else anchors))
    return config if fits else SimpleNamespace(model_type="")


class _Answer:
    """One request, in the place of a handler's generation manager, or in later releases its engine."""

    def __init__(self, service: Service, prompt: list[int], settings: Settings, stops: list[str]) -> None:
        self.model_id, self.processor = service.name, service.tokenizer
        self.model_config = _parser_config(service, prompt)
        self._service, self._prompt, self._settings, self._stops = service, prompt, settings, stops

    def generate_streaming(self, *_: Any, response_parser: Any = None, **__: Any) -> tuple[asyncio.Queue[Any], Any]:
        queue: asyncio.Queue[Any] = asyncio.Queue()
        stream, put_token = _detokenizer(self.processor, queue, response_parser)

        def end(task: asyncio.Task[Refusal | None]) -> None:
            try:
                failure = "the client hung up" if task.cancelled() else task.result()
                if failure is None:
                    return stream.end()
            except Exception as error:  # as from a tool call that has no name
                failure = f"the answer cannot be parsed: {error!r}"
            queue.put_nowait(_StreamError(re.sub(r'["\\\s]+', " ", str(failure))))  # 5.17 does not escape it

        self._service.start_answer(self._prompt, self._settings, self._stops, put_token).add_done_callback(end)
        return queue, stream

    async def generate_non_streaming(self, *_: Any, **__: Any) -> tuple[str, int, list[int]]:
        tokens: list[int] = []
        task = self._service.start_answer(self._prompt, self._settings, self._stops, tokens.append)
        await asyncio.wait([task])
        if failure := Refusal("the client hung up", 499) if task.cancelled() else task.result():
            raise failure
        return self.processor.decode(tokens, skip_special_tokens=True), len(self._prompt), tokens


class _Handler:
    """Goes before one of transformers' handlers in a subclass."""

    def __init__(self, service: Service) -> None:
        super().__init__(None, None)  # type: ignore[call-arg]
        self._service = service

    def _prompt(self, body: dict[str, Any]) -> list[int]:
        raise NotImplementedError

    def _render(self: Any, messages: Any, body: dict[str, Any]) -> list[int]:
        requests.check_messages(messages)
        tokenizer = self._service.tokenizer
        if not tokenizer.chat_template:
            raise Refusal("the model has no chat template; use /v1/completions")
        # 5.17 takes an empty `tool_calls` for a call, and drops the content.
        messages = [{name: value for name, value in message.items() if value} for message in messages]
        return tokenizer.apply_chat_template(
            self.get_processor_inputs_from_messages(messages, Modality.LLM),
            tools=ResponseHandler._normalize_tools(body.get("tools")),
            add_generation_prompt=True,
            **requests.read_template_variables(body, tokenizer),
        )["input_ids"]

    async def handle_request(self: Any, body: dict[str, Any], request_id: str) -> Any:
        service = self._service
        requests.check_fields(body, service.name)
        body = {name: value for name, value in body.items() if value is not None}
        self._validate_request({name: value for name, value in body.items() if name not in _READ_HERE})
        if body.get("frequency_penalty"):
            note("ex_kernels ignores frequency_penalty; repetition_penalty is the nearest setting.")
        stops = requests.read_stops(body)
        try:
            prompt = await asyncio.to_thread(self._prompt, body)
        except (Refusal, HTTPException):
            raise
        except Exception as error:  # a template may raise anything at messages that it does not expect
            raise Refusal(f"the request does not make a prompt: {type(error).__name__}: {error}") from error
        vocab_size = service.model.config.get_text_config().vocab_size
        settings = requests.read_settings(body, prompt, service.engine.context_length, vocab_size)
        answer, limit = _Answer(service, prompt, settings, stops), {"max_new_tokens": settings.max_new_tokens}
        response = _call(
            self._streaming if body.get("stream") else self._non_streaming,
            request_id=request_id,
            body=body,
            inputs={"input_ids": prompt},
            tools=body.get("tools"),
            stream_options=body.get("stream_options"),
            engine=answer,
            generation_kwargs=limit,
            # What 5.17 takes for the last two:
            gen_manager=answer,
            gen_config=SimpleNamespace(**limit),
            model=SimpleNamespace(config=answer.model_config),
            model_id=service.name,
            processor=service.tokenizer,
        )
        try:
            return response if body.get("stream") else await response
        except (KeyError, TypeError, ValueError) as error:  # as from a tool call that is not JSON
            raise Refusal(f"the answer cannot be parsed: {error!r}", 500) from error


class _Chat(_Handler, ChatCompletionHandler):
    def _prompt(self, body: dict[str, Any]) -> list[int]:
        return self._render(body.get("messages"), body)


class _Completion(_Handler, CompletionHandler):
    def _prompt(self, body: dict[str, Any]) -> list[int]:
        return self._service.tokenizer.encode(requests.read_text(body, "prompt"))


class _Response(_Handler, ResponseHandler):
    def _prompt(self, body: dict[str, Any]) -> list[int]:
        return self._render(self._normalize_input(body), body)


class _OneModel:
    """In the place of the server's model manager and generation state. It has no way to load a model."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def list_models(self) -> list[dict[str, Any]]:
        return [{"id": self._service.name, "object": "model", "created": 0, "owned_by": "ex_kernels"}]

    @property
    def is_dead(self) -> bool:
        return not self._service.is_healthy

    def shutdown(self) -> None:
        """`serve` closes the engine."""

    get_gen_models = list_models  # 5.17 asks for this and the next

    def is_cb_alive(self) -> bool:
        return self._service.is_healthy


def build_app(service: Service) -> Any:
    app = _call(
        build_server,
        model_manager=_OneModel(service),
        generation_state=_OneModel(service),
        chat_handler=_Chat(service),
        completion_handler=_Completion(service),
        response_handler=_Response(service),
        transcription_handler=None,
        systemone_handler=None,
    )
    app.router.routes[:] = [route for route in app.router.routes if getattr(route, "path", None) in _ROUTES]
    malformed = Refusal("the body needs to be a JSON object, with the content type application/json")
    app.add_exception_handler(Refusal, lambda _, refusal: error_response(refusal))
    app.add_exception_handler(RequestValidationError, lambda *_: error_response(malformed))
    return app
