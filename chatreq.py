"""chatreq: a client for /chat/completions, on OpenAI and compatible servers, using only the standard library.

    from chatreq import ChatParameters, Client, Message

    params = ChatParameters("some-model", [Message.user("Name a bird.")]).temperature(0.2)
    print(Client().complete(params).text)  # Client() reads OPENAI_BASE_URL and OPENAI_API_KEY.

The protocol is one POST that holds the complete conversation:

    {"model": "some-model", "messages": [{"role": "user", "content": "Name a bird."}]}

The response is one JSON object:

    {"choices": [{"message": {"role": "assistant", "content": "A heron."}, "finish_reason": "stop"}]}

With "stream": true, it is a series of server-sent events (SSE). Each holds a chunk, whose delta extends the message:

    data: {"choices": [{"delta": {"content": "A"}}]}

    data: {"choices": [{"delta": {"content": " heron."}, "finish_reason": "stop"}]}

    data: [DONE]

A call flows one way:

    ChatParameters.build() -> RequestBody -> JSON bytes -> urllib Request -> response
        JSON body:  _decode_json()                                                 -> _parse_completion() -> Completion
        SSE body:   _parse_events() -> _ChunkAccumulator.add_chunk(), for each one -> _parse_completion() -> Completion

The file has three parts, and each section starts with "# ---".

    1. Protocol. It can be read without the other parts.
       Errors; Messages; Request; Client; Server-sent events; Streaming; Completion
    2. Compatibility and transport.
       Deserialization; Response normalization; Retries; Redaction; Error construction; URLs and proxies;
       Connection pool
    3. Extras, which can be deleted.
       Attachments; Offline client; JSON Schema; Tools; Command line

The module connects only to the client's base URL or the system's proxy. It reads attached files, the system's CA
certificates, and the OPENAI_* and proxy environment variables. It writes only the command line's -c FILE and FILE.lock.
The logger "chatreq" has retries at INFO, and requests and responses at DEBUG.

Copyright (c) 2027 the chatreq authors. Released under the MIT licence. SPDX-License-Identifier: MIT
"""

import base64
import copy
import dataclasses
import functools
import http.client
import io
import itertools
import json
import math
import os
import random
import re
import socket
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPConnection, HTTPException, HTTPMessage, HTTPResponse, IncompleteRead
from ipaddress import ip_address, ip_network
from typing import Any, NamedTuple, NoReturn, Protocol, Self
from urllib.parse import parse_qs, quote, urlencode, urlsplit
from urllib.request import BaseHandler, OpenerDirector, ProxyHandler, Request, getproxies, proxy_bypass
lazy import logging  # A lazy import runs on first use, which shortens the start-up of a plain call.

with suppress(ImportError):  # Some builds have no ssl module. A lazy import would make help(chatreq) fail on them.
    import ssl

__version__ = "0.3.0"
__all__ = [
    "ChatError",
    "APIError",
    "TransportError",
    "OutputError",
    "Message",
    "RequestBody",
    "ChatParameters",
    "Client",
    "Stream",
    "Chunk",
    "Completion",
    "ToolCall",
]

# These are not `type` statements, which would show the private names in public signatures.
_JsonDict = dict[str, Any]
_JsonMapping = Mapping[str, Any]
_JsonMappings = Sequence[_JsonMapping]
_StringMapping = Mapping[str, str]

_NUMBER = (int, float)
_ARRAY = (list, tuple)

# ================================================== Part 1. Protocol ==================================================

# --- Errors


class ChatError(Exception):
    """A failure that is not the caller's mistake; those raise TypeError or ValueError.

    `partial` is the Completion received so far, if any. run_tools() also sets `params`, the conversation so far.
    """

    partial: Completion | None = None
    params: ChatParameters | None = None
    _is_retryable = False


class APIError(ChatError):
    """The server reported an error, or sent data that is not a completion.

    `status` and `headers` are those of the response. `body` is its decoded JSON, or else its text.
    """

    def __init__(self, message: str, status: int = 0, body: Any = None, headers: Any = None):
        super().__init__(message)
        self.status = status
        self.body = body
        self.headers = headers or {}


class TransportError(ChatError):
    """No complete response arrived: a connection or TLS failure, a timeout, truncation, or a size limit."""


class OutputError(ChatError):
    """The model's output does not match the request."""

    def __init__(self, message: str, partial: Completion | None = None):
        super().__init__(message)
        self.partial = partial


# The code that raises the next three does not know the URL or the credentials. _Diagnostics makes the public error.


class _InvalidResponseError(ValueError):
    """The response reports an error or is not a completion. Becomes an APIError."""


class _IncompleteResponseError(Exception):
    """The response is missing, truncated or over a size limit. Becomes a TransportError."""


class _ConnectError(_IncompleteResponseError):
    """The connection failed before the server could process the request, so sending it again is safe."""


_TRANSPORT_ERRORS = (_IncompleteResponseError, OSError, HTTPException)
_READ_ERRORS = (*_TRANSPORT_ERRORS, ValueError, RecursionError)  # The json and base64 modules raise the last two.


def _require_type(name: str, value: object, expected_type: Any, description: str) -> None:
    """Raise TypeError unless `value` is an instance of `expected_type`. As in JSON, a bool is not a number."""
    if not isinstance(value, expected_type) or (type(value) is bool and expected_type is not bool):
        raise TypeError(f"{name} must be {description}, got {value!r:.80}")


def _require_range(name: str, value: float, minimum: float, maximum: float = math.inf, hint: str = "") -> None:
    if not minimum <= value <= maximum:
        allowed = f"at least {minimum}" if maximum == math.inf else f"between {minimum} and {maximum}"
        raise ValueError(f"{name} must be {allowed}, got {value}{hint}")


# --- Messages

