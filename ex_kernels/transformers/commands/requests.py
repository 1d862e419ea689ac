"""Checks the fields of a request before transformers' handlers, which trust them, or the model see any."""

from __future__ import annotations

import inspect
import reprlib
from typing import Any

from ex_kernels.transformers.commands.settings import Settings

SAMPLING_EXTRAS = ("top_k", "repetition_penalty")  # beyond the OpenAI API
_MOST_STOPS, _LONGEST_STOP = 16, 256
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
# To ignore one of these would give an answer to another question. Each has the value that asks for nothing.
_UNSUPPORTED = {
    "n": 1, "best_of": 1, "echo": False, "suffix": "", "logprobs": False, "logit_bias": {}, "background": False,
    "previous_response_id": None, "conversation": None, "generation_config": None,
}  # fmt: skip


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def _wrong(name: str, value: object, needs: str) -> Refusal:
    return Refusal(f"{name} is {reprlib.repr(value)}, but needs {needs}")


def _number(body: dict[str, Any], name: str, least: float, most: float, whole: bool = False) -> Any:
    value = body.get(name)
    if value is not None and not (type(value) in ((int,) if whole else (int, float)) and least <= value <= most):
        raise _wrong(name, value, f"a {'whole ' * whole}number from {least} to {most}")
    return value


def check_fields(body: dict[str, Any], model_name: str) -> None:
    if (model := body.get("model")) not in (None, model_name):
        raise Refusal(f"model is {reprlib.repr(model)}, but this server has only {model_name!r}", 404)
    for name, idle in _UNSUPPORTED.items():
        if body.get(name) not in (None, idle):
            raise Refusal(f"{name} is set, which this server does not support")
    for name, kind, needs in (
        ("stream", bool, "true or false"),
        ("parallel_tool_calls", bool, "true or false"),
        ("stream_options", dict, "an object"),
        ("chat_template_kwargs", dict, "an object"),
        ("instructions", str, "a string"),
        ("reasoning_effort", str, "a string"),
        ("tools", list, "a list of objects"),
    ):
        if body.get(name) is not None and not isinstance(body[name], kind):
            raise _wrong(name, body[name], needs)
    if not all(isinstance(tool, dict) for tool in body.get("tools") or ()):
        raise _wrong("tools", body["tools"], "a list of objects")


def check_messages(messages: Any) -> None:
    """Only text gets through, so nothing is ever fetched."""
    if not isinstance(messages, list) or not messages:
        raise _wrong("messages", messages, "a list of at least one message")
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        if not isinstance(message, dict):
            raise _wrong(name, message, "an object")
        if message.get("role") not in _ROLES:
            raise _wrong(f"{name}.role", message.get("role"), f"one of {', '.join(_ROLES)}")
        content = message.get("content")
        if isinstance(content, str) or (content is None and message["role"] == "assistant"):
            continue
        if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
            raise _wrong(f"{name}.content", content, "a string or a list of parts")
        for part in content:
            if part.get("type") not in _TEXT_PARTS:
                raise Refusal(f"{name} has a part of type {reprlib.repr(part.get('type'))}, but only text is served")
            if not isinstance(part.get("text"), str):
                raise _wrong(f"a text of {name}", part.get("text"), "a string")


def read_text(body: dict[str, Any], name: str) -> str:
    if not isinstance(text := body.get(name), str):
        raise _wrong(name, text, "a string")
    return text


def read_template_variables(body: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """They share a namespace with the method's own arguments, one of which would replace the template."""
    variables = body.get("chat_template_kwargs") or {}
    reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}
    if taken := sorted(variables.keys() & reserved - {"documents"}):
        raise Refusal(f"chat_template_kwargs has {taken[0]}, but may hold only variables of the template")
    effort = body.get("reasoning_effort")
    return ({"reasoning_effort": effort} if effort else {}) | variables


def read_stops(body: dict[str, Any]) -> list[str]:
    given = body.get("stop")
    stops = [] if given is None else given if isinstance(given, list) else [given]
    if len(stops) > _MOST_STOPS or not all(isinstance(stop, str) and len(stop) <= _LONGEST_STOP for stop in stops):
        raise _wrong("stop", given, f"at most {_MOST_STOPS} strings of at most {_LONGEST_STOP} characters")
    return [stop for stop in stops if stop]


def read_settings(body: dict[str, Any], prompt: list[int], context_length: int, vocab_size: int) -> Settings:
    if not prompt:
        raise Refusal("the prompt is empty")
    if max(prompt) >= vocab_size:
        raise Refusal(f"the prompt has token {max(prompt)}, but the model has only {vocab_size} tokens")
    names = ("max_completion_tokens", "max_output_tokens", "max_tokens")
    name = next((name for name in names if body.get(name) is not None), names[-1])
    asked, room = _number(body, name, 1, 2**31, whole=True), context_length - len(prompt)
    if (asked or 1) > room:
        answer = f" and {name} is {asked}" if asked else ""
        raise Refusal(f"the prompt has {len(prompt)} tokens{answer}, but the context length is {context_length}")
    top_k = _number(body, "top_k", -1, 2**31, whole=True)
    return Settings(
        asked or room,
        _number(body, "temperature", 0, 2),
        _number(body, "top_p", 0, 1),
        None if top_k is None else min(max(top_k, 0), vocab_size),
        _number(body, "repetition_penalty", 0.1, 10),
        _number(body, "seed", -(2**63), 2**63 - 1, whole=True),
    )
