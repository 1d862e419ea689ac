"""`python -m ex_kernels serve`: transformers' OpenAI-compatible server, holding our model."""

from __future__ import annotations

import argparse
import importlib.util
import ipaddress
import os
import socket
from contextlib import closing
from typing import Any

from ex_kernels._model_options import API_KEY_VARIABLE
from ex_kernels.transformers import _compat
from ex_kernels.transformers.commands.opening import context_length, open_model, open_tokenizer, say
from ex_kernels.transformers.commands.turns import Turns
from ex_kernels.transformers.common import NAME

_PACKAGES = ("fastapi", "uvicorn", "openai")
_SHUTDOWN_SECONDS = 5  # for the answers under way


def _api_key(options: argparse.Namespace) -> str | None:
    key = os.environ.get(API_KEY_VARIABLE) if options.api_key is None else options.api_key
    if key is not None and (not key or key != key.strip()):  # as from an unset variable in a script
        raise ValueError(f"the key in --api-key or {API_KEY_VARIABLE} is empty, or has a space at an end")
    return key


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(f"cannot listen on {host} at port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token must not wait for the next
    return listener


def _engine(model: Any, options: argparse.Namespace) -> Any:
    from ex_kernels.transformers.commands.batches import Batches

    length = context_length(model, options.context_length)
    if options.no_batching:
        return Turns(model, length)
    if _compat.attention_implementation(model.config.get_text_config()) != NAME:
        say("Requests take turns, because the model's attention is not ours.")
        return Turns(model, length)
    engine = Batches(model, length)
    if engine.context_length < length:
        remedy = "For more, lower --expert-memory or pass --cache-dtype fp8."
        say(f"The free memory holds a context of {engine.context_length} tokens, not {length}. {remedy}")
    return engine


def run(options: argparse.Namespace) -> None:
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise ImportError(f"the server needs the `serve` extra: pip install {' '.join(missing)}")
    import uvicorn

    from ex_kernels.transformers._compat_server import build_app
    from ex_kernels.transformers.commands.gate import Gate
    from ex_kernels.transformers.commands.service import Service

    key = _api_key(options)
    with _listen(options.host, options.port) as listener:  # a taken port fails before the load, not after it
        host, port, *_ = listener.getsockname()
        tokenizer, model = open_tokenizer(options), open_model(options)
        with closing(_engine(model, options)) as engine:
            service = Service(options.name or options.model, model, tokenizer, engine)
            app = Gate(build_app(service), key, options.max_request_bytes)
            if key is None and not ipaddress.ip_address(host).is_loopback:
                say("There is no API key, so anyone who can reach this port can use the model.")
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
            say(f"Serving {service.name} at {url}, with a context length of {engine.context_length}.")
            config = uvicorn.Config(app, ws="none", timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
            uvicorn.Server(config).run([listener])