_MAX_DEPTH = 100
_encode_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def _reject_mutation(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("messages and requests are read-only; modify a copy")


class _FrozenDict(_JsonDict):
    """An immutable dict, which requests can share. Unlike a frozendict, it passes isinstance(value, dict)."""

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _reject_mutation

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> Any:
        return type(self), (dict(self),)


class _FrozenList(list[Any]):
    """An immutable list. Unlike a tuple, it can be compared and concatenated with other lists."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _reject_mutation
    append = clear = extend = insert = pop = remove = reverse = sort = _reject_mutation

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> Any:
        return type(self), (list(self),)


def _freeze_json(name: str, value: Any, depth: int = 0) -> Any:
    """Return an immutable copy of the JSON value of the field `name`. Raise TypeError or ValueError if not JSON."""
    if value is None or isinstance(value, (str, int, _FrozenDict, _FrozenList)):
        return value
    if depth > _MAX_DEPTH:
        raise ValueError(f"{name} contains itself, or is nested more than {_MAX_DEPTH} levels deep")
    if isinstance(value, _ARRAY):
        return _FrozenList(_freeze_json(name, item, depth + 1) for item in value)
    if isinstance(value, Mapping):
        for key in value:
            _require_type(name, key, str, "JSON, with string keys")
        return _FrozenDict({key: _freeze_json(name, item, depth + 1) for key, item in value.items()})
    _require_type(name, value, float, "JSON")
    if not math.isfinite(value):
        raise ValueError(f"{name} must contain only finite numbers, got {value}")
    return value


class Message(_FrozenDict):
    """One message of a conversation, as a read-only dict. A plain dict with a "role" works wherever a Message does."""

    def __init__(self, items: Any = (), /, **fields: Any):
        super().__init__(_freeze_json("messages", dict(items, **fields)))
        _require_type('"role" in messages', self.get("role"), str, "a string")
        content = self.get("content", "")
        if content is not None or self["role"] in ("system", "developer", "user"):
            _require_type('"content" in messages', content, (str, list), "a string or a list of content parts")

    @classmethod
    def system(cls, text: str) -> Self:
        """Create a system message, which holds instructions for the model."""
        return cls(role="system", content=text)

    @classmethod
    def developer(cls, text: str) -> Self:
        """Create a developer message, which replaces the system message on OpenAI's newer models."""
        return cls(role="developer", content=text)

    @classmethod
    def user(cls, text: str, *parts: _JsonMapping) -> Self:
        """Create a user message from `text` and any further content `parts`, such as the results of attach().

        If every part is plain text, the content is one string, because some servers ignore a list of parts.
        """
        _require_type("text", text, str, "a string, before any content parts")
        return cls(role="user", content=_build_content(text, parts))

    @classmethod
    def assistant(cls, text: str) -> Self:
        """Create an assistant message. To append the model's actual response, use Completion.message."""
        return cls(role="assistant", content=text)

    @classmethod
    def tool(cls, call_id: str, result: object) -> Self:
        """Create the result message for the tool call `call_id`. A `result` that is not a str is sent as JSON."""
        _require_type("call_id", call_id, str, "a string")
        if not isinstance(result, str):
            result = json.dumps(result, ensure_ascii=False, allow_nan=False)
        return cls(role="tool", tool_call_id=call_id, content=result)

    @functools.cached_property
    def _json(self) -> bytes:
        """The encoded message. Every turn resends the history, and encoding it again would dominate the call."""
        return _encode_json(self).encode()


class _History(_FrozenList):
    """A list of validated Messages. Its type spares each turn from validating the history again."""


def _coerce_message(value: _JsonMapping) -> Message:
    if isinstance(value, Message):
        return value
    _require_type("each item of messages, or argument of append(),", value, Mapping, "a dict, like Message.user(text)")
    return Message(value)


def _build_content(text: str, parts: _JsonMappings) -> str | _JsonMappings:
    for part in parts:
        _require_type("a content part", part, Mapping, "a dict, such as attach(path)")
    if text:
        parts = [{"type": "text", "text": text}, *parts]
    if all(map(_is_text_part, parts)):
        return "\n\n".join(part["text"] for part in parts)
    return parts


def _is_text_part(value: object) -> bool:
    """Return whether `value` is a text part with no further keys, such as "cache_control"."""
    return isinstance(value, Mapping) and value == {"type": "text", "text": value.get("text")}


# --- Request


_UNKNOWN_FIELD_HINT = "check its spelling, or use extra_body, query_params or Client(timeout=..., headers=...)"
_EXTRA_BODY_HINT = "; use extra_body if your server accepts this value"


def _declare_field(
    description: str, value_type: Any, minimum: float = -math.inf, maximum: float = math.inf, item_type: Any = None
) -> Any:
    """Return a dataclass field with its validator. The range applies to each number, or to the length of a list."""

    def validate_field(name: str, value: Any) -> None:
        _require_type(name, value, value_type, description)
        if isinstance(value, _NUMBER):
            _require_range(name, value, minimum, maximum, _EXTRA_BODY_HINT)
        elif isinstance(value, _ARRAY):
            _require_range(f"the length of {name}", len(value), minimum, maximum, _EXTRA_BODY_HINT)
        if item_type:
            for item in value.values() if value_type is Mapping else value:
                _require_type(name, item, item_type, description)
                if item_type is _NUMBER:
                    _require_range(name, item, minimum, maximum, _EXTRA_BODY_HINT)

    return dataclasses.field(default=None, metadata={"validator": validate_field})


@dataclass(frozen=True, repr=False)
class RequestBody:
    """A complete request, validated and deeply immutable. None means unset. ChatParameters documents each field."""

    model: str = _declare_field("a string", str)
    messages: _JsonMappings = _declare_field("a list of messages", _ARRAY, 1)
    temperature: float | None = _declare_field("a number", _NUMBER, 0, 2)
    top_p: float | None = _declare_field("a number", _NUMBER, 0, 1)
    frequency_penalty: float | None = _declare_field("a number", _NUMBER, -2, 2)
    presence_penalty: float | None = _declare_field("a number", _NUMBER, -2, 2)
    logit_bias: Mapping[Any, float] | None = _declare_field("a dict of numbers", Mapping, -100, 100, item_type=_NUMBER)
    logprobs: bool | None = _declare_field("a bool", bool)
    top_logprobs: int | None = _declare_field("an integer", int, 0, 20)
    max_tokens: int | None = _declare_field("an integer", int, 1)
    max_completion_tokens: int | None = _declare_field("an integer", int, 1)
    n: int | None = _declare_field("an integer", int, 1)
    seed: int | None = _declare_field("an integer", int)
    stop: str | Sequence[str] | None = _declare_field("a string or a list of them", (str, _ARRAY), 0, 4, item_type=str)
    stream: bool | None = _declare_field("a bool", bool)
    stream_options: _JsonMapping | None = _declare_field("a dict", Mapping)
    response_format: _JsonMapping | None = _declare_field("a dict, such as as_format(cls)", Mapping)
    tools: _JsonMappings | None = _declare_field("a list of dicts, such as as_tool(f)", _ARRAY, item_type=Mapping)
    tool_choice: str | _JsonMapping | None = _declare_field("a string or a dict", (str, Mapping))
    parallel_tool_calls: bool | None = _declare_field("a bool", bool)
    functions: _JsonMappings | None = _declare_field("a list of dicts", _ARRAY, item_type=Mapping)
    function_call: str | _JsonMapping | None = _declare_field("a string or a dict", (str, Mapping))
    reasoning_effort: str | None = _declare_field("a string", str)
    verbosity: str | None = _declare_field("a string", str)
    service_tier: str | None = _declare_field("a string", str)
    modalities: Sequence[str] | None = _declare_field("a list of strings", _ARRAY, item_type=str)
    audio: _JsonMapping | None = _declare_field("a dict", Mapping)
    prediction: _JsonMapping | None = _declare_field("a dict", Mapping)
    web_search_options: _JsonMapping | None = _declare_field("a dict", Mapping)
    store: bool | None = _declare_field("a bool", bool)
    metadata: _StringMapping | None = _declare_field("a dict of strings", Mapping, item_type=str)
    user: str | None = _declare_field("a string", str)
    safety_identifier: str | None = _declare_field("a string", str)
    prompt_cache_key: str | None = _declare_field("a string", str)
    extra_body: _JsonMapping | None = _declare_field("a dict", Mapping)
    query_params: _StringMapping | None = _declare_field("a dict of strings", Mapping, item_type=str)

    def __post_init__(self) -> None:
        fields = _validate_fields(vars(self))
        for name, value in fields.items():
            object.__setattr__(self, name, value)  # Replace the caller's value with its immutable copy.
        for name, requirement in _find_unmet_requirements(_merge_extra_body(fields)).items():
            if name not in fields.get("extra_body", {}):
                raise ValueError(f"{name} requires {requirement}")

    def to_dict(self) -> _JsonDict:
        """Return the JSON body as plain dicts and lists, with extra_body merged in and without query_params."""
        return json.loads(_encode_json(self._payload))  # type: ignore[no-any-return]

    @classmethod
    def from_dict(cls, body: _JsonMapping) -> Self:
        """Read a JSON body. Unknown keys and invalid values go to extra_body, and null means unset."""
        return cls(**_deserialize_fields(body))

    def __repr__(self) -> str:
        return _format_request("RequestBody", vars(self))

    @property
    def _payload(self) -> _JsonDict:
        """The JSON body, as a new dict of immutable values."""
        return _merge_extra_body(_omit_nulls(vars(self) | {"query_params": None}))

    def _encode_payload(self, stream: bool) -> bytes:
        """Return the bytes to POST. If `stream` is true, they request an SSE response."""
        payload = self._payload
        if stream:
            payload["stream"] = True
        if not payload.get("stream"):
            payload.pop("stream_options", None)
        if payload["messages"] is not self.messages:  # extra_body has replaced them.
            return _encode_json(payload).encode()
        segments = [message._json for message in payload.pop("messages")]
        # The other fields are attached to the first and last segment, so that only the join copies the history.
        segments[0] = f'{_encode_json(payload)[:-1]},"messages":['.encode() + segments[0]
        segments[-1] += b"]}"
        return b",".join(segments)


_VALIDATORS = {field.name: field.metadata["validator"] for field in dataclasses.fields(RequestBody)}


def _validate_fields(fields: _JsonMapping) -> _JsonDict:
    """Validate each field that is not None, and return those fields with immutable values."""
    validated = {}
    for name, value in fields.items():
        if name not in _VALIDATORS:
            raise TypeError(f"{name!r} is not a request field; {_UNKNOWN_FIELD_HINT}")
        if value is None:
            continue
        _VALIDATORS[name](name, value)
        if name == "messages" and type(value) is not _History:
            value = _History(map(_coerce_message, value))
        if name == "logit_bias":  # Token ids are integers, but JSON keys are strings.
            value = {str(token) if type(token) is int else token: bias for token, bias in value.items()}
        validated[name] = _freeze_json(name, value)
    return validated


def _find_unmet_requirements(payload: _JsonMapping) -> dict[str, str]:
    """Check the dependencies between fields. Return a description of each unmet one, by field name."""
    unmet = {}
    if not payload.get("model"):
        unmet["model"] = "a model name; there is no default"
    if "messages" not in payload:
        unmet["messages"] = "at least one message: use .append(Message.user(text)), since .user() adds no message"
    if "top_logprobs" in payload and not payload.get("logprobs"):
        unmet["top_logprobs"] = "logprobs=True"
    modalities = payload.get("modalities")
    if isinstance(modalities, _ARRAY) and "audio" in modalities and "audio" not in payload:
        unmet["modalities"] = 'the audio field, with a voice and a format, if it includes "audio"'
    return unmet


def _merge_extra_body(fields: _JsonMapping) -> _JsonDict:
    payload = dict(fields)
    payload |= payload.pop("extra_body", {})
    return payload


def _omit_nulls(values: _JsonMapping) -> _JsonDict:
    return {key: value for key, value in values.items() if value is not None}


class ChatParameters:
    """An immutable request builder. Each field's method validates its value and returns a copy; None unsets it."""

    __slots__ = ("_fields",)

    def __init__(self, model: str | None = None, messages: _JsonMappings | None = None, **fields: Any):
        """Start a request. Any field can be a keyword argument, as in the official SDK's create(), or be set later."""
        if messages in ([], ()):
            messages = None
        self._fields = _validate_fields({"model": model, "messages": messages, **fields})

    @property
    def history(self) -> Sequence[Message]:
        """The messages, read-only. To trim them, pass messages() a slice that starts at a user message."""
        return self._fields.get("messages") or _History()

    def append(self, *messages: _JsonMapping) -> Self:
        """Return a copy with `messages` added to the conversation."""
        extra_body = self._fields.get("extra_body", {})
        if "messages" in extra_body:  # These would replace the appended ones in the payload.
            return self.messages(extra_body["messages"] or None).append(*messages)
        return self.messages(_History([*self.history, *map(_coerce_message, messages)]) or None)

    def build(self) -> RequestBody:
        """Validate the dependencies between fields, and return the request. A Client also accepts the builder."""
        return RequestBody(**self._fields)

    def to_json(self, indent: int | None = None) -> str:
        """Serialize the request, complete or not, as ASCII JSON.

        The format is the JSON body plus any "query_params" or, if that would lose data, {"chatreq_fields": {...}}.
        """
        document = _merge_extra_body(self._fields)
        if _deserialize_fields(document) != self._fields:  # For example, a valid seed was in extra_body.
            document = {_FIELDS_KEY: self._fields}
        return json.dumps(document, indent=indent)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Load the output of to_json(), or any request body, by the rules of RequestBody.from_dict()."""
        try:
            document = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the saved request is not JSON in UTF-8: {error}") from None
        return cls(**_deserialize_fields(document))

    def __repr__(self) -> str:
        return _format_request("ChatParameters", self._fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChatParameters) and self._fields == other._fields

    def __hash__(self) -> int:
        return hash(_FrozenDict(self._fields))

    # The rest of the class is one method per field.

    def model(self, value: str | None) -> Self:
        """Set the model's name. It is required, and has no default."""
        return _replace_field(self, "model", value)

    def messages(self, value: _JsonMappings | None) -> Self:
        """Replace the conversation with at least one message. To extend it, use append()."""
        return _replace_field(self, "messages", value)

    def temperature(self, value: float | None) -> Self:
        """Set the sampling temperature, in [0, 2]. Higher values make the output more random."""
        return _replace_field(self, "temperature", value)

    def top_p(self, value: float | None) -> Self:
        """Set the probability mass for nucleus sampling, in [0, 1]."""
        return _replace_field(self, "top_p", value)

    def frequency_penalty(self, value: float | None) -> Self:
        """Set the penalty for each previous occurrence of a token, in [-2, 2]."""
        return _replace_field(self, "frequency_penalty", value)

    def presence_penalty(self, value: float | None) -> Self:
        """Set the penalty for a token that has occurred at least once, in [-2, 2]."""
        return _replace_field(self, "presence_penalty", value)

    def logit_bias(self, value: Mapping[Any, float] | None) -> Self:
        """Set a mapping from token id (int or str) to a bias in [-100, 100], which is added to that token's logit."""
        return _replace_field(self, "logit_bias", value)

    def logprobs(self, value: bool | None) -> Self:
        """Set whether the response includes the log probability of each output token."""
        return _replace_field(self, "logprobs", value)

    def top_logprobs(self, value: int | None) -> Self:
        """Set the number of alternatives reported for each token, in [0, 20]. Requires logprobs(True)."""
        return _replace_field(self, "top_logprobs", value)

    def max_tokens(self, value: int | None) -> Self:
        """Set the output token limit, by its older name. Older servers accept only this field."""
        return _replace_field(self, "max_tokens", value)

    def max_completion_tokens(self, value: int | None) -> Self:
        """Set the output token limit, reasoning included. OpenAI's reasoning models accept only this field."""
        return _replace_field(self, "max_completion_tokens", value)

    def n(self, value: int | None) -> Self:
        """Set the number of choices to generate. They are returned in Completion.choices."""
        return _replace_field(self, "n", value)

    def seed(self, value: int | None) -> Self:
        """Set the random seed, for best-effort deterministic sampling."""
        return _replace_field(self, "seed", value)

    def stop(self, value: str | Sequence[str] | None) -> Self:
        """Set one stop sequence, or a list of up to 4. Generation ends before the first match."""
        return _replace_field(self, "stop", value)

    def stream(self, value: bool | None) -> Self:
        """Set whether Client.complete() requests an SSE response. Client.stream() always does."""
        return _replace_field(self, "stream", value)

    def stream_options(self, value: _JsonMapping | None) -> Self:
        """Set options such as {"include_usage": True}. They are sent only with a streaming request."""
        return _replace_field(self, "stream_options", value)

    def response_format(self, value: _JsonMapping | None) -> Self:
        """Set the output format, an object whose "type" is "text", "json_object" or "json_schema"."""
        return _replace_field(self, "response_format", value)

    def tools(self, value: _JsonMappings | None) -> Self:
        """Set the tool definitions, such as {"type": "function", "function": {"name": ..., "parameters": ...}}."""
        return _replace_field(self, "tools", value)

    def tool_choice(self, value: str | _JsonMapping | None) -> Self:
        """Set whether the model calls a tool ("none", "auto" or "required"), or an object that selects one."""
        return _replace_field(self, "tool_choice", value)

    def parallel_tool_calls(self, value: bool | None) -> Self:
        """Set whether one completion may contain several tool calls."""
        return _replace_field(self, "parallel_tool_calls", value)

    def functions(self, value: _JsonMappings | None) -> Self:
        """Set function definitions in the format that preceded tools. A call is in reply.message["function_call"]."""
        return _replace_field(self, "functions", value)

    def function_call(self, value: str | _JsonMapping | None) -> Self:
        """Set the selection among functions(): "none", "auto" or {"name": ...}."""
        return _replace_field(self, "function_call", value)

    def reasoning_effort(self, value: str | None) -> Self:
        """Set how much a reasoning model reasons, such as "low" or "high"."""
        return _replace_field(self, "reasoning_effort", value)

    def verbosity(self, value: str | None) -> Self:
        """Set the level of detail in the output, such as "low" or "high"."""
        return _replace_field(self, "verbosity", value)

    def service_tier(self, value: str | None) -> Self:
        """Set the server's processing tier, such as "flex" or "priority"."""
        return _replace_field(self, "service_tier", value)

    def modalities(self, value: Sequence[str] | None) -> Self:
        """Set the output types, such as ["text", "audio"]. "audio" requires audio()."""
        return _replace_field(self, "modalities", value)

    def audio(self, value: _JsonMapping | None) -> Self:
        """Set the "voice" and "format" of audio output."""
        return _replace_field(self, "audio", value)

    def prediction(self, value: _JsonMapping | None) -> Self:
        """Set the predicted output, as {"type": "content", "content": ...}, to speed up small edits."""
        return _replace_field(self, "prediction", value)

    def web_search_options(self, value: _JsonMapping | None) -> Self:
        """Enable web search with these options. An empty object selects the server's defaults."""
        return _replace_field(self, "web_search_options", value)

    def store(self, value: bool | None) -> Self:
        """Set whether the server stores the completion."""
        return _replace_field(self, "store", value)

    def metadata(self, value: _StringMapping | None) -> Self:
        """Set the tags of a stored completion."""
        return _replace_field(self, "metadata", value)

    def user(self, value: str | None) -> Self:
        """Set the end user's identifier. This adds no message: for that, use append(Message.user(text))."""
        return _replace_field(self, "user", value)

    def safety_identifier(self, value: str | None) -> Self:
        """Set the end user's identifier for the server's abuse detection."""
        return _replace_field(self, "safety_identifier", value)

    def prompt_cache_key(self, value: str | None) -> Self:
        """Set the key that groups requests with a common prefix, for the server's prompt cache."""
        return _replace_field(self, "prompt_cache_key", value)

    def extra_body(self, value: _JsonMapping | None) -> Self:
        """Set keys that are merged last into the body, validated only as JSON. Replaces any previous extra_body."""
        return _replace_field(self, "extra_body", value)

    def query_params(self, value: _StringMapping | None) -> Self:
        """Set query parameters for the URL. They are never part of the body."""
        return _replace_field(self, "query_params", value)


def _replace_field[T: ChatParameters](params: T, name: str, value: object) -> T:
    fields = params._fields | {name: None}
    extra_body = dict(fields.get("extra_body") or {})
    if name in extra_body:  # That key would override the new value.
        del extra_body[name]
        fields["extra_body"] = extra_body or None
    return type(params)(**fields | _validate_fields({name: value}))


# --- Client


class Client:
    """Sends requests to one server, and reuses its connections. It is thread-safe, fork-safe and picklable.

    base_url      defaults to OPENAI_BASE_URL, else OpenAI's URL
    api_key       a string, or a function that is called before each attempt; defaults to OPENAI_API_KEY, but only if
                  base_url has the origin of the default URL
    timeout       the limit, in seconds, on the wait for a complete JSON response or for a stream's next non-empty chunk
    retries       the number of further attempts after a failed connection or the status 408, 409, 429 or 5xx
    headers       further headers for each request
    ssl_context   replaces the default TLS settings and CA certificates

    A pickled client contains its API key. A client with an ssl_context cannot be pickled.
    """

    def __init__(
        self,
        base_url: str | None = None,
        api_key: str | Callable[[], str] | None = None,
        *,
        timeout: float = 600,
        retries: int = 2,
        headers: _StringMapping | None = None,
        ssl_context: "ssl.SSLContext | None" = None,  # noqa: UP037  (Quoted, because ssl may be missing.)
    ):
        _require_type("timeout", timeout, _NUMBER, "a number of seconds")
        _require_range("timeout", timeout, 0.001, 1_000_000)  # Sockets reject very large timeouts.
        _require_type("retries", retries, int, "an integer")
        _require_range("retries", retries, 0)
        self._url = _resolve_url(base_url)  # It ends in /chat/completions.
        if api_key is None:
            api_key = _read_environment(self._url, "OPENAI_API_KEY")
        self._api_key = api_key if callable(api_key) else _validate_header_value("api_key (or OPENAI_API_KEY)", api_key)
        self._headers = _build_headers(self._url, headers or {})
        self._timeout = timeout
        self._retries = retries
        self._opener: OpenerDirector = _Opener(self._url, ssl_context)

    def complete(self, params: ChatParameters | RequestBody) -> Completion:
        """Send a request and return the Completion. Raises ChatError."""
        return self._send_with_retries(params, stream=False).result()  # Stream also reads a JSON response.

    def stream(self, params: ChatParameters | RequestBody) -> Stream:
        """Send a streaming request and return its Stream. Raises ChatError, here or during iteration."""
        return self._send_with_retries(params, stream=True)

    def _send_with_retries(self, params: ChatParameters | RequestBody, stream: bool) -> Stream:
        _require_type(
            "params", params, (ChatParameters, RequestBody), "a ChatParameters(model, messages) or RequestBody"
        )
        body = params.build() if isinstance(params, ChatParameters) else params
        for retry_count in range(self._retries):
            try:
                return self._send_request(body, stream)
            except ChatError as error:
                delay = _calculate_retry_delay(error, retry_count)
                if delay > _MAX_RETRY_DELAY:  # The delay is infinite for a permanent error.
                    raise
                logging.getLogger("chatreq").info(
                    f"retry {retry_count + 1} of {self._retries} in {delay:.1f} s: {error}"
                )
            time.sleep(delay)
        return self._send_request(body, stream)

    def _send_request(self, body: RequestBody, stream: bool) -> Stream:
        """POST `body` once. Return a Stream as soon as the headers of a successful response have arrived."""
        api_key = _validate_header_value("api_key", self._api_key()) if callable(self._api_key) else self._api_key
        headers = {"Content-Type": "application/json"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        url = _add_query_params(self._url, body.query_params or {})
        data = body._encode_payload(stream)
        headers = _select_non_empty(headers | self._headers)  # An empty value removes a header.
        # origin_req_host is only for cookies, and its default costs another parse of the URL.
        request = Request(url, data, headers, method="POST", origin_req_host="")
        diagnostics = _Diagnostics(request, api_key, body.extra_body)
        if diagnostics.is_logging:
            diagnostics.log_line(f"> POST {diagnostics.destination}", data.decode())
        try:
            response = self._opener.open(request, timeout=self._timeout)
            diagnostics.log_line("< HTTP", response.status)
            if response.status >= 300:
                raise diagnostics.make_api_error(response, _read_error_body(response, diagnostics))
        except _IncompleteResponseError as failure:
            raise diagnostics.make_transport_error(failure) from failure.__cause__
        return Stream(response, diagnostics, body.n or 1)

    def close(self) -> None:
        """Close the idle connections. A later call opens a new one."""
        self._opener.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({_strip_query(self._url)!r})"

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("base_url", "api_key", "timeout", "retries", "headers", "ssl_context"):
            raise AttributeError(f"{name} is read-only; create a new Client({name}=...)")
        super().__setattr__(name, value)


# --- Server-sent events

_PADDING = " \t\r\n\xa0\ufeff"  # Whitespace and the byte order mark.
_MAX_EVENT_LINES = 1_000_000  # Short lines use many times their size in memory.
_SIGNIFICANT_LINE = re.compile(f"[{_PADDING}]*+[^:]")  # A line that is neither blank nor a comment.
# A field, such as "data: 1", "X-Id: 1" or a bare "data". JSON, HTML and text such as "Error: 1" do not match.
_FIELD_LINE = re.compile(r"[a-z0-9_]*:|\w+-[\w-]+:|data$")
# llama.cpp sends an "error" field. Other servers append a bare JSON error, whose lines parse as the other fields here.
_ERROR_FIELDS = {"error", '{"error"', '"error"', '"message"'}


_Events = Iterator[tuple[str, str, bool]]  # A class with named fields would cost 3% of a stream's speed.


def _parse_events(lines: Iterable[str]) -> _Events:
    """Group "field: value" lines into events, and yield each as (event_type, data, is_terminated).

    A blank line terminates an event. Comments and unknown fields are ignored, and the type is empty by default.

    The format is https://html.spec.whatwg.org/multipage/server-sent-events.html#event-stream-interpretation. Unlike
    that standard, this parser strips padding from each line, accepts error fields, and yields an unterminated event.
    """
    event_type = ""
    data_lines: list[str] = []
    for line in lines:
        line = line.strip(_PADDING)
        if not line:
            if data_lines:
                yield event_type, "\n".join(data_lines), True
            event_type = ""
            data_lines = []
            continue
        field, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if field == "data":
            data_lines.append(value)
        elif field == "event":
            event_type = value
        elif field in _ERROR_FIELDS:
            event_type = "error"
            data_lines.append(value)
        if len(data_lines) > _MAX_EVENT_LINES:
            raise _IncompleteResponseError(f"an event exceeds the limit of {_MAX_EVENT_LINES:,} lines")
    if data_lines:
        yield event_type, "\n".join(data_lines), False


# --- Streaming

# The strings that arrive in fragments. Any other, such as "role" or "name", is repeated in full.
_TEXT_KEYS = {"content", "refusal", "reasoning", "reasoning_content", "thinking", "text", "summary", "transcript"}
_FRAGMENT_KEYS = _TEXT_KEYS | {"arguments", "input", "data"}
_MAX_CHOICES = 1024
_TOO_MANY_CHOICES = f"the response exceeds the limit of {_MAX_CHOICES:,} choices"


class _Response(Protocol):
    """What a Stream needs from an HTTP response whose headers have arrived."""

    status: int
    headers: HTTPMessage
    body: Any  # A binary file object.

    def pause_timeout(self, reset: bool) -> None:
        """Stop the timeout while the caller's code runs. If `reset` is true, also restore its full duration."""

    def resume_timeout(self) -> None:
        """Continue the timeout, before a read."""

    def release(self) -> None:
        """Return the connection to the pool, after a complete response."""

    def close(self) -> None:
        """Close the connection, unless it was released. This tells the server to stop generating."""


class Chunk(NamedTuple):
    """One event of a stream: the `text` and `reasoning` that it adds to the first choice, and its `raw` JSON."""

    text: str
    reasoning: str
    raw: _JsonDict


_ChunkFields = tuple[str, str, _JsonDict]  # Iterating over the text is 5% faster if it creates no Chunk.


class Stream:
    """A response in progress, from Client.stream().

    close(), leaving a `with` block, or dropping the last reference closes the connection of an unfinished stream.
    """

    def __init__(self, response: Any, diagnostics: Any, choice_count: int):  # Any keeps private names out of help().
        self._response: _Response = response
        self._diagnostics: _Diagnostics = diagnostics
        self._accumulator = _ChunkAccumulator(choice_count)
        # _decode_json() rejects invalid UTF-8 later, so that the events before it are still delivered.
        self._lines = io.TextIOWrapper(response.body, "utf-8", "surrogateescape")
        self._events: _Events | None = None
        self._last_data = ""  # For an APIError to quote.
        self._completion: Completion | None = None
        self._error: ChatError | None = None
        response.pause_timeout(reset=False)

    def __iter__(self) -> Iterator[str]:
        """Yield the text of the first choice as it arrives."""
        return (text for text, _, _ in self._read_chunks() if text)

    def chunks(self) -> Iterator[Chunk]:
        """Yield a Chunk for each event that has choices or usage. A JSON response is one Chunk."""
        return (Chunk(*fields) for fields in self._read_chunks())

    def result(self) -> Completion:
        """Read the remainder and return the Completion. Raises ChatError if the stream failed or was closed early."""
        for _ in self:
            pass
        return self._completion  # type: ignore[return-value]  # Iteration sets it or raises.

    @property
    def partial(self) -> Completion:
        """The Completion received so far."""
        return _parse_partial(self._accumulator, self._response.headers)

    def close(self) -> None:
        """Close the connection, unless the stream has ended. Another thread may call this to interrupt a read."""
        self._record_failure(_IncompleteResponseError("the stream was closed before it was complete"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _read_chunks(self) -> Iterator[_ChunkFields]:
        """Yield the remaining chunks. A failure closes the connection, and is raised again by each later call."""
        while not (self._completion or self._error):
            try:
                chunk = self._read_chunk()
            except _READ_ERRORS as failure:
                self._record_failure(failure)
                failure.__suppress_context__ = True  # The context from http.client may quote a credential.
                raise self._copy_error() from (failure.__cause__ or failure)
            except BaseException:  # KeyboardInterrupt, for example, may have lost an event.
                self.close()
                raise
            if chunk:
                yield chunk
        if self._error:
            raise self._copy_error()

    def _read_chunk(self) -> _ChunkFields | None:
        """Read the next event, or the complete body if it is JSON. Return None if that gives the caller nothing."""
        self._response.resume_timeout()
        if self._events is None:
            # Servers send wrong content types, so the body itself selects the format.
            first_line = next(filter(_SIGNIFICANT_LINE.match, self._lines), "").lstrip(_PADDING)
            if first_line and not _FIELD_LINE.match(first_line):
                return self._read_json_body(first_line)
            self._events = _parse_events(itertools.chain([first_line], self._lines))
        has_done_event = False
        for event_type, data, is_terminated in self._events:
            data = data.strip()
            if self._diagnostics.is_logging:
                self._diagnostics.log_line("< data:", data)
            if data == "[DONE]":
                has_done_event = True
                break
            if data.startswith("{") or not _is_keepalive(event_type, data):
                return self._add_event(event_type, data, is_terminated)
        return self._finish_response(self._accumulator.build_document(has_done_event))

    def _read_json_body(self, first_line: str) -> _ChunkFields | None:
        self._last_data = (first_line + self._lines.read()).strip()
        self._diagnostics.log_line("<", self._last_data)
        document = _decode_json(self._last_data)
        self._accumulator.top_level_fields = document  # For `partial`.
        _reject_reported_error(document)
        return self._finish_response(document)

    def _add_event(self, event_type: str, data: str, is_terminated: bool) -> _ChunkFields | None:
        self._last_data = data
        if event_type == "error":
            raise _InvalidResponseError("the server sent an error event")
        try:
            document = _decode_json(data)
            chunk, has_progress = self._accumulator.add_chunk(document)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as cause:
            # Checking each field first would cost a fifth of the speed. The cause keeps a bug in this file visible.
            if not is_terminated:
                raise _IncompleteResponseError(_TRUNCATED) from cause
            raise _InvalidResponseError(f"invalid event: {cause}") from cause
        if "error" in data:  # This prefilter is much faster than inspecting every chunk.
            _reject_reported_error(document)
        self._response.pause_timeout(has_progress)
        return chunk

    def _finish_response(self, document: _JsonDict) -> _ChunkFields | None:
        """Parse the complete document. Return it as a Chunk, unless the caller has received its text in deltas."""
        completion = _parse_completion(document, self._response.headers)
        self._completion = completion
        self._response.release()
        if self._events and (self._accumulator.text_fragments or not completion.text):
            return None
        return completion.text, completion.reasoning, document

    def _record_failure(self, failure: Exception) -> None:
        """Close the connection and keep the public error for `failure`, unless the stream has already ended."""
        if self._completion or self._error:
            return
        if isinstance(failure, _TRANSPORT_ERRORS):
            self._error = self._diagnostics.make_transport_error(failure)
        else:
            self._error = self._diagnostics.make_api_error(self._response, self._last_data, failure)
        self._response.close()

    def _copy_error(self) -> Any:
        """Return the error to raise. Raising the stored one would create a reference cycle through its traceback."""
        error: Any = copy.copy(self._error)
        partial = self.partial
        if partial.raw or partial.text:
            error.partial = partial
        return error


class _ChunkAccumulator:
    """Merges chunks into the document that a non-streaming request would have returned. It does no I/O."""

    _ends_with_chunk = True  # A last event that is not a chunk may be the server's error, in an unknown format.
    _ends_with_usage = False  # Usage in a last chunk that adds nothing else shows that the stream is complete.

    def __init__(self, expected_choice_count: int):
        self._expected_choice_count = expected_choice_count
        self.top_level_fields: _JsonDict = {}
        self._choices: dict[int, _JsonDict] = defaultdict(dict)
        self.text_fragments: list[str] = []  # Those of the first choice.

    def add_chunk(self, document: _JsonDict) -> tuple[_ChunkFields | None, bool]:
        """Merge one event's JSON. Return its Chunk fields (None if not a chunk), and whether a choice changed."""
        for key, value in document.items():
            if value:  # Top-level fields, such as "id" and "usage", take the last non-empty value.
                self.top_level_fields[key] = value
        choices = document.get("choices")
        self._ends_with_chunk = choices is not None or "usage" in document
        if not self._ends_with_chunk:
            return None, False
        text = ""
        reasoning = ""
        has_progress = False
        for choice in choices or ():
            index = abs(choice.get("index") or 0)  # abs() keeps a negative index from sorting before 0.
            has_progress |= _merge_delta(self._choices[index], choice)
            if len(self._choices) > _MAX_CHOICES:
                raise _IncompleteResponseError(_TOO_MANY_CHOICES)
            delta = choice.get("delta")
            if delta and index == 0:
                text += _extract_text(delta)
                # Most deltas have only a content string or only tool calls, and so have no reasoning.
                if len(delta) > 1 or not (delta.get("content") == text or "tool_calls" in delta):
                    reasoning += _extract_reasoning(delta)
        if text:
            self.text_fragments.append(text)
        self._ends_with_usage = not has_progress and bool(_find_usage(document))
        return (text, reasoning, document), has_progress

    def build_snapshot(self) -> _JsonDict:
        """Return the document so far."""
        if not self._choices:
            return self.top_level_fields
        choices = [_build_choice(self._choices[index]) for index in sorted(self._choices)]
        return self.top_level_fields | {"object": "chat.completion", "choices": choices}

    def build_document(self, has_done_event: bool) -> _JsonDict:
        """Return the document after the last event, or raise if the stream is not complete."""
        document = self.build_snapshot()
        choices = _get_objects(document, "choices")
        finish_reasons = [choice.get("finish_reason") for choice in choices]
        if not has_done_event:
            is_complete: object = choices and all(finish_reasons)
        elif any(finish_reasons) or len(choices) > self._expected_choice_count:
            # If a server increments the index with each chunk, the first choice has one token and no finish reason.
            is_complete = finish_reasons[0]
        else:  # [DONE] alone proves nothing, because gateways also send it after an upstream failure.
            is_complete = not choices or self._ends_with_usage or _has_end_marker(choices[0]["message"])
        if is_complete:
            return document
        if not self._ends_with_chunk:
            raise _InvalidResponseError("the last event is not a chunk")
        raise _IncompleteResponseError(_NO_FINISH_REASON if has_done_event else _TRUNCATED)


def _merge_delta(target: _JsonDict, delta: _JsonDict) -> bool:
    """Merge `delta` into `target`, and return whether that changed a value.

    Objects merge recursively, lists append, fragments concatenate, and any other value replaces the previous one.
    Fragments are collected in a StringIO, because repeated string concatenation takes quadratic time.

    An item of "tool_calls" merges into the earlier item with its "index". So these two items make one call:

        {"index": 0, "id": "c1", "function": {"name": "get_weather", "arguments": '{"city": '}}
        {"index": 0, "function": {"arguments": '"Oslo"}'}}
    """
    has_progress = False
    for key, value in delta.items():
        # An empty value never overwrites. An object in place of text is read as its JSON, so {} is not empty there.
        if not value and (key not in {"content", "text"} or value != {}):
            target.setdefault(key, value)
            continue
        previous = target.get(key)
        if type(value) is dict and key not in {"content", "text", "arguments"}:
            if not previous:
                previous = target[key] = {}
            has_progress |= _merge_delta(previous, value) and key != "usage"  # Token counts are not output.
        elif type(value) is list or type(previous) is _ListAccumulator:
            if type(previous) is not _ListAccumulator:
                previous = target[key] = _ListAccumulator(previous)
            has_progress |= previous.merge_items(key, value)
        elif key in _FRAGMENT_KEYS:
            if not previous:
                previous = target[key] = io.StringIO()
            previous.write(value if type(value) is str else _extract_text(delta, key))
            has_progress = True
        elif not previous or (value != previous and key != "id"):  # Some servers send a new id with each fragment.
            target[key] = value
            has_progress = True
    return has_progress


def _join_fragments(merged: Any) -> Any:
    """Return a target of _merge_delta() as plain JSON."""
    if type(merged) is dict:
        return {key: _join_fragments(value) for key, value in merged.items()}
    if type(merged) is _ListAccumulator:
        return [_join_fragments(item) for item in merged]
    if type(merged) is io.StringIO:
        return merged.getvalue()
    return merged


def _build_choice(merged: _JsonDict) -> Any:
    """Convert a merged choice to the non-streaming format, where its "delta" is its "message"."""
    choice = _join_fragments(merged)
    delta = _get_field(choice, "delta", dict)
    choice.pop("delta", None)
    # Some servers send a message beside the deltas, or instead of them. Non-empty deltas take precedence.
    choice["message"] = delta | _get_field(choice, "message", dict) | _select_non_empty(delta)
    for call in _get_objects(choice["message"], "tool_calls"):
        call.pop("index", None)
    return choice


# --- Completion

# The first alternative is the empty string, for a server that sends no finish reason.
_NORMAL_FINISH_REASONS = re.compile(
    "(?i)|stop(_sequence)?|tool_(calls?|use)|function_call|eos(_token)?|end_turn|completed?"
)


@dataclass(frozen=True)
class ToolCall:
    """The model's request to call the function `name`. Append its result with Message.tool(call.id, result).

    `arguments_json` is the text of the arguments, as in Completion.message.
    """

    id: str
    name: str
    arguments_json: str

    @property
    def arguments(self) -> _JsonDict:
        """The decoded arguments; a custom tool's text is at "input". Raises OutputError if they are invalid JSON."""
        arguments = _try_parse_json(self.arguments_json)
        if not isinstance(arguments, dict) or arguments.keys() == {_INVALID_JSON_KEY}:
            raise OutputError(
                f"the arguments of {self.name} are not a complete JSON object: {self.arguments_json:.200}"
            )
        return arguments

    def __repr__(self) -> str:
        return f"ToolCall({self.id!r}, {self.name!r}, {self.arguments_json!r})"


@dataclass(frozen=True)
class Completion:
    """A parsed response. It describes the first choice; a value that the server did not send is empty.

    text            the model's output
    reasoning       the reasoning that preceded it
    refusal         the model's explanation, if it refused
    finish_reason   why generation ended: "stop", "tool_calls", "length" at the token limit, another value, or None
    cut_short       whether the output may be incomplete: the finish reason is abnormal, or this is a `partial`
    tool_calls      the ToolCalls that need a result
    logprobs        one entry per token
    audio           the decoded audio output
    usage           token counts
    headers         the response headers, with case-insensitive names
    message         the assistant message, ready for ChatParameters.append()
    raw             the complete response, in the non-streaming format
    other_choices   the choices after the first, if n() requested several
    """

    text: str
    reasoning: str
    refusal: str
    finish_reason: str | None
    cut_short: bool
    tool_calls: list[ToolCall]
    logprobs: list[_JsonDict]
    audio: bytes
    usage: _JsonDict
    headers: HTTPMessage = dataclasses.field(compare=False)
    message: Message
    raw: _JsonDict
    other_choices: Sequence[Completion] = ()

    @property
    def choices(self) -> list[Completion]:
        """One Completion per choice, starting with this one."""
        return [self, *self.other_choices]

    def json(self) -> Any:
        """Parse the text as JSON; else what follows `</think>`, or its one JSON code block. Raises OutputError."""
        return _extract_json(self)

    def __repr__(self) -> str:
        return f"Completion(text={self.text!r}, tool_calls={self.tool_calls}, finish_reason={self.finish_reason!r})"

    def __hash__(self) -> int:
        return hash(self.message)


def _parse_completion(document: _JsonDict, headers: HTTPMessage, is_partial: bool = False) -> Completion:
    """Parse a document in the non-streaming format."""
    choices = _get_objects(document, "choices")
    if not choices:
        raise _InvalidResponseError("choices is missing or empty")
    if len(choices) > _MAX_CHOICES:
        raise _IncompleteResponseError(_TOO_MANY_CHOICES)
    choices = sorted(choices, key=lambda choice: abs(_get_field(choice, "index", int)))
    usage = _find_usage(document)
    first, *others = [_parse_choice(choice, document, usage, headers, is_partial) for choice in choices]
    return copy.replace(first, other_choices=tuple(others)) if others else first


def _parse_choice(
    choice: _JsonDict, document: _JsonDict, usage: _JsonDict, headers: HTTPMessage, is_partial: bool
) -> Completion:
    # Some servers send a delta instead of a message, or the "text" of the older /completions endpoint.
    message = (
        _get_field(choice, "message", dict) or _get_field(choice, "delta", dict) or {"content": choice.get("text")}
    )
    logprobs = choice.get("logprobs")  # Some servers send a bare number.
    finish_reason = _find_finish_reason(choice)
    cut_short = is_partial or not _NORMAL_FINISH_REASONS.fullmatch(finish_reason)
    history_message = _normalize_message(message, cut_short)
    return Completion(
        text=_extract_text(message),
        reasoning=_extract_reasoning(message),
        refusal=_get_field(message, "refusal", str),
        finish_reason=finish_reason or None,
        cut_short=cut_short,
        tool_calls=_parse_tool_calls(history_message),
        logprobs=_get_field(logprobs, "content", list) if isinstance(logprobs, dict) else [],
        audio=_decode_audio(message),
        usage=usage,
        headers=headers,
        message=history_message,
        raw=document,
    )


def _parse_tool_calls(message: Message) -> list[ToolCall]:
    calls = []
    for call in _get_objects(message, "tool_calls"):
        custom_tool = _get_field(call, "custom", dict)
        tool = custom_tool or _get_field(call, "function", dict)
        arguments_json = _encode_json(tool) if custom_tool else _extract_text(tool, "arguments")
        calls.append(ToolCall(call.get("id", ""), _get_field(tool, "name", str), arguments_json))
    return _FrozenList(calls)


def _get_field(parent: _JsonMapping, key: str, expected_type: type) -> Any:
    """Return a field of the server's data, or the empty value of `expected_type` if it is missing or empty."""
    value = parent.get(key) or expected_type()
    if not isinstance(value, expected_type):
        raise _InvalidResponseError(f"{key} has type {type(value).__name__}, expected {expected_type.__name__}")
    return value


def _get_objects(parent: _JsonMapping, key: str) -> list[_JsonDict]:
    """Return a field of the server's data that is a list of objects."""
    items: list[_JsonDict] = _get_field(parent, key, list)
    for item in items:
        if not isinstance(item, dict):
            raise _InvalidResponseError(f"an item of {key} has type {type(item).__name__}, expected dict")
    return items


# ======================================== Part 2. Compatibility and transport =========================================

# --- Deserialization

_FIELDS_KEY = "chatreq_fields"  # The only key of a saved request that a plain body cannot represent.


def _deserialize_fields(document: _JsonMapping) -> _JsonDict:
    """Return the valid fields of a request body, with all its other keys in extra_body."""
    _require_type("a request", document, Mapping, "a JSON object")
    if len(document) == 1 and isinstance(document.get(_FIELDS_KEY), Mapping):
        with suppress(TypeError, ValueError):  # Otherwise it is an ordinary unknown key.
            return _validate_fields(document[_FIELDS_KEY])
    extra_body = _omit_nulls(document)
    invalid_names = {"extra_body", *_find_unmet_requirements(extra_body)}  # Some servers have a key "extra_body".
    fields: _JsonDict = {}
    for name in list(extra_body):
        if name not in invalid_names:
            with suppress(TypeError, ValueError):  # An unknown name or an invalid value stays in extra_body.
                fields |= _validate_fields({name: extra_body[name]})
                del extra_body[name]
    return fields | _validate_fields({"extra_body": extra_body or None})


# --- Response normalization

_INVALID_JSON_KEY = "invalid_json"  # Invalid arguments are sent back under this key.
_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_NOT_JSON = sentinel("_NOT_JSON")
_REASONING_KEYS = ("reasoning", "reasoning_content", "reasoning_details", "thinking_blocks")
_CODE_BLOCK_OR_THINK_TAG = r"""(?x)
    (?P<think_tag> <think> )
    | ```+ [ ]* (?: [a-zA-Z]\w* )?                                  # The opening fence, with an optional language.
      (?P<code> (?: "(?:[^"\\\n]+|\\.)*"? | [^"`]+ | `(?!``) )* )   # Backticks in a string do not close the block.
      (?P<closing_fence> `* )
"""
_get_json_decoder = functools.cache(json.JSONDecoder)
_decode_json_prefix = _get_json_decoder().raw_decode  # Per chunk, json.loads() adds two calls and two regex searches.


def _decode_json(text: str) -> _JsonDict:
    """Decode a JSON object from the server, with no surrounding whitespace. Raises ValueError."""
    if not text.isascii():
        text.encode()  # This fails on the surrogates that replaced invalid UTF-8.
    document, end = _decode_json_prefix(text)
    if end < len(text) or not isinstance(document, dict):
        raise _InvalidResponseError("expected one JSON object")
    return document


def _try_parse_json(text: str, parse_float: type = float, strict: bool = False) -> Any:
    """Parse JSON from the model, or return _NOT_JSON. Unless `strict` is true, strings may contain raw newlines."""
    decoder = _get_json_decoder(strict=strict, parse_float=parse_float, parse_constant=int)  # int() rejects NaN.
    try:
        return decoder.decode(text)
    except ValueError, ArithmeticError, RecursionError:
        return _NOT_JSON


def _select_non_empty(parent: _JsonMapping, *keys: str) -> _JsonDict:
    """Return the items for `keys` (by default, all) except empty values and objects with only empty values."""
    selected = {}
    for key in keys or parent:
        value = parent.get(key)
        if value and (type(value) is not dict or _select_non_empty(value)):
            selected[key] = value
    return selected


def _is_keepalive(event_type: str, data: str) -> bool:
    """Return whether an event that is not a JSON object is empty, null, a comment, or of a type such as "ping"."""
    if event_type in ("", "message"):
        return data in ("", "null") or data.startswith(":")
    return event_type != "error"


def _find_finish_reason(choice: _JsonDict) -> Any:
    """Return the finish reason. LiteLLM rewrites a failure to "stop", and keeps the original in another field."""
    reason = _get_field(choice, "finish_reason", str)
    native_reason = _get_field(_get_field(choice, "provider_specific_fields", dict), "native_finish_reason", str)
    if reason == "stop" and not _NORMAL_FINISH_REASONS.fullmatch(native_reason):
        return native_reason
    return reason


def _extract_text(parent: _JsonMapping, key: str = "content", part_type: str = "text") -> str:
    """Return a field as text. An object gives its JSON, and a list gives the text of its parts of `part_type`."""
    value = parent.get(key)
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, list):
        raise _InvalidResponseError(f"{key} has type {type(value).__name__}, expected str")
    parts = _get_objects(parent, key)
    return "".join(_extract_text(part, part_type) for part in parts if part.get("type", "text") == part_type)


def _extract_reasoning(message: _JsonMapping) -> str:
    """Return the reasoning of a message or delta from one field only, since servers repeat it in several."""
    for key in ("reasoning_content", "reasoning"):
        if message.get(key):
            return _extract_text(message, key)
    if message.get("reasoning_details"):
        blocks = _get_objects(message, "reasoning_details")
        return "".join(_extract_text(block, "text") or _extract_text(block, "summary") for block in blocks)
    if type(message.get("content")) is list:
        return _extract_text(message, part_type="thinking")
    return ""


def _decode_audio(message: _JsonDict) -> bytes:
    encoded = _get_field(_get_field(message, "audio", dict), "data", str)
    # Each streamed fragment may have its own padding.
    return b"".join(base64.b64decode(fragment, padded=False) for fragment in encoded.split("="))


def _find_usage(document: _JsonDict) -> Any:
    """Return the usage of a response or chunk. Groq sends it in "x_groq", and Moonshot in a choice."""
    for parent in _list_status_objects(document):
        if parent.get("usage"):
            return _get_field(parent, "usage", dict)
    return {}


def _list_status_objects(document: _JsonDict) -> list[_JsonDict]:
    """Return the objects in which servers report usage and errors."""
    return [document, _get_field(document, "x_groq", dict), *_get_objects(document, "choices")]


def _normalize_message(message: _JsonDict, cut_short: bool) -> Message:
    """Return the assistant message for the history: the keys that servers require, and none that they may reject."""
    fields = _select_non_empty(message, "content", "refusal", "function_call", "extra_content", *_REASONING_KEYS)
    if not isinstance(fields.get("content"), list):
        fields["content"] = _extract_text(message)
    audio = _select_non_empty(_get_field(message, "audio", dict), "id")
    if audio:
        fields["audio"] = audio
    if "function_call" in fields:
        fields["function_call"] = _normalize_function(_get_field(message, "function_call", dict), cut_short)
    calls = _normalize_tool_calls(message, cut_short)
    if calls:
        fields["tool_calls"] = calls
        if not fields["content"]:
            del fields["content"]
        if message.get("reasoning_content") == "":  # DeepSeek requires it beside tool calls, even if it is empty.
            fields["reasoning_content"] = ""
    return Message(role="assistant", **fields)


def _normalize_tool_calls(message: _JsonDict, cut_short: bool) -> list[_JsonDict]:
    """Return the tool calls, each with a unique id, a type, and its arguments as JSON text."""
    calls: dict[str, _JsonDict] = {}
    for call in _get_objects(message, "tool_calls"):
        for tool_type in _select_non_empty(call, "function", "custom"):
            tool = _get_field(call, tool_type, dict)
            if tool_type == "function":
                tool = _normalize_function(tool, cut_short)
            call_id = call.get("id") or None
            if not isinstance(call_id, str) or call_id in calls:
                call_id = f"call_{os.urandom(12).hex()}"
            calls[call_id] = {
                "id": call_id,
                "type": tool_type,
                tool_type: tool,
                **_select_non_empty(call, "extra_content"),
            }
    return list(calls.values())


def _normalize_function(function: _JsonDict, cut_short: bool) -> _JsonDict:
    """Return a function call whose arguments are a valid JSON object. Servers reject a history with anything else."""
    text = function.get("arguments")
    if not isinstance(text, str):
        text = json.dumps(text)
    object_text = _unwrap_arguments(text)
    arguments = _try_parse_json(object_text)
    if not isinstance(arguments, dict) or (cut_short and not arguments):  # It must not run with its defaults.
        text = _encode_json({_INVALID_JSON_KEY: text})
    elif _try_parse_json(text, strict=True) != arguments:
        # Only the strings are encoded again, to escape raw newlines. Encoding a number again could round it.
        text = re.sub(
            rf"({_JSON_STRING})|\s",
            lambda match: _encode_json(_try_parse_json(match[1])) if match[1] else "",
            object_text,
        )
    return {"name": _get_field(function, "name", str), "arguments": text}


def _unwrap_arguments(text: str) -> str:
    """Return the text of arguments that may be empty, encoded twice, preceded by a {} placeholder, or repeated."""
    text = re.sub(r"^\s*\{\s*\}(?=\s*\{)", "", text).strip()
    if text in ("", "null"):
        return "{}"
    with suppress(ValueError, RecursionError):
        first_value, end = _get_json_decoder(strict=False).raw_decode(text)
        if isinstance(first_value, str) and end == len(text):
            return first_value
        if _try_parse_json(text[end:]) == first_value:
            return text[:end]
    return text


class _ListAccumulator(list[_JsonDict]):
    """Merges a list field. In some lists, a new item is only the next fragment of an earlier one."""

    def __init__(self, previous_text: object):
        self._calls_by_index: dict[object, _JsonDict] = {}  # The index None is the latest call.
        if previous_text:  # Content may switch between a string and a list of parts.
            self.append({"type": "text", "text": previous_text})

    def merge_items(self, key: str, deltas: Any) -> bool:
        """Merge the list that one chunk has for `key`, and return whether that changed a value."""
        if type(deltas) is not list:
            deltas = [{"type": "text", "text": deltas}]
        if key not in ("tool_calls", "content", "thinking", "reasoning_details", "thinking_blocks"):
            self.extend(deltas)
            return True
        has_progress = False
        for delta in deltas:
            target = self._select_call(delta) if key == "tool_calls" else self._select_block(delta)
            has_progress |= _merge_delta(target, delta)
        return has_progress

    def _select_call(self, delta: _JsonDict) -> _JsonDict:
        index = delta.get("index")
        call = self._calls_by_index.get(index)
        if call is None or _starts_new_call(call, delta):
            call = {}
            self.append(call)
        self._calls_by_index[index] = self._calls_by_index[None] = call
        return call

    def _select_block(self, delta: _JsonDict) -> _JsonDict:
        block = self[-1] if self else {}
        has_same_position = _select_non_empty(block, "type", "index") == _select_non_empty(delta, "type", "index")
        # A signature is valid only for the text before it, so further text or another signature starts a new block.
        signature = _select_non_empty(block, "signature")
        follows_signature = signature and _select_non_empty(delta, "signature", *_TEXT_KEYS) not in ({}, signature)
        if _TEXT_KEYS.isdisjoint(block) or follows_signature or not has_same_position:
            self.append({})
        return self[-1]


def _starts_new_call(call: _JsonDict, delta: _JsonDict) -> bool:
    """Return whether `delta` does not continue `call`. Some servers give every call the same index, or none."""
    function = delta.get("function") or delta.get("custom") or {}
    previous = call.get("function") or call.get("custom") or {}
    if not (function.get("name") and previous.get("name")):
        return False
    if function["name"] != previous["name"]:
        return True
    if call.get("id"):
        return delta.get("id") not in (None, "", call["id"])
    # Without ids, a call ends when its arguments are complete. The first test avoids parsing them for each fragment.
    could_be_start = _extract_text(function, "arguments").lstrip()[:1] in ("", "{")
    return could_be_start and _try_parse_json(_extract_text(_join_fragments(previous), "arguments")) is not _NOT_JSON


def _has_end_marker(message: _JsonDict) -> object:
    """Return whether a message with no finish reason is visibly complete, by its audio or its tool calls."""
    calls = _parse_tool_calls(_normalize_message(message, cut_short=True))
    try:
        return [call.arguments for call in calls] or _get_field(message, "audio", dict).get("expires_at")
    except OutputError:  # The arguments of a call are truncated, or are only a placeholder.
        return False


def _parse_partial(accumulator: _ChunkAccumulator, headers: HTTPMessage) -> Completion:
    """Parse an incomplete response, without the fields in which a server's error could quote a credential."""
    try:
        snapshot = accumulator.build_snapshot()
        document = _select_non_empty(snapshot, "id", "object", "created", "model", "usage")
        document["choices"] = [
            _select_non_empty(choice, "index", "message", "logprobs", "finish_reason")
            for choice in _get_objects(snapshot, "choices")
        ]
        return _parse_completion(document, headers, is_partial=True)
    except _READ_ERRORS:  # Keep the text, even if other fields are invalid.
        return _parse_choice({"text": "".join(accumulator.text_fragments)}, {}, {}, headers, is_partial=True)


def _extract_json(completion: Completion, parse_float: type = float) -> Any:
    """Parse the complete text; else the text after the last </think>; else the one JSON code block in that."""
    final_text = completion.text.rpartition("</think>")[2]
    for text in (completion.text, final_text):
        value = _try_parse_json(text, parse_float)
        if value is not _NOT_JSON:
            return value
    values: list[object] = []
    for match in re.finditer(_CODE_BLOCK_OR_THINK_TAG, final_text):
        if match["think_tag"] or (completion.cut_short and not match["closing_fence"]):
            values = []  # The output is unfinished, so an earlier block may not be final.
            break
        value = _try_parse_json(match["code"], parse_float)
        if value is not _NOT_JSON and value not in values[:2]:
            values.append(value)
    if len(values) == 1:
        return values[0]
    if completion.refusal:
        raise OutputError(f"the model refused: {completion.refusal}", completion)
    problem = f"the text is not JSON or one JSON code block (finish reason {completion.finish_reason!r})"
    raise OutputError(f"{problem}: {completion.text!r:.200}", completion)


# --- Retries

_BILLING_ERROR = r"(type|code)\W++(insufficient_quota|billing_not_active|credit_balance_exhausted|\S{,64}spend_limit)"
_MAX_RETRY_DELAY = 120
_INITIAL_BACKOFF = 0.5
_MAX_BACKOFF_DOUBLINGS = 4


def _calculate_retry_delay(error: ChatError, retry_count: int) -> float:
    """Return the seconds to wait before the next attempt, or infinity if `error` is permanent."""
    # Jitter keeps many clients from retrying at the same time.
    backoff: float = _INITIAL_BACKOFF * 2 ** min(retry_count, _MAX_BACKOFF_DOUBLINGS) * random.uniform(0.75, 1)
    if not isinstance(error, APIError):
        return backoff if error._is_retryable else math.inf
    is_transient = error.status in (408, 409, 429) or error.status >= 500
    override = error.headers.get("x-should-retry", "").lower()
    should_retry = {"true": True, "false": False}.get(override, is_transient)
    if not should_retry or re.search(_BILLING_ERROR, str(error.body)):
        return math.inf
    body_delay = re.search(r"retryDelay\W+([\d.]+)s", str(error.body))
    return (
        _parse_delay(error.headers.get("retry-after-ms")) / 1000
        or _parse_delay(error.headers.get("retry-after"))
        or _parse_delay(body_delay and body_delay[1])
        or backoff
    )


def _parse_delay(text: Any) -> float:
    """Parse a number of seconds, or an HTTP date as the time until then. Return 0 for anything else."""
    with suppress(TypeError, ValueError):
        return max(0, float(text))
    with suppress(TypeError, ValueError, OverflowError):
        return max(0, mktime_tz(parsedate_tz(text)) - time.time())
    return 0


# --- Redaction

_CREDENTIAL_NAME = r"""(?xi)
    ( keys? | token | secrets? | signature | pass(word|wd|phrase) | cookie | credentials? | auth(orization|entication)
    | (^|[\W_]) (sig|pass|auth)
    | ^code
    ) $
"""
_EMBEDDED_CREDENTIAL = r'[\s="]([^\s;="]{8,}+)(?!=[^=;])'  # A bearer token or a cookie's value, but not its name.
_ESCAPE_SEQUENCE = (
    r"\\{1,8}+(?:ud[89ab]\w\w\\+)?(?:u\w{4}|.)?"  # One character in JSON, which may be nested in other JSON.
    r"|%\w\w(?:%[89abAB]\w)*"  # One UTF-8 character in a URL.
)
_WORD_START = r"(?:(?<![\w\\])|(?<=\\[nrt]))"  # In JSON text, a word may follow an escaped newline.
_MIN_CREDENTIAL_LENGTH = 8  # A shorter value, such as "ollama", may also be an ordinary word.


def _find_credentials(value: object, name: str = "") -> Iterator[str]:
    """Yield each string in a JSON value whose own `name` marks it as a credential. A list's items share its name."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _find_credentials(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _find_credentials(item, name)
    elif isinstance(value, str) and len(value) >= _MIN_CREDENTIAL_LENGTH and re.search(_CREDENTIAL_NAME, name):
        yield value
        yield from re.findall(_EMBEDDED_CREDENTIAL, value)


def _redact_credentials(text: str, credentials: Iterable[str]) -> str:
    """Replace each of `credentials` with ***, even if JSON or a URL has escaped some of its characters."""
    for credential in sorted(credentials, key=len, reverse=True):  # One may be a part of another.
        pattern = re.sub("[^a-zA-Z0-9]", lambda match: f"(?:{re.escape(match[0])}|{_ESCAPE_SEQUENCE})", credential)
        if len(credential) < _MIN_CREDENTIAL_LENGTH:
            pattern = rf"{_WORD_START}{pattern}(?!\w)"
        text = re.sub(pattern, "***", text)
    return text


def _format_request(class_name: str, fields: _JsonDict) -> str:
    """Return the repr of a request: the fields that are set, without credentials."""
    arguments = ", ".join(f"{name}={value!r}" for name, value in _omit_nulls(fields).items())
    credentials = _find_credentials([fields.get("query_params"), fields.get("extra_body")])
    return _redact_credentials(f"{class_name}({arguments})", credentials)


# --- Error construction

_TRUNCATED = "connection closed before the response was complete"
_NO_FINISH_REASON = (
    "the stream is truncated: [DONE] arrived before a finish reason; "
    'if this server never sends one, set stream_options({"include_usage": True})'
)
_MAX_EXCERPT_LENGTH = 400
_PERMANENT_FAILURE_HINTS = {  # A regex for each connection failure that is never retried, and its remedy.
    "CERTIFICATE_VERIFY_FAILED": (
        "if the issuer is unknown, set SSL_CERT_FILE to its CA file; if it is trusted but fails the strict X.509 "
        "checks, as some corporate CAs do, pass an ssl_context without VERIFY_X509_STRICT"
    ),
    "_ALERT_": "the server rejected the TLS handshake; check the host name, or a client certificate in ssl_context",
    "WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE": "this port does not use TLS; try http://",
    "Tunnel connection failed: 40[37]": "check the proxy credentials in https_proxy, or set no_proxy",
}


class _Diagnostics:
    """Builds the log records and public errors of one attempt, and redacts its credentials in them."""

    def __init__(self, request: Request, api_key: str, extra_body: object):
        self._request = request
        self._api_key = api_key
        self._extra_body = extra_body
        self.is_logging = "logging" in sys.modules and logging.getLogger("chatreq").isEnabledFor(logging.DEBUG)

    def log_line(self, prefix: str, value: object) -> None:
        if self.is_logging:
            logging.getLogger("chatreq").debug("%s", _redact_credentials(f"{prefix} {value}", self._credentials))

    def make_transport_error(self, failure: Exception) -> TransportError:
        reason = _TRUNCATED if isinstance(failure, IncompleteRead) else str(failure)
        hint = "".join(hint for pattern, hint in _PERMANENT_FAILURE_HINTS.items() if re.search(pattern, reason))
        error = TransportError(self._format_message("no complete response", hint, reason))
        error._is_retryable = isinstance(failure, _ConnectError) and not hint
        return error

    def make_api_error(self, response: _Response, text: str, failure: Exception | None = None) -> APIError:
        """Return the error for the server's `text`. With a 2xx status, `failure` says why it is not a completion."""
        try:
            # Only strings are redacted, so that an API key such as "null" leaves the JSON valid.
            body = json.loads(
                re.sub(_JSON_STRING, lambda match: _redact_credentials(match[0], self._credentials), text)
            )
            text = _extract_error_message(body)
        except ValueError, RecursionError:
            body = _redact_credentials(text, self._credentials)
        hint = _find_hint(self._request, response) or (failure and f"not a completion: {failure}")
        message = self._format_message(f"HTTP {response.status}", hint, text)
        return APIError(message, response.status, body, response.headers)

    @property
    def destination(self) -> str:
        url = _strip_query(self._request.full_url)
        if self._request.host != urlsplit(url).netloc:
            return f"{url} through the proxy {self._request.host}"
        return url

    @functools.cached_property
    def _credentials(self) -> set[str]:
        query = parse_qs(self._request.full_url.partition("?")[2])
        return {self._api_key, *_find_credentials([self._request.headers, query, self._extra_body])} - {""}

    def _format_message(self, summary: str, hint: object, detail: str) -> str:
        """Return one printable line, with the URL and the start of `detail`."""
        detail = _redact_credentials(detail, self._credentials)  # Truncating first could leave a part of a credential.
        if re.match(r"(?i)\s*<(!|html)", detail):
            detail = re.sub("<[^<>]*>", " ", detail)
        excerpt = " ".join(detail.split(maxsplit=_MAX_EXCERPT_LENGTH))[:_MAX_EXCERPT_LENGTH]
        hint = f" ({hint})" if hint else ""
        message = f"{summary} from {self.destination}{hint}: {excerpt or '(no text)'}"
        return _redact_credentials("".join(filter(str.isprintable, message)), self._credentials)


def _read_error_body(response: _Response, diagnostics: _Diagnostics) -> str:
    """Return as much of an error response's body as arrives. If it is an event, return the event's data."""
    data = bytearray()
    with closing(response), suppress(OSError, HTTPException):
        for block in iter(response.body.read1, b""):
            data += block
        response.release()
    text = data.decode("utf-8-sig", "replace")
    diagnostics.log_line("<", text)
    if _FIELD_LINE.match(text.lstrip()):
        for _, event_data, _ in _parse_events(io.StringIO(text[:_MAX_EVENT_LINES], newline=None)):
            return event_data
    return text


def _find_hint(request: Request, response: _Response) -> str:
    """Return a remedy for a failure that the server's own message does not explain, or ""."""
    if response.status == 401 and not {"Authorization", "Api-key"} & request.headers.keys():
        return "no Authorization was sent: pass api_key, or set both OPENAI_API_KEY and OPENAI_BASE_URL for this server"
    if response.status == 404 and re.match("[^/]*//[^/]*/chat/completions", request.full_url):
        return "base_url has no path; most servers require /v1"
    encoding = response.headers.get("content-encoding", "identity")
    if encoding != "identity":
        return f"Content-Encoding {encoding!r} was not requested; check any proxy"
    if "location" in response.headers:
        return f"the redirect to {_strip_query(response.headers['location'])} is not followed"
    return ""


def _reject_reported_error(document: _JsonDict) -> None:
    """Raise if a response or chunk reports an error despite its status 200."""
    for parent in _list_status_objects(document):
        if parent.get("error") or "error" in (parent.get("object"), parent.get("finish_reason")):
            raise _InvalidResponseError('it has "error" as a field, object type or finish reason')


def _extract_error_message(error: object) -> str:
    """Return the server's message from an error in any of the common formats."""
    if isinstance(error, dict):
        fields = _select_non_empty(error, "error", "message", "detail", "msg", "metadata", "raw", "x_groq", "choices")
        error = list(fields.values()) or json.dumps(error, ensure_ascii=False)
    if isinstance(error, list):
        return ": ".join(map(_extract_error_message, error))
    return str(error)


# --- URLs and proxies

_LOOPBACK_HOST = r"(.+\.)?localhost\.?|(::ffff:)?127[.0-9]+|::1|0\.0\.0\.0"
_PROXY_URL = r"""(?xi)
    ( https?:// | (?! [\w+.-]+ :/ ) )          # The scheme is HTTP or absent.
    (.*@)? ( \[.*\] | [^/:@]* ) (:\d*)? (/.*)?  # Credentials, host, port and path.
"""


def _resolve_url(base_url: str | None) -> str:
    """Return the endpoint's URL. The ValueError does not quote `base_url`, which may contain a credential."""
    if base_url is None:
        base_url = os.environ.get("OPENAI_BASE_URL", "").strip() or "https://api.openai.com/v1"
    _require_type("base_url", base_url, str, "a string")
    address, _, query = base_url.strip(_PADDING).partition("#")[0].partition("?")  # urlsplit() caches its argument.
    with suppress(ValueError):  # An invalid port or IP address.
        url = urlsplit(address)
        default_port = ":443" if url.scheme == "https" else ":80"
        origin = f"{url.scheme}://{url.netloc}".lower().removesuffix(default_port)
        path = quote(url.path, "/%:@=,+;!$&'()*").rstrip("/").removesuffix("/chat/completions")
        if re.fullmatch(r"https?://[\w\[][\w.:%\]-]*", origin) and url.port != 0:
            return f"{origin}{path}/chat/completions?{query}"
    raise ValueError("base_url (or OPENAI_BASE_URL) must be http(s)://host[:port]/path, with no user name or password")


def _add_query_params(url: str, query_params: _StringMapping) -> str:
    """Return `url` with `query_params`, which replace any parameters of the same names."""
    address, _, query = url.partition("?")
    if not (query or query_params):
        return address
    merged = {**parse_qs(query, keep_blank_values=True), **query_params}
    return f"{address}?{urlencode(merged, doseq=True, quote_via=quote)}"


def _strip_query(url: str) -> str:
    """Return `url` for a diagnostic, without the query, which may contain a credential."""
    return url.partition("?")[0]


def _read_environment(url: str, name: str) -> str:
    """Return the environment variable `name` if `url` has the scheme, host and port of the default URL, else ""."""
    with suppress(ValueError):
        if url.split("/")[:3] == _resolve_url(None).split("/")[:3]:
            return os.environ.get(name, "")
    return ""


def _build_headers(url: str, custom_headers: _StringMapping) -> dict[str, str]:
    """Return the headers that are the same for each request. Those with empty values are not sent."""
    headers = {
        "User-Agent": f"chatreq/{__version__}",  # Several providers reject urllib's.
        "OpenAI-Organization": _read_environment(url, "OPENAI_ORG_ID"),
        "OpenAI-Project": _read_environment(url, "OPENAI_PROJECT_ID"),
        **custom_headers,
    }
    headers = {str.strip(name).title(): _validate_header_value(name, value) for name, value in headers.items()}
    if headers.keys() & {"Content-Length", "Transfer-Encoding"}:
        raise ValueError("headers must not contain Content-Length or Transfer-Encoding, which the body determines")
    return headers


def _validate_header_value(name: str, value: object) -> str:
    """Return `value` without padding. Unlike the errors of http.client, these do not quote it."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {type(value).__name__}")
    value = value.strip(_PADDING)
    if not (value.isascii() and value.isprintable()):
        raise ValueError(f"{name} contains a newline or another character that is invalid in an HTTP header")
    return value


def _find_proxies(url: str) -> dict[str, str]:
    """Return the system's proxy for `url`, in the format of ProxyHandler. A loopback host never has one."""
    server = urlsplit(_strip_query(url))
    host = str(server.hostname)
    if re.fullmatch(_LOOPBACK_HOST, host) or proxy_bypass(server.netloc):
        return {}
    proxies = getproxies()
    for entry in re.split(r"[,\s]", proxies.get("no", "")):  # urllib ignores ranges, such as 10.0.0.0/8.
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry, strict=False):
                return {}
    proxy = proxies.get(server.scheme, "").strip()
    # http.client sends CONNECT without TLS, even to an https:// proxy.
    exposes_password = server.scheme == "https" and re.match("(?i)https://.*@", proxy)
    if exposes_password or not re.fullmatch(_PROXY_URL, proxy):
        raise ValueError(f"{server.scheme}_proxy must be http://[user:password@]host[:port]")
    return _select_non_empty({server.scheme: proxy})


# --- Connection pool

_MAX_RESPONSE_SIZE = 256 << 20
_RESPONSE_TOO_LARGE = "the response exceeds the limit of 256 MiB"
# These are in seconds.
_MAX_CONNECT_TIMEOUT = 10
_KEEPALIVE_EXPIRY = 30
_TCP_KEEPALIVE_DELAY = 60
_RESEND_WINDOW = 1  # A server that held a request for longer may have processed and billed it.
_GRACE_PERIOD = 0.1  # The wait for bytes that should already be in transit.
_TIMEOUT_TOLERANCE = 0.01


class _Opener(OpenerDirector):
    """An opener with only two handlers. The default one would forward the API key in a redirect, and open file://."""

    def __init__(self, url: str, ssl_context: Any):
        super().__init__()
        if ssl_context and not hasattr(ssl_context, "wrap_socket"):
            raise TypeError(f"ssl_context must be an ssl.SSLContext, got {ssl_context!r:.80}")
        self._arguments = url, ssl_context
        self._handler = _PoolingHandler(ssl_context)
        self.add_handler(ProxyHandler(_find_proxies(url)))
        self.add_handler(self._handler)
        for handler in self.handlers:  # type: ignore[attr-defined]
            handler.parent = weakref.proxy(self)  # With no cycle, dropping a client closes its connections immediately.

    def close(self) -> None:
        self._handler.pool.close()

    def __reduce__(self) -> Any:
        return _Opener, self._arguments


class _PoolingHandler(BaseHandler):
    """Replaces urllib's HTTPHandler and HTTPSHandler, which close the connection after each response."""

    def __init__(self, ssl_context: Any):
        self._ssl_context = ssl_context
        self._pools: dict[int, _ConnectionPool] = defaultdict(_ConnectionPool)
        self._locks: dict[int, threading.Lock] = {}

    @property
    def pool(self) -> _ConnectionPool:
        """The pool of this process. A forked child must not use the sockets of its parent."""
        return self._pools[os.getpid()]

    def http_open(self, request: Request) -> _Response:
        connection = self.pool.take_connection()
        if connection:
            with suppress(_ConnectError):  # The server closed the idle connection, so resend on a new one.
                return _PooledResponse(request, connection, self.pool)
        return _PooledResponse(request, self._open_connection(request), self.pool)

    https_open = http_open

    def _open_connection(self, request: Any) -> HTTPConnection:
        """Connect to request.host, which is the proxy if ProxyHandler has selected one."""
        timeout = min(request.timeout, _MAX_CONNECT_TIMEOUT)
        connection = HTTPConnection(request.host, timeout=timeout)
        if request.type == "https":
            ssl_context = self._get_ssl_context()
            connection = http.client.HTTPSConnection(request.host, timeout=timeout, context=ssl_context)
        authority = urlsplit(_strip_query(request.full_url)).netloc
        if request.host != authority and not request.has_proxy():  # The proxy is a tunnel for TLS.
            connection.port = HTTPConnection(request.host).port  # The default port of a proxy is 80, not 443.
            connection.set_tunnel(authority, headers=_select_non_empty(request.headers, "Proxy-authorization"))
        try:
            connection.connect()
        except _TRANSPORT_ERRORS as cause:
            connection.close()
            raise _ConnectError(f"cannot connect (waiting up to {timeout:g} s per address): {cause}") from cause
        with suppress(OSError, AttributeError):  # TCP keepalive prevents NAT expiry during a long generation.
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            delay_option = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE  # type: ignore[attr-defined]
            connection.sock.setsockopt(socket.IPPROTO_TCP, delay_option, _TCP_KEEPALIVE_DELAY)
        return connection

    def _get_ssl_context(self) -> Any:
        if not hasattr(http.client, "HTTPSConnection"):
            raise _IncompleteResponseError("this Python has no ssl module, so only http:// URLs work")
        # Creating a context takes about 20 ms, so it happens once, on first use. A fork may copy a lock that is held.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if not self._ssl_context:
                self._ssl_context = ssl.create_default_context()
                self._ssl_context.set_alpn_protocols(["http/1.1"])
            return self._ssl_context


class _ConnectionPool(deque[tuple[float, HTTPConnection]]):
    """The idle connections of one client in one process, with their expiry times, oldest first.

    Each deque operation is atomic, so threads need no lock.
    """

    def take_connection(self) -> HTTPConnection | None:
        """Remove and return the newest reusable connection. Close those that have expired or have unread data."""
        try:
            while self[0][0] <= time.monotonic():
                _, connection = self.popleft()
                connection.close()
            while True:
                _, connection = self.pop()
                if not _is_readable(connection.sock):
                    return connection
                connection.close()
        except IndexError:  # The pool is empty.
            return None

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                _, connection = self.pop()
                connection.close()

    __del__ = close


def _is_readable(sock: socket.socket) -> bool:
    """Return whether an idle socket has data or EOF. select() fails on high descriptors, and Windows has no poll()."""
    sock.settimeout(0)
    try:
        sock.recv(1)
    except OSError:  # There is no data, or the connection is broken, which sending will detect.
        return False
    return True


class _PooledResponse:
    """The _Response to the request that it sends. It owns the connection until release() or close()."""

    def __init__(self, request: Any, connection: Any, pool: _ConnectionPool):
        self._connection = connection
        self._pool = pool
        self._ownership = threading.Lock()  # Acquired once, so that no thread closes a connection that is in the pool.
        self._reader = _ResponseReader(connection.sock, request.timeout)
        self.pause_timeout = self._reader.pause_timeout
        self.resume_timeout = self._reader.resume_timeout
        try:
            is_sent = self._send_request(request)
            self.body = self._read_headers()
        except BaseException:
            self.close()
            raise
        self.status = self.body.status
        self.headers = self.body.headers
        self._is_reusable = is_sent and connection.sock and not self.body.will_close

    def _send_request(self, request: Request) -> bool:
        """Return whether the complete request was sent."""
        headers = {name.title(): value for name, value in request.headers.items()}
        if not request.has_proxy():  # The proxy's credentials must not pass through a tunnel.
            headers.pop("Proxy-Authorization", None)
        try:
            self._reader.update_socket_timeout()
            self._connection.request("POST", request.selector, request.data, headers)
        except OSError:  # A server may reject a large upload early, so its response is still read.
            self._reader.set_deadline(_GRACE_PERIOD)
            return False
        return True

    def _read_headers(self) -> Any:
        self._connection.response_class = self._reader.create_response
        resend_deadline = time.monotonic() + _RESEND_WINDOW
        try:
            response = self._connection.getresponse()
            while response.status < 200:  # http.client skips only status 100. begin() reads on if headers is None.
                response.headers = None
                response.begin()
        except HTTPException as error:  # It is not chained, because it may quote a credential.
            raise _IncompleteResponseError(error) from None
        except OSError as cause:
            if self._reader.byte_count or isinstance(cause, TimeoutError) or time.monotonic() > resend_deadline:
                raise _IncompleteResponseError(cause) from cause
            raise _ConnectError(cause) from cause
        if (response.length or 0) > _MAX_RESPONSE_SIZE:
            raise _IncompleteResponseError(_RESPONSE_TOO_LARGE)
        self._reader.allows_eof = response.length is None  # read1() does not detect a body below its declared length.
        return response

    def release(self) -> None:
        if self._is_reusable:
            self._reader.set_deadline(_GRACE_PERIOD)
            with suppress(*_READ_ERRORS):
                self.body.read()  # A connection is reusable only after the end of the body, which follows [DONE].
                if self._ownership.acquire(blocking=False):
                    self._pool.append((time.monotonic() + _KEEPALIVE_EXPIRY, self._connection))
        self.close()

    def close(self) -> None:
        if self._ownership.acquire(blocking=False):
            self._reader.close_socket()

    __del__ = close


class _ResponseReader(io.RawIOBase):
    """Reads one response from a socket, headers included, within the timeout and the size limit.

    A socket's own timeout restarts at each byte, so slow headers or padding could extend it indefinitely.
    """

    byte_count = 0
    allows_eof = False
    _socket_timeout = math.inf

    def __init__(self, sock: socket.socket, timeout: float):
        self._sock = sock
        self._process_id = os.getpid()
        self._read_lock = threading.RLock()
        self._timeout = timeout
        self.set_deadline(timeout)

    def create_response(self, sock: socket.socket, method: str) -> HTTPResponse:
        """Return an HTTPResponse that reads through this object. This method serves as the response_class."""
        response = HTTPResponse(sock, method=method)
        # After "Connection: close", HTTPConnection closes the socket, which only an open file object postpones.
        self._socket_file: object = response.fp
        response.fp = io.BufferedReader(self)
        return response

    def set_deadline(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def pause_timeout(self, reset: bool) -> None:
        self._remaining_time = self._timeout if reset else self._deadline - time.monotonic()

    def resume_timeout(self) -> None:
        self._deadline = time.monotonic() + self._remaining_time

    def update_socket_timeout(self) -> None:
        remaining_time = self._deadline - time.monotonic()
        if remaining_time <= 0:
            raise TimeoutError("timed out")
        if abs(remaining_time - self._socket_timeout) > _TIMEOUT_TOLERANCE:  # This saves a system call per token.
            self._sock.settimeout(remaining_time)
            self._socket_timeout = remaining_time

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            with self._read_lock:
                self.update_socket_timeout()
                byte_count = self._sock.recv_into(buffer)
        except TimeoutError:
            raise TimeoutError(f"timed out (timeout={self._timeout:g})") from None
        if not (byte_count or self.allows_eof):
            raise ConnectionError(_TRUNCATED)
        self.byte_count += byte_count
        if self.byte_count > _MAX_RESPONSE_SIZE:
            raise _IncompleteResponseError(_RESPONSE_TOO_LARGE)
        return byte_count

    def close(self) -> None:
        self._socket_file = None

    def close_socket(self) -> None:
        """Close the socket, and wake any thread that is reading it. In a forked child, do nothing."""
        if self._process_id != os.getpid():
            return
        with suppress(OSError):
            socket.socket.shutdown(self._sock, socket.SHUT_RDWR)  # SSLSocket.shutdown() would first remove TLS.
        with self._read_lock:  # Otherwise that thread could read from the next socket that gets this descriptor.
            self.close()
            self._sock.close()


# --- Extras (part 3): the code above works without everything from this line down

# ruff: noqa: E402  (These imports are here so that they are deleted with the extras.)
import enum
import errno
import shutil
from annotationlib import Format, call_evaluate_function
from collections.abc import Set
from datetime import date, datetime, time as time_of_day, timedelta
from decimal import Decimal
from types import MethodType, NoneType, SimpleNamespace
from typing import (
    Annotated,
    BinaryIO,
    Literal,
    NewType,
    NotRequired,
    ReadOnly,
    Required,
    TypeAliasType,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)
lazy import argparse
lazy import inspect
lazy from fractions import Fraction
lazy from pathlib import Path, PurePath
lazy from uuid import UUID

__all__ += ["attach", "OfflineClient", "as_format", "parse", "as_tool", "call_tool", "run_tools", "main"]

# --- Attachments

_MAX_INPUT_SIZE = 128 << 20
_MEDIA_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".wav": "audio/wav",
    ".mp3": "audio/mpeg",
    ".pdf": "application/pdf",
}
_FILE_SIGNATURES = rb"""(?xs)
    (?P<png> \x89PNG ) | (?P<jpg> \xff\xd8\xff ) | (?P<gif> GIF8[79]a )
    | (?P<webp> RIFF....WEBP ) | (?P<wav> RIFF....WAVE ) | (?P<pdf> %PDF- )
"""
_SUPPORTED_MEDIA = "the supported types are UTF-8 text, PNG, JPEG, GIF, WebP, WAV, MP3 and PDF"
_ENCODING_HINT = f"if it is text, save it as UTF-8; {_SUPPORTED_MEDIA}"


def attach(source: str | os.PathLike[str] | bytes, media_type: str | None = None) -> _JsonDict:
    """Return a content part for Message.user(), from a path, an image's URL, or bytes.

    The content is an image, WAV or MP3 audio, a PDF, or otherwise UTF-8 text, of up to 128 MiB. Its type comes from
    `media_type`, else the file signature, else the extension. A text file is wrapped in <file name="..."> tags. A URL
    is passed to the server, never fetched. Raises ValueError for a source that cannot be attached.
    """
    if isinstance(source, bytes):
        return _read_content_part(io.BytesIO(source), media_type, path="")
    path = os.fspath(source)
    url_match = re.match(r"(?i)\s*(https?://[^?#]*|data:image/)", path)
    if url_match:
        media_type = media_type or _MEDIA_TYPES.get(Path(url_match[0].strip()).suffix.lower(), "image/")
        if "image/" not in media_type.lower():
            raise ValueError(f"cannot attach {path}: only an image can be a URL; download the file first")
        return {"type": "image_url", "image_url": {"url": path.strip()}}
    try:
        with open(path, "rb") as file:
            return _read_content_part(file, media_type, path)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def _read_content_part(file: BinaryIO, media_type: str | None, path: str) -> _JsonDict:
    """Read `file` into a content part. `path` is empty if the caller passed bytes."""
    label = path or f"the data with media_type={media_type!r}"
    data = _read_input(file, label)
    if not media_type:
        signature = re.match(_FILE_SIGNATURES, data)
        extension = f".{signature.lastgroup}" if signature else Path(path.strip()).suffix.lower()
        media_type = _MEDIA_TYPES.get(extension, "text/plain" if path else "")
    media_type = media_type.partition(";")[0].strip().lower()
    if re.search("^text/|json|xml|yaml", media_type):
        text = _decode_text(data, label)
        return {"type": "text", "text": _wrap_file_text(text, path) if path else text}
    if not data:
        raise ValueError(f"{label} is empty")
    encoded = base64.b64encode(data).decode()
    if media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{encoded}"}}
    if media_type in ("audio/wav", "audio/x-wav", "audio/mpeg", "audio/mp3"):
        audio_format = "wav" if "wav" in media_type else "mp3"
        return {"type": "input_audio", "input_audio": {"data": encoded, "format": audio_format}}
    if media_type == "application/pdf":
        filename = Path(path).name or "file.pdf"
        return {"type": "file", "file": {"filename": filename, "file_data": f"data:{media_type};base64,{encoded}"}}
    raise ValueError(f"{label} has an unsupported type; {_SUPPORTED_MEDIA}")


def _read_input(file: BinaryIO, label: str) -> bytes:
    data = file.read(_MAX_INPUT_SIZE + 1)
    if len(data) > _MAX_INPUT_SIZE:
        raise ValueError(f"{label} exceeds the limit of {_MAX_INPUT_SIZE >> 20} MiB")
    return data


def _decode_text(data: bytes, label: str) -> str:
    """Decode UTF-8 with an optional BOM, and convert each line ending to LF."""
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"{label} has invalid UTF-8 at byte offset {error.start}; {_ENCODING_HINT}") from None
    if "\0" in text:
        raise ValueError(f"{label} contains a NUL byte; {_ENCODING_HINT}")
    return re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))


def _wrap_file_text(text: str, path: str) -> str:
    """Label `text` with its file name. An absolute path would disclose the user's directories to the server."""
    name = Path(path).name if os.path.isabs(path) else path
    name = name.replace('"', "&quot;")
    return f'<file name="{name}">\n{text.removesuffix("\n")}\n</file>'


# --- Offline client


class OfflineClient(Client):
    """A Client with no network, for lessons and tests. `requests` lists the request bodies, as dicts.

    It returns `replies` in order: each is a str, an assistant message as a dict, or an exception to raise. When none
    is left, it raises ChatError. Given no replies, it echoes each prompt. A tool call has the format of the API:

        {"tool_calls": [{"function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}]}
    """

    def __init__(self, *replies: str | _JsonMapping | BaseException):
        super().__init__("http://localhost/offline", api_key="", retries=0)
        self.requests: list[_JsonDict] = []
        self._opener = _OfflineOpener(iter(replies) if replies else None, self.requests)


@dataclass
class _OfflineOpener(OpenerDirector):
    """Records each request and responds with the next reply, instead of opening a connection."""

    replies: Iterator[Any] | None
    requests: list[_JsonDict]

    def open(self, request: Any, timeout: float) -> _Response:  # type: ignore[override]
        payload = json.loads(request.data)
        self.requests.append(payload)
        if self.replies:
            reply = next(self.replies, ChatError("OfflineClient has no replies left"))
        else:
            reply = f"(offline echo) {_extract_text(payload['messages'][-1])}"
        if isinstance(reply, BaseException):
            raise reply
        _require_type("each reply", reply, (str, Mapping), "a str, an assistant message as a dict, or an exception")
        if isinstance(reply, str):
            reply = {"content": reply}
        return _OfflineResponse(reply, payload.get("stream"))  # type: ignore[abstract]


class _OfflineResponse(_Response):
    """An assistant message, encoded as one JSON object or as one event per word. The inherited methods do nothing."""

    status = 200

    def __init__(self, reply: _JsonMapping, stream: bool):
        message = {"role": "assistant", **reply}
        last_choice = {"index": 0, "finish_reason": "tool_calls" if reply.get("tool_calls") else "stop"}
        text = _encode_json({"choices": [last_choice | {"message": message}]})
        if stream and isinstance(reply.get("content"), str):
            choices = [{"delta": {"content": word}} for word in re.split("(?= )", message.pop("content"))]
            events = [_encode_json({"choices": [choice]}) for choice in [*choices, last_choice | {"delta": message}]]
            text = "".join(f"data: {data}\n\n" for data in [*events, "[DONE]"])
        self.headers = HTTPMessage()
        self.body = io.BytesIO(text.encode())


# --- JSON Schema

_METADATA_HINT = "a str, since a constraint would not be enforced (use Literal, or check it in __post_init__)"
_MANUAL_SCHEMA_HINT = "use a type from help(as_format), or write the JSON Schema by hand and read reply.json()"
_ANNOTATION_HINTS = {
    "dict": "only a tool parameter can be a dict, and only with str keys; otherwise use a dataclass or TypedDict",
    "Any": "only a tool parameter can be Any; otherwise use a union of the possible types",
    "list": "add the item type, as in list[str]",
    "set": "use list[T]",
    "tuple": "use tuple[T, ...], or a dataclass for items of different types",
}
_JSON_TYPES = (str, int, Decimal, bool, NoneType, list, dict)


def as_format(cls: type) -> _JsonDict:
    """Return the strict response_format for a dataclass or TypedDict, in which every field is required.

    The supported annotations are:

        str, int, float, bool, None; unions, Literal and Enum; nested dataclasses and TypedDicts
        list[T], Sequence[T] and tuple[T, ...]
        date, datetime, Decimal, Path and UUID, which the model writes as strings
        `type` aliases, NewType and Annotated[T, "description"]

    Any other annotation, or a recursive one, is a TypeError. A class's own docstring is its description. The schema is
    cached, and therefore read-only.
    """
    schema = _get_response_decoder(cls).schema
    return {"type": "json_schema", "json_schema": {"name": _get_schema_name(cls), "strict": True, "schema": schema}}


def parse[T](reply: Completion, cls: type[T]) -> T:
    """Return the JSON in `reply` as an instance of `cls`, or raise OutputError with the path of the invalid value.

    Two coercions apply. A string where the type accepts none is parsed as JSON, once. Null means the default, for a
    field that has one and does not accept None.
    """
    _require_type("reply", reply, Completion, "a Completion")
    decoder = _get_response_decoder(cls)  # type: ignore[arg-type]
    value = _extract_json(reply, Decimal)
    try:
        return decoder.decode_value(value, coerce=True)  # type: ignore[no-any-return]
    except OutputError as error:
        raise OutputError(f"{cls.__name__}{error}", reply) from None


def _get_schema_name(class_or_function: Any) -> str:
    return re.sub("[^a-zA-Z0-9_-]", "_", class_or_function.__name__)[:64]


@functools.lru_cache
def _get_response_decoder(cls: Any) -> _TypeDecoder:
    if not _is_record_class(cls):
        raise TypeError(f"cls must be a dataclass or TypedDict, got {cls!r:.80}; wrap it in one, or write the schema")
    return _build_decoder(cls, _Context(cls.__name__, is_strict=True))


@dataclass
class _TypeDecoder:
    """The JSON Schema of an annotation, and the conversion of a JSON value to it.

    A value of one of `exact_types` needs no conversion. One of `input_types` is passed to convert(value, coerce), which
    raises ValueError if it is invalid. Fractions arrive as Decimal, so that no digit is lost.
    """

    schema: _JsonDict
    exact_types: tuple[type, ...]
    input_types: tuple[type, ...] = ()
    convert: Any = None

    def decode_value(self, value: object, coerce: bool) -> Any:
        """Raise OutputError for an invalid `value`. Each enclosing decoder prepends its part of the path."""
        if type(value) in self.exact_types:
            return value
        if type(value) in self.input_types:
            try:
                return self.convert(value, coerce)
            except ValueError, ArithmeticError:
                pass
        if coerce and isinstance(value, str):
            parsed = _try_parse_json(value, Decimal)
            if parsed is not _NOT_JSON and not isinstance(parsed, str):
                return self.decode_value(parsed, coerce)
        expected = _select_non_empty(self.schema, "type", "enum", "description")
        raise OutputError(f" must match {expected}, got {json.dumps(value, ensure_ascii=False, default=float):.80}")


class _Context(NamedTuple):
    """The position of an annotation: its field, whether the schema is strict, and the annotations around it."""

    field: str
    is_strict: bool
    parents: tuple[object, ...] = ()


def _build_decoder(annotation: Any, context: _Context) -> _TypeDecoder:  # noqa: C901  (One branch per annotation.)
    """Return the decoder for `annotation`, or raise TypeError if it is not supported."""
    if annotation in context.parents:
        raise TypeError(f"{context.field} has the recursive annotation {annotation!r:.80}; {_MANUAL_SCHEMA_HINT}")
    context = context._replace(parents=(*context.parents, annotation))
    origin = get_origin(annotation) or annotation
    args = get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return _build_decoder(call_evaluate_function(annotation.evaluate_value, Format.FORWARDREF), context)
    if isinstance(annotation, NewType):
        return _build_decoder(annotation.__supertype__, context)
    if origin in (Annotated, Required, NotRequired, ReadOnly):
        for metadata in args[1:]:
            _require_type(f"the Annotated metadata of {context.field}", metadata, str, _METADATA_HINT)
        return _add_descriptions(_build_decoder(args[0], context), *args[1:])
    if origin is Union:
        return _build_union_decoder([_build_decoder(arg, context) for arg in args])
    if origin in (list, Sequence) and args:
        return _build_collection_decoder(list, _build_decoder(args[0], context))
    if origin is tuple and args[1:] == (...,):
        return _build_collection_decoder(tuple, _build_decoder(args[0], context))
    if origin is dict and not context.is_strict:
        key_decoder, value_decoder = (_build_decoder(arg, context) for arg in args or (str, Any))
        if key_decoder.exact_types == (str,):
            return _build_collection_decoder(dict, value_decoder)
    if annotation is Any and not context.is_strict:
        return _TypeDecoder({}, (), _JSON_TYPES, _convert_any)
    if origin is Literal:
        return _build_enum_decoder(args, context)
    if isinstance(annotation, enum.EnumType):
        return _add_descriptions(_build_enum_decoder(list(annotation), context), annotation.__doc__)
    if _is_record_class(annotation):
        return _build_class_decoder(annotation, context)
    for scalar_type, decoder in _build_scalar_decoders().items():
        if scalar_type is (annotation or NoneType):
            return decoder
    hint = _ANNOTATION_HINTS.get(getattr(origin, "__name__", ""), _MANUAL_SCHEMA_HINT)
    raise TypeError(f"{context.field} has the unsupported annotation {annotation!r:.80}; {hint}")


def _is_record_class(annotation: object) -> bool:
    """Return whether `annotation` is a dataclass or a TypedDict, including one from typing_extensions."""
    return isinstance(annotation, type) and (dataclasses.is_dataclass(annotation) or hasattr(annotation, "__total__"))


def _add_descriptions(decoder: _TypeDecoder, *descriptions: str | None) -> _TypeDecoder:
    text = "\n".join(filter(None, [*descriptions, decoder.schema.get("description")]))
    schema = decoder.schema | _select_non_empty({"description": text.strip()})
    return copy.replace(decoder, schema=_freeze_json("a schema", schema))


def _build_union_decoder(options: list[_TypeDecoder]) -> _TypeDecoder:
    def convert_union(value: object, coerce: bool) -> object:
        for allows_coercion in sorted({False, coerce}):  # An exact match takes precedence over a coerced one.
            messages = []
            for option in options:
                try:
                    return option.decode_value(value, allows_coercion)
                except OutputError as error:
                    messages.append(str(error))
        raise OutputError(", or".join(messages))

    exact_types = options[0].exact_types
    if NoneType in options[-1].exact_types:  # For X | None, this saves an exception per null.
        exact_types += (NoneType,)
    schema = {"anyOf": [option.schema for option in options]}
    return _TypeDecoder(schema, exact_types, _JSON_TYPES, convert_union)


def _build_collection_decoder(collection_type: type, item_decoder: _TypeDecoder) -> _TypeDecoder:
    """Return the decoder for a list, tuple or dict whose items all have one type."""

    def convert_items(value: Any, coerce: bool) -> object:
        items = {}
        for key, item in value.items() if collection_type is dict else enumerate(value):
            try:
                items[key] = item_decoder.decode_value(item, coerce)
            except OutputError as error:
                raise OutputError(f"[{key!r:.80}]{error}") from None
        return items if collection_type is dict else collection_type(items.values())

    if collection_type is dict:
        return _TypeDecoder({"type": "object", "additionalProperties": item_decoder.schema}, (), (dict,), convert_items)
    return _TypeDecoder({"type": "array", "items": item_decoder.schema}, (), (list,), convert_items)


def _build_enum_decoder(members: Sequence[object], context: _Context) -> _TypeDecoder:
    values = _freeze_json(context.field, [getattr(member, "value", member) for member in members])
    type_names = sorted({_build_decoder(type(value), context).schema["type"] for value in values})
    schema = {"type": type_names[0] if len(type_names) == 1 else type_names, "enum": values}
    # The second item of a key separates True from 1, which Python considers equal.
    keys = [(value, type(value) is bool) for value in _try_parse_json(_encode_json(values), Decimal)]
    return _TypeDecoder(
        schema, (), _JSON_TYPES, lambda value, coerce: members[keys.index((value, type(value) is bool))]
    )


def _build_class_decoder(cls: Any, context: _Context) -> _TypeDecoder:
    annotations = _resolve_annotations(cls, cls.__name__)
    if dataclasses.is_dataclass(cls):
        parameters = _get_parameters(cls)
        annotations = {name: annotations.get(name) for name in parameters}
        optional_names = _find_optional_names(parameters)
    else:
        optional_names = cls.__optional_keys__
    decoder = _build_object_decoder(cls, annotations, optional_names, context._replace(field=cls.__name__))
    # For a class without a docstring, @dataclass generates one from the signature.
    return _add_descriptions(decoder, re.sub(rf"^{re.escape(cls.__name__)}(\(.*\))?$", "", cls.__doc__ or ""))


def _build_object_decoder(
    factory: Any, annotations: _JsonDict, optional_names: set[str], context: _Context
) -> _TypeDecoder:
    """Return the decoder for the fields of a class or the parameters of a function, which `factory` takes by name."""
    decoders = {
        name: _build_decoder(annotation, context._replace(field=f"{context.field}.{name}"))
        for name, annotation in annotations.items()
    }
    required_names = [name for name in decoders if name not in optional_names]

    def convert_object(value: _JsonDict, coerce: bool) -> object:
        fields = {}
        for name, item in value.items():
            if name not in decoders:
                raise OutputError(f".{name:.80} is not a known field")
            try:
                fields[name] = decoders[name].decode_value(item, coerce)
            except OutputError as error:
                if not (coerce and item is None and name in optional_names):  # Then null means the default.
                    raise OutputError(f".{name}{error}") from None
        for name in required_names:
            if name not in fields:
                raise OutputError(f".{name} is missing")
        try:
            return factory(**fields)
        except ValueError as error:  # From the class's __post_init__().
            raise OutputError(f" is not a valid {context.field}: {error}") from None

    properties = {name: decoder.schema for name, decoder in decoders.items()}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    # Some servers reject an empty list.
    schema |= _select_non_empty({"required": list(decoders) if context.is_strict else required_names})
    return _TypeDecoder(schema, (), (dict,), convert_object)


def _resolve_annotations(owner: Any, name: str, namespace: _JsonDict | None = None) -> _JsonDict:
    try:
        return get_type_hints(owner, namespace, include_extras=True)
    except (NameError, TypeError) as error:
        annotations = inspect.get_annotations(owner, format=Format.STRING)
        raise TypeError(f"cannot resolve the annotations of {name} {annotations}: {error}") from None


def _get_parameters(function: Any) -> dict[str, inspect.Parameter]:
    """Return the parameters of `function`, except those that a functools.partial binds."""
    # Decorators are skipped, up to an object that binds arguments.
    function = inspect.unwrap(function, stop=lambda wrapper: isinstance(wrapper, (functools.partial, MethodType)))
    if isinstance(function, functools.partial):
        unbound = list(_get_parameters(function.func).items())[len(function.args) :]
        return {name: parameter for name, parameter in unbound if name not in function.keywords}
    return dict(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters)


def _find_optional_names(parameters: dict[str, inspect.Parameter]) -> set[str]:
    return {name for name, parameter in parameters.items() if parameter.default is not parameter.empty}


def _convert_float(value: int | Decimal, coerce: bool) -> float:
    number = float(value)
    if math.isinf(number):
        raise ValueError("the number is too large for a float")
    return number


def _convert_integer(value: Decimal, coerce: bool) -> int:
    """Accept 2.0 for 2, since JSON has only one number type."""
    if value % 1:
        raise ValueError("the number has a fractional part")
    return int(value)


def _parse_decimal(value: str | int | Decimal) -> Decimal:
    number = Decimal(value)
    if not number.is_finite():
        raise ValueError("the number is not finite")
    return number


def _convert_any(value: object, coerce: bool) -> object:
    """Return `value` with a float for each Decimal."""
    return json.loads(json.dumps(value, default=float, allow_nan=False))


def _build_string_decoder(parse_string: Any, description: str, *number_types: type, **keywords: str) -> _TypeDecoder:
    schema = {"type": "string", "description": description, **keywords}
    return _TypeDecoder(schema, (), (str, *number_types), lambda value, coerce: parse_string(value))


def _build_scalar_decoders() -> dict[type, _TypeDecoder]:
    """Return the decoder of each scalar type. As a constant, this table would defeat the lazy imports.

    Servers that compile a schema to a grammar enforce "format", and never show "description" to the model. datetime
    has no format, because "date-time" would force the model to invent a UTC offset.
    """
    return {
        str: _TypeDecoder({"type": "string"}, (str,)),
        bool: _TypeDecoder({"type": "boolean"}, (bool,)),
        NoneType: _TypeDecoder({"type": "null"}, (NoneType,)),
        int: _TypeDecoder({"type": "integer"}, (int,), (Decimal,), _convert_integer),
        float: _TypeDecoder({"type": "number"}, (), (Decimal, int), _convert_float),
        Decimal: _build_string_decoder(_parse_decimal, "A decimal number, such as 19.99", Decimal, int),
        date: _build_string_decoder(date.fromisoformat, "An ISO 8601 date, as YYYY-MM-DD", format="date"),
        datetime: _build_string_decoder(
            lambda text: datetime.fromisoformat(text.upper()), "An ISO 8601 time, as YYYY-MM-DDThh:mm:ss and any offset"
        ),
        Path: _build_string_decoder(Path, "A file system path"),
        UUID: _build_string_decoder(UUID, "A UUID", format="uuid"),
    }


# --- Tools

_Functions = Sequence[Callable[..., object]]


def as_tool(function: Callable[..., object]) -> _JsonDict:
    """Return the tool definition of a function, method or functools.partial, from its signature and docstring.

    Parameters take the annotations of as_format(), and also dict[str, T], dict and Any. A parameter or nested field
    with a default is optional. The model cannot see or override the arguments that a partial binds.
    """
    declaration = {
        "name": _get_tool_name(function),
        "description": inspect.getdoc(_find_owner(function, "__doc__")),
        "parameters": _build_arguments_decoder(function).schema,
    }
    return {"type": "function", "function": _select_non_empty(declaration)}


def call_tool(call: ToolCall, functions: _Functions) -> Message:
    """Run `call` with validated arguments, and return the tool message to append.

    An unknown name or invalid arguments become the result, for the model to read. The function's own exception
    propagates. A result is a str, or is sent as JSON: JSON values, dataclasses, enums, sets, iterators, and as strings
    the datetime types, Decimal, Fraction, Path and UUID. Any other type is a TypeError.
    """
    _require_type("call", call, ToolCall, "an item of reply.tool_calls")
    return Message.tool(call.id, _serialize_result(_run_call(call, functions)))


def run_tools(
    client: Client,
    params: ChatParameters,
    functions: _Functions,
    *,
    max_rounds: int = 10,
    on_text: Callable[[str], object] | None = None,
    on_reply: Callable[[Completion], object] | None = None,
    catch: tuple[type[Exception], ...] = (),
) -> tuple[Completion, ChatParameters]:
    """Run the model's calls until it makes none. Return the final Completion and the complete conversation.

    functions    replaces the function tools in `params`; tools of other types are kept
    max_rounds   the limit on the number of requests; reaching it is an OutputError
    on_text      if given, each response is streamed, and this receives its text
    on_reply     receives each Completion before its calls run
    catch        the exception classes that become the tool result instead of propagating

    A completion that is empty and cut short, or has the finish reason "tool_calls" and no call, is an OutputError.
    A tool_choice that forces a call applies only to the first round, and is removed from the conversation.

    Any exception carries the conversation as `params`, and passing that back resumes the loop. A function that has
    returned never runs again. Pending calls run first, without `on_reply`, so to approve each call, write a loop around
    call_tool() instead. A call that a later user message skipped gets the result "not run".
    """
    _require_type("params", params, ChatParameters, "a ChatParameters")
    _require_type("max_rounds", max_rounds, int, "an integer")
    _require_range("max_rounds", max_rounds, 1)
    payload = params.build()._payload
    other_tools = [tool for tool in _get_objects(payload, "tools") if "function" not in tool]
    params = params.tools([*other_tools, *map(as_tool, _index_functions(functions).values())] or None)
    params, calls = _close_skipped_calls(params)
    try:
        for round_index in range(max_rounds + 1):
            for call in calls:
                result = _run_call(call, functions, catch)
                content = "Error: the function ran, but its result could not be serialized"
                try:
                    content = _serialize_result(result)
                finally:
                    params = params.append(Message.tool(call.id, content))
            if round_index == max_rounds:
                break
            reply = _request_completion(client, params, on_text)
            calls = reply.tool_calls
            is_unusable = _is_unusable(reply)
            if not is_unusable:
                params = params.append(reply.message).tool_choice(_remove_forced_choice(payload.get("tool_choice")))
            if on_reply:
                on_reply(reply)
            if is_unusable:
                raise OutputError(f"no tool call or final text arrived (finish reason {reply.finish_reason!r})", reply)
            if not calls:
                return reply, params
        raise OutputError(f"the model was still calling tools after max_rounds={max_rounds}", reply)
    except BaseException as error:
        # A nested loop's conversation is replaced, but not the `params` of a database error, for example.
        if isinstance(error, ChatError) or isinstance(getattr(error, "params", params), ChatParameters):
            object.__setattr__(error, "params", params)  # The exception may be a frozen dataclass.
        raise


def _index_functions(functions: _Functions) -> dict[str, Any]:
    """Return `functions` by their tool names."""
    _require_type("functions", functions, _ARRAY, "a list")
    functions_by_name = {}
    for function in functions:
        name = _get_tool_name(function)
        if name in functions_by_name:
            raise ValueError(f"duplicate tool name {name!r} in functions")
        functions_by_name[name] = function
    return functions_by_name


def _find_owner(function: Any, attribute: str) -> Any:
    """Return `function` or, if it is a functools.partial that has no `attribute` of its own, what it calls."""
    while isinstance(function, functools.partial) and attribute not in vars(function):
        function = function.func
    return function


def _get_tool_name(function: Any) -> str:
    owner = _find_owner(function, "__name__")
    if not hasattr(owner, "__name__") or isinstance(owner, type) or inspect.iscoroutinefunction(function):
        raise TypeError(f"a tool must be a named function, not a class or an async function; got {owner!r:.80}")
    return _get_schema_name(owner)


def _build_arguments_decoder(function: Any) -> _TypeDecoder:
    tool_name = _get_tool_name(function)
    parameters = _get_parameters(function)
    annotations = {}
    for name, parameter in parameters.items():
        is_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if parameter.annotation is parameter.empty or not is_keyword:
            raise TypeError(f"{tool_name}.{name} must have an annotation, and accept one value by keyword")
        annotations[name] = parameter.annotation
    namespace = getattr(inspect.unwrap(_find_owner(inspect.unwrap(function), "__globals__")), "__globals__", {})
    # Only these annotations are resolved. Those of the result and of bound arguments may name unimported types.
    annotations = _resolve_annotations(SimpleNamespace(__annotations__=annotations), tool_name, namespace)
    return _build_object_decoder(
        dict, annotations, _find_optional_names(parameters), _Context(tool_name, is_strict=False)
    )


def _run_call(call: ToolCall, functions: _Functions, catch: Any = ()) -> object:
    """Return the function's result, or an error message for the model."""
    functions_by_name = _index_functions(functions)
    if call.name not in functions_by_name:
        return f"Error: there is no tool named {call.name!r:.80}; use one of {list(functions_by_name)}"
    function = functions_by_name[call.name]
    try:
        # Reading call.arguments rejects a truncated call. Parsing them again keeps every digit of a fraction.
        exact_arguments = call.arguments and _try_parse_json(call.arguments_json, Decimal)
        arguments = _build_arguments_decoder(function).decode_value(exact_arguments, coerce=True)
    except OutputError as error:
        return f"Error: {str(error).removeprefix('.')}"
    try:
        result = function(**arguments)
        return list(result) if isinstance(result, Iterator) else result  # A generator runs only when it is consumed.
    except catch as error:
        return f"Error: {type(error).__name__}: {error}"


def _serialize_result(result: Any) -> str:
    if _is_text_part(result):  # From attach().
        result = result["text"]
    return result if isinstance(result, str) else json.dumps(_convert_to_json(result), ensure_ascii=False)


def _convert_to_json(value: Any) -> Any:
    """Convert a tool's result to JSON types, or raise TypeError. The str() of other objects may omit their data."""
    if isinstance(value, enum.Enum):
        return _convert_to_json(value.value)
    if isinstance(value, (str, int, float, NoneType)):
        return value
    if isinstance(value, (list, tuple, Set, Iterator)):
        return list(map(_convert_to_json, value))
    if dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    match value:
        case {"image_url": {"url": _}, "type": _} | {"input_audio": {"data": _}} | {"file": {"file_data": _}}:
            raise TypeError("a tool result cannot be a media part; send it in a Message.user() after the result")
    if isinstance(value, Mapping):
        converted = {str(_convert_to_json(key)): _convert_to_json(item) for key, item in value.items()}
        if len(converted) == len(value):  # Otherwise two keys, such as 1 and "1", have the same text.
            return converted
    if isinstance(value, (date, time_of_day, timedelta, Decimal, Fraction, PurePath, UUID)):
        return str(value)
    raise TypeError(f"a tool result of type {type(value).__name__} cannot be sent without loss; return a str or JSON")


def _request_completion(client: Client, params: ChatParameters, on_text: Callable[[str], object] | None) -> Completion:
    if not on_text:
        return client.complete(params)
    with client.stream(params) as stream:
        for text in stream:
            on_text(text)
        return stream.result()


def _is_unusable(reply: Completion) -> bool:
    """Return whether `reply` can neither continue the loop nor end it."""
    announces_call = str(reply.finish_reason).lower().startswith("tool_")
    is_empty = reply.cut_short and not reply.text.strip()
    return not reply.tool_calls and (announces_call or is_empty)


def _close_skipped_calls(params: ChatParameters) -> tuple[ChatParameters, list[ToolCall]]:
    """Give the result "not run" to each call that a later message skipped, since servers reject a call without one.

    Also return the pending calls: those at the end of the history that have no result yet.
    """
    messages = []
    pending: list[ToolCall] = []
    for message in params.history:
        if message["role"] == "tool":
            pending = [call for call in pending if call.id != message.get("tool_call_id")]
        else:
            messages += [Message.tool(call.id, "Error: this call was not run") for call in pending]
            pending = _parse_tool_calls(message)
        messages.append(message)
    if len({call.id for call in pending if call.id and isinstance(call.id, str)}) < len(pending):
        raise TypeError("each item of tool_calls in messages must have a unique id, as a string")
    return params.messages(messages), pending


def _remove_forced_choice(tool_choice: Any) -> Any:
    """Return a tool_choice that lets the model stop calling tools."""
    if isinstance(tool_choice, Mapping) and "allowed_tools" in tool_choice:
        return {**tool_choice, "allowed_tools": {**tool_choice["allowed_tools"], "mode": "auto"}}
    return tool_choice if tool_choice in ("auto", "none") else None


# --- Command line

_STDIN_NOTICE_DELAY = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status.

    That is 0 for success; 1 for an error, a refusal or a truncated response; 2 for a usage error; and 130 for Ctrl-C.
    --help, --version and a closed pipe raise SystemExit(0) instead.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal keeps its encoding, and escapes other characters.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    try:
        _run_command(_parse_arguments(argv))
    except (ChatError, OSError) as error:
        _print_notice(error)
        return 1
    except (TypeError, ValueError, argparse.ArgumentError) as error:
        _print_notice(error)
        return 2
    except KeyboardInterrupt:
        _print_notice("interrupted")
        return 130
    return 0


def _parse_arguments(argv: Sequence[str] | None) -> Any:
    parser = argparse.ArgumentParser(
        "chatreq",
        description="Send a prompt to a model. The API key, if one is required, comes from OPENAI_API_KEY.",
        exit_on_error=False,
    )
    add = parser.add_argument
    add("prompt", nargs="*", help="the prompt; piped input is appended; with no prompt, a terminal starts a chat")
    add("-m", "--model", default="", help="the model (default: the saved one, else OPENAI_MODEL)")
    add("-s", "--system", help="a system message, which replaces any saved one")
    add("-a", "--attach", action="append", default=[], metavar="FILE", help="an image, audio, PDF or text file")
    add("-o", "--option", action="append", default=[], metavar="FIELD=VALUE", help="any field, as JSON or a string")
    add("-c", "--conversation", metavar="FILE", help="continue the conversation saved in FILE, or start one")
    add("--base-url", metavar="URL", help="the server (default: OPENAI_BASE_URL, else OpenAI)")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="the limit on each wait (default: 600)")
    add("--json", action="store_true", help="print the complete response")
    add("--dry-run", action="store_true", help="print the request body without sending it")
    add("--offline", action="store_true", help="echo the prompt, with no server")
    add("-v", "--verbose", action="store_true", help="log the request and response on standard error")
    add("--version", action="version", version=f"chatreq {__version__}")
    return parser.parse_intermixed_args(argv)


def _run_command(args: Any) -> None:
    """Run one turn, or an interactive chat. A failed turn does not change the conversation."""
    if args.verbose or sys.stderr.isatty():
        logging.basicConfig(format="%(message)s", level="DEBUG" if args.verbose else "INFO", force=True)
    file = _ConversationFile(args.conversation) if args.conversation else None
    params = _apply_arguments(file.load_params() if file else ChatParameters(), args)
    parts = list(map(attach, args.attach))
    client = OfflineClient() if args.offline else Client(args.base_url, timeout=args.timeout)

    def run_turn(prompt: str) -> None:
        nonlocal params
        next_params, _ = _close_skipped_calls(params.append(Message.user(prompt, *parts)))
        defaults: _JsonDict = {"model": "offline", "stream": None if args.json else True}  # These are not saved.
        body = RequestBody(**defaults | next_params._fields)
        if args.dry_run:
            _write_output(f"{json.dumps(body.to_dict(), indent=2)}\n")
            return
        if file:
            file.require_unlocked()
        next_params = next_params.append(_print_response(client, body, args.json).message)
        if file:
            file.save_params(next_params)
        params = next_params
        parts.clear()

    if args.prompt or args.dry_run or not (sys.stdin and sys.stdin.isatty()):
        run_turn(_read_prompt(args))
    else:
        _run_chat(run_turn)


def _apply_arguments(params: ChatParameters, args: Any) -> ChatParameters:
    """Apply -m, -o and -s to a conversation."""
    default_model = os.environ.get("OPENAI_MODEL", "").strip() or None
    params = params.model(args.model.strip() or params._fields.get("model", default_model))
    for option in args.option:
        params = _apply_option(params, option)
    if not (args.offline or "model" in params._fields):
        raise ValueError("no model: pass -m, set OPENAI_MODEL, or try --offline")
    if args.system:
        history = list(params.history)
        if history and history[0]["role"] in ("system", "developer"):
            del history[0]
        params = params.messages([Message.system(args.system), *history])
    return params


def _apply_option(params: ChatParameters, option: str) -> ChatParameters:
    """Apply one -o FIELD=VALUE. An unknown field goes to extra_body."""
    name, separator, text = option.partition("=")
    name = name.strip()
    if not (name and separator):
        raise ValueError(f"-o requires FIELD=VALUE, got {option!r}")
    value = _try_parse_json(text)
    if value is _NOT_JSON:
        value = text
    if name not in _VALIDATORS:
        value = {name: value}
        name = "extra_body"
    if name == "extra_body" and isinstance(value, dict):
        value = params._fields.get(name, {}) | value
    try:
        return _replace_field(params, name, value)
    except TypeError as error:
        raise ValueError(f"""{error}; write the value of -o as JSON, such as true, 0.5 or '"12"'""") from None


def _run_chat(run_turn: Callable[[str], None]) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (It gives input() line editing, and removes the terminal's line length limit.)
    _print_notice('type one line, or several between two """ lines; Ctrl-D exits')
    while True:
        try:
            prompt = input("> " if sys.stdout.isatty() else "").strip()
            if prompt == '"""':
                prompt = "\n".join(itertools.takewhile(lambda line: line.rstrip() != '"""', iter(input, None)))
            if prompt:
                run_turn(prompt)
        except EOFError:
            return
        except (ChatError, KeyboardInterrupt) as error:  # An OSError, such as a failed save, ends the command.
            _print_notice(str(error) or "interrupted")


def _read_prompt(args: Any) -> str:
    piped_text = _read_piped_text(has_prompt=args.prompt or args.attach)
    prompt = "\n\n".join(filter(None, [" ".join(args.prompt), piped_text]))
    if not (prompt.strip() or args.attach):
        raise ValueError("no prompt: pass one as arguments or on standard input (see --help)")
    return prompt


def _read_piped_text(has_prompt: bool) -> str:
    if not sys.stdin or sys.stdin.isatty():
        return ""
    stdin = sys.stdin.buffer
    if isinstance(stdin, io.BufferedReader):
        if has_prompt and os.path.isfile(stdin.fileno()) and stdin.tell():  # A shell's `while read` loop is using it.
            return ""
        timer = threading.Timer(
            _STDIN_NOTICE_DELAY, _print_notice, ["waiting for standard input; add </dev/null to skip it"]
        )
        timer.start()
        try:
            stdin.peek()
        finally:
            timer.cancel()
    return _decode_text(_read_input(stdin, "standard input"), "standard input").rstrip()


def _print_response(client: Client, body: RequestBody, as_json: bool) -> Completion:
    """Send `body` and print the response. Raise ChatError if it fails, is a refusal or is truncated."""
    with client._send_with_retries(body, stream=False) as stream:
        if not as_json:
            _print_stream(stream)
        reply = stream.result()
    message = _get_field(reply.raw["choices"][0], "message", dict)
    if as_json:
        _write_output(f"{json.dumps(reply.raw, indent=2)}\n")
    elif reply.other_choices or _select_non_empty(message, "tool_calls", "function_call", "audio", "images"):
        _print_notice("the response contains more than this text; --json prints all of it")
    if reply.refusal:
        raise OutputError(f"the model refused: {reply.refusal}")
    if reply.cut_short:
        problem = f"the response is truncated (finish reason {reply.finish_reason!r})"
        is_at_limit = str(reply.finish_reason).lower() in ("length", "max_tokens")
        has_user_limit = body.max_tokens or body.max_completion_tokens
        if not (is_at_limit and has_user_limit and reply.text.strip()):
            raise OutputError(problem)
        _print_notice(problem)
    return reply


def _print_stream(stream: Stream) -> None:
    """Print the text, and the reasoning if standard error is a terminal. End each with a newline."""
    reasoning_end = ""
    last_text = "\n"
    try:
        for text, reasoning, _ in stream.chunks():
            if reasoning and sys.stderr.isatty():
                print(reasoning, end="", file=sys.stderr, flush=True)
                reasoning_end = "\n"
            if text:
                sys.stderr.write(reasoning_end)
                reasoning_end = ""
                last_text = text
                _write_output(text)
    finally:
        sys.stderr.write(reasoning_end)
        if not last_text.endswith("\n"):
            _write_output("\n")


def _write_output(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Otherwise the flush at exit also fails.
        if error.errno in (errno.EPIPE, errno.EINVAL):  # The reader closed the pipe. Windows reports EINVAL.
            sys.exit(0)
        raise


def _print_notice(message: object) -> None:
    print("chatreq:", *str(message).split(), file=sys.stderr)


class _ConversationFile:
    """The file of -c. It is replaced only if it has not changed since it was read.

    As in git, the new content goes to FILE.lock, which is created exclusively and then renamed to FILE.
    """

    def __init__(self, name: str):
        self._path = Path(name).resolve()  # Replacing the target keeps a symbolic link.
        self._lock_path = Path(f"{self._path}.lock")
        self._content = self._read_content()

    def load_params(self) -> ChatParameters:
        try:
            params = ChatParameters.from_json(self._content or "{}")
            if self._content and not params.history:
                raise ValueError("it has no valid messages")
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self._path} contains no conversation, and is unchanged: {error}") from None
        return params

    def require_unlocked(self) -> None:
        if self._lock_path.exists():
            raise OSError(f"{self._lock_path} exists; delete it if no other chatreq command is running")

    def save_params(self, params: ChatParameters) -> None:
        content = params.to_json(indent=2).encode()
        self._lock_path.touch(0o600, exist_ok=False)
        try:
            if self._read_content() != self._content:
                raise OSError(f"{self._path} was changed by another process, so this turn is not saved")
            with self._lock_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file)
            if self._content:
                shutil.copymode(self._path, self._lock_path)
            self._lock_path.replace(self._path)
        except BaseException:
            self._lock_path.unlink()
            raise
        self._content = content

    def _read_content(self) -> bytes:
        if self._path.is_file():
            return self._path.read_bytes()
        if self._path.exists() or not os.access(self._path.parent, os.W_OK):
            raise ValueError(f"-c requires a regular file in a writable directory, got {self._path}")
        return b""


if __name__ == "__main__":
    sys.exit(main())
