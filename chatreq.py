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

The file has three parts, and each section starts with "# ---".

    1. Protocol.
       Errors; Messages; Request; Client; Server-sent events; Streaming; Completion
    2. Compatibility and transport.
       Deserialization; Response normalization; Retries; Redaction; Error construction; URLs and proxies;
       Connection pool
    3. Extras, which can be deleted.
       Attachments; Offline client; JSON Schema; Tools; Command line

To follow one streamed call, read these functions of part 1 in order. What they call in part 2 handles sockets,
failures and the differences between servers.

    ChatParameters.build()           validates the request, and returns a RequestBody
    RequestBody._encode_payload()    encodes it as JSON
    Client._build_request()          adds the URL and the Authorization header
    Client._send_request()           POSTs it, and returns a Stream
    Stream._read_chunk()             takes the next Chunk from the parser
    _ResponseParser.parse_lines()    selects JSON or SSE
    _parse_events()                  groups lines into events
    _ChunkAccumulator.add_chunk()    merges the deltas of each event, with _merge_delta()
    _parse_completion()              turns the merged document into a Completion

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
import string
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPConnection, HTTPException, HTTPMessage, HTTPResponse, IncompleteRead
from ipaddress import IPv4Address, IPv6Address, ip_network
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, cast
from urllib.parse import parse_qs, quote, unquote_plus, urlencode, urlsplit
from urllib.request import BaseHandler, OpenerDirector, ProxyHandler, Request, getproxies, proxy_bypass
lazy import logging  # Requires Python 3.15. A lazy import runs on first use, which shortens the start-up.

_HAS_SSL = hasattr(http.client, "HTTPSConnection")
if TYPE_CHECKING or _HAS_SSL:  # A lazy import would make help(chatreq) fail on builds that have no ssl module.
    import ssl

__version__ = "0.4.0"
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

type _ClassInfo = type | tuple[_ClassInfo, ...]  # The second argument of isinstance().

type _BinaryFile = HTTPResponse | io.BytesIO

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


class APIError(ChatError):
    """The server reported an error, or sent data that is not a completion.

    `status` and `headers` are those of the response. `body` is its decoded JSON, or else its text.
    """

    def __init__(
        self, message: str, status: int = 0, body: Any = None, headers: HTTPMessage | _StringMapping | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.body = body
        self.headers = headers or {}


class TransportError(ChatError):
    """No complete response arrived: a connection failure, a timeout, cancellation, truncation or a size limit."""


class OutputError(ChatError):
    """The model's output does not match the request."""

    def __init__(self, message: str, partial: Completion | None = None) -> None:
        super().__init__(message)
        self.partial = partial


# The code that raises the next three does not know the URL or the credentials. Client and Stream convert them.


class _InvalidResponseError(ValueError):
    """The response reports an error or is not a completion. Becomes an APIError."""


class _IncompleteResponseError(Exception):
    """The response is missing, truncated, cancelled or over a size limit. Becomes a TransportError."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.hint = hint


class _ConnectError(_IncompleteResponseError):
    """The connection failed before the server could process the request, and another attempt may succeed."""


_READ_ERRORS = (_InvalidResponseError, _IncompleteResponseError, OSError, HTTPException)


def _require_type(name: str, value: object, expected_type: _ClassInfo, description: str) -> None:
    """Raise TypeError unless `value` is an instance of `expected_type`. As in JSON, a bool is not a number."""
    is_unexpected_bool = type(value) is bool and expected_type is not bool
    if is_unexpected_bool or not isinstance(value, expected_type):
        raise TypeError(f"{name} must be {description}, got {_describe_value(name, value)}")


def _require_range(name: str, value: float, minimum: float, maximum: float = math.inf, hint: str = "") -> None:
    if not minimum <= value <= maximum:
        allowed = f"at least {minimum}" if maximum == math.inf else f"between {minimum} and {maximum}"
        raise ValueError(f"{name} must be {allowed}, got {value}{hint}")


# --- Messages

_MAX_DEPTH = 100
_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False, check_circular=False).encode


def _encode_utf8(text: str) -> bytes:
    """Encode `text` for the server. llama.cpp rejects a lone surrogate, as from os.listdir(), even if it is escaped."""
    try:
        return text.encode()
    except UnicodeEncodeError:  # A round trip through UTF-16 joins surrogate pairs, and replaces lone surrogates.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def _reject_mutation(*args: object, **kwargs: object) -> Any:  # With NoReturn, mypy would skip the caller's next lines.
    raise TypeError("messages and requests are read-only; modify a copy")


class _FrozenDict(_JsonDict):
    """An immutable dict, which requests can share. Unlike a frozendict, it passes isinstance(value, dict)."""

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _reject_mutation

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[type[Self], tuple[_JsonDict]]:
        return type(self), (dict(self),)


class _FrozenList(list[Any]):
    """An immutable list. Unlike a tuple, it can be compared and concatenated with other lists."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _reject_mutation
    append = clear = extend = insert = pop = remove = reverse = sort = _reject_mutation

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[type[Self], tuple[list[Any]]]:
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


def _copy_json(document: _JsonDict) -> _JsonDict:
    """Return a mutable copy of `document`, made of plain dicts and lists."""
    return dict(json.loads(_encode_json(document)))


class Message(_FrozenDict):
    """One message of a conversation, as a read-only dict. A plain dict with a "role" works wherever a Message does."""

    def __init__(self, items: _JsonMapping | Iterable[tuple[str, Any]] = (), /, **fields: Any) -> None:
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
        """Create the result message for the tool call `call_id`.

        A `result` that is not a str is sent as JSON. So is an empty str, because some servers reject empty content.
        """
        _require_type("call_id", call_id, str, "a string")
        if not isinstance(result, str) or result == "":
            result = json.dumps(result, ensure_ascii=False, allow_nan=False)
        return cls(role="tool", tool_call_id=call_id, content=result)

    @functools.cached_property
    def _json(self) -> bytes:
        """The encoded message. Every turn resends the history, and encoding it again would dominate the call."""
        return _encode_utf8(_encode_json(self))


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
    if not isinstance(value, Mapping) or value.keys() != {"type", "text"}:
        return False
    return value["type"] == "text" and isinstance(value["text"], str)


# --- Request


_UNKNOWN_FIELD_HINT = "check its spelling, or use extra_body, query_params or Client(timeout=..., headers=...)"
_EXTRA_BODY_HINT = "; use extra_body if your server accepts this value"


class _Constraint(NamedTuple):
    """The values that a field accepts. The range applies to each number, or to the length of a list."""

    description: str
    value_type: _ClassInfo
    minimum: float
    maximum: float
    item_type: _ClassInfo | None

    def validate_value(self, name: str, value: Any) -> None:
        _require_type(name, value, self.value_type, self.description)
        if self.item_type is not None:
            self._validate_items(name, value, self.item_type)
        if isinstance(value, _NUMBER):
            _require_range(name, value, self.minimum, self.maximum, _EXTRA_BODY_HINT)
        elif isinstance(value, _ARRAY):
            _require_range(f"the length of {name}", len(value), self.minimum, self.maximum, _EXTRA_BODY_HINT)

    def _validate_items(self, name: str, value: Iterable[Any], item_type: _ClassInfo) -> None:
        items = value.values() if isinstance(value, Mapping) else value
        for item in items:
            _require_type(name, item, item_type, self.description)
            if isinstance(item, _NUMBER):
                _require_range(name, item, self.minimum, self.maximum, _EXTRA_BODY_HINT)


def _declare_field(
    description: str,
    value_type: _ClassInfo,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    item_type: _ClassInfo | None = None,
) -> Any:
    """Return a dataclass field that is unset by default, and has a _Constraint."""
    constraint = _Constraint(description, value_type, minimum, maximum, item_type)
    return dataclasses.field(default=None, metadata={"constraint": constraint})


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
    prompt_cache_options: _JsonMapping | None = _declare_field("a dict", Mapping)
    prompt_cache_retention: str | None = _declare_field("a string", str)
    moderation: _JsonMapping | None = _declare_field("a dict", Mapping)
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
        return _copy_json(self._payload)

    @classmethod
    def from_dict(cls, body: _JsonMapping) -> Self:
        """Read a JSON body. Unknown keys and invalid values go to extra_body, and null means unset."""
        return cls(**_deserialize_fields(body))

    def __repr__(self) -> str:
        return _format_request("RequestBody", vars(self))

    @property
    def _payload(self) -> _JsonDict:
        """The JSON body, as a new dict of immutable values."""
        fields = _omit_nulls(vars(self))
        fields.pop("query_params", None)
        return _merge_extra_body(fields)

    def _encode_payload(self, stream: bool) -> bytes:
        """Return the bytes to POST. If `stream` is true, they request an SSE response."""
        payload = self._payload
        if stream:
            payload["stream"] = True
        if not payload.get("stream"):
            payload.pop("stream_options", None)
        if payload["messages"] is not self.messages:  # extra_body has replaced them.
            return _encode_utf8(_encode_json(payload))
        # Each Message keeps its JSON, so only the other fields are encoded here.
        messages = b",".join([message._json for message in payload.pop("messages")])
        other_fields = _encode_utf8(_encode_json(payload)).removesuffix(b"}")
        return b"".join([other_fields, b',"messages":[', messages, b"]}"])


_CONSTRAINTS: dict[str, _Constraint] = {
    field.name: field.metadata["constraint"] for field in dataclasses.fields(RequestBody)
}


def _validate_fields(fields: _JsonMapping) -> _JsonDict:
    """Validate each field that is not None, and return those fields with immutable values."""
    validated = {}
    for name, value in fields.items():
        if name not in _CONSTRAINTS:
            raise TypeError(f"{name!r} is not a request field; {_UNKNOWN_FIELD_HINT}")
        if value is None:
            continue
        _CONSTRAINTS[name].validate_value(name, value)
        validated[name] = _freeze_field(name, value)
    return validated


def _freeze_field(name: str, value: Any) -> Any:
    if name == "messages":
        return value if type(value) is _History else _History(map(_coerce_message, value))
    if name == "logit_bias":  # Token ids are integers, but JSON keys are strings.
        value = {str(token) if type(token) is int else token: bias for token, bias in value.items()}
    return _freeze_json(name, value)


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

    def __init__(self, model: str | None = None, messages: _JsonMappings | None = None, **fields: Any) -> None:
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
        history = _History([*self.history, *map(_coerce_message, messages)])
        return self.messages(history or None)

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
        if isinstance(text, str):
            text = text.removeprefix("\ufeff")  # json.loads() accepts a byte order mark only in bytes.
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the saved request is not JSON in UTF-8: {error}") from None
        return cls(**_deserialize_fields(document))

    def __repr__(self) -> str:
        return _format_request("ChatParameters", self._fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChatParameters) and self._fields == other._fields

    def __hash__(self) -> int:
        return hash(_FrozenDict(self._fields))

    def _replace_field(self, name: str, value: object) -> Self:
        """Return a copy in which the field `name` has `value`."""
        fields = dict(self._fields)
        extra_body = dict(fields.get("extra_body", {}))
        if name in extra_body:  # That key would override the new value.
            del extra_body[name]
            fields["extra_body"] = extra_body or None
        fields.pop(name, None)
        fields |= _validate_fields({name: value})  # The constructor alone would accept empty messages.
        return type(self)(**fields)

    # The rest of the class is one method per field.

    def model(self, value: str | None) -> Self:
        """Set the model's name. It is required, and has no default."""
        return self._replace_field("model", value)

    def messages(self, value: _JsonMappings | None) -> Self:
        """Replace the conversation with at least one message. To extend it, use append()."""
        return self._replace_field("messages", value)

    def temperature(self, value: float | None) -> Self:
        """Set the sampling temperature, in [0, 2]. Higher values make the output more random."""
        return self._replace_field("temperature", value)

    def top_p(self, value: float | None) -> Self:
        """Set the probability mass for nucleus sampling, in [0, 1]."""
        return self._replace_field("top_p", value)

    def frequency_penalty(self, value: float | None) -> Self:
        """Set the penalty for each previous occurrence of a token, in [-2, 2]."""
        return self._replace_field("frequency_penalty", value)

    def presence_penalty(self, value: float | None) -> Self:
        """Set the penalty for a token that has occurred at least once, in [-2, 2]."""
        return self._replace_field("presence_penalty", value)

    def logit_bias(self, value: Mapping[Any, float] | None) -> Self:
        """Set a mapping from token id (int or str) to a bias in [-100, 100], which is added to that token's logit."""
        return self._replace_field("logit_bias", value)

    def logprobs(self, value: bool | None) -> Self:
        """Set whether the response includes the log probability of each output token."""
        return self._replace_field("logprobs", value)

    def top_logprobs(self, value: int | None) -> Self:
        """Set the number of alternatives reported for each token, in [0, 20]. Requires logprobs(True)."""
        return self._replace_field("top_logprobs", value)

    def max_tokens(self, value: int | None) -> Self:
        """Set the output token limit, by its older name. Older servers accept only this field."""
        return self._replace_field("max_tokens", value)

    def max_completion_tokens(self, value: int | None) -> Self:
        """Set the output token limit, reasoning included. OpenAI's reasoning models accept only this field."""
        return self._replace_field("max_completion_tokens", value)

    def n(self, value: int | None) -> Self:
        """Set the number of choices to generate. They are returned in Completion.choices."""
        return self._replace_field("n", value)

    def seed(self, value: int | None) -> Self:
        """Set the random seed, for best-effort deterministic sampling."""
        return self._replace_field("seed", value)

    def stop(self, value: str | Sequence[str] | None) -> Self:
        """Set one stop sequence, or a list of up to 4. Generation ends before the first match."""
        return self._replace_field("stop", value)

    def stream(self, value: bool | None) -> Self:
        """Set whether Client.complete() requests an SSE response. Client.stream() always does."""
        return self._replace_field("stream", value)

    def stream_options(self, value: _JsonMapping | None) -> Self:
        """Set options such as {"include_usage": True}. They are sent only with a streaming request."""
        return self._replace_field("stream_options", value)

    def response_format(self, value: _JsonMapping | None) -> Self:
        """Set the output format, an object whose "type" is "text", "json_object" or "json_schema"."""
        return self._replace_field("response_format", value)

    def tools(self, value: _JsonMappings | None) -> Self:
        """Set the tool definitions, such as {"type": "function", "function": {"name": ..., "parameters": ...}}."""
        return self._replace_field("tools", value)

    def tool_choice(self, value: str | _JsonMapping | None) -> Self:
        """Set whether the model calls a tool ("none", "auto" or "required"), or an object that selects one."""
        return self._replace_field("tool_choice", value)

    def parallel_tool_calls(self, value: bool | None) -> Self:
        """Set whether one completion may contain several tool calls."""
        return self._replace_field("parallel_tool_calls", value)

    def functions(self, value: _JsonMappings | None) -> Self:
        """Set function definitions in the format that preceded tools. A call is in reply.message["function_call"]."""
        return self._replace_field("functions", value)

    def function_call(self, value: str | _JsonMapping | None) -> Self:
        """Set the selection among functions(): "none", "auto" or {"name": ...}."""
        return self._replace_field("function_call", value)

    def reasoning_effort(self, value: str | None) -> Self:
        """Set how much a reasoning model reasons, such as "low" or "high"."""
        return self._replace_field("reasoning_effort", value)

    def verbosity(self, value: str | None) -> Self:
        """Set the level of detail in the output, such as "low" or "high"."""
        return self._replace_field("verbosity", value)

    def service_tier(self, value: str | None) -> Self:
        """Set the server's processing tier, such as "flex" or "priority"."""
        return self._replace_field("service_tier", value)

    def modalities(self, value: Sequence[str] | None) -> Self:
        """Set the output types, such as ["text", "audio"]. "audio" requires audio()."""
        return self._replace_field("modalities", value)

    def audio(self, value: _JsonMapping | None) -> Self:
        """Set the "voice" and "format" of audio output."""
        return self._replace_field("audio", value)

    def prediction(self, value: _JsonMapping | None) -> Self:
        """Set the predicted output, as {"type": "content", "content": ...}, to speed up small edits."""
        return self._replace_field("prediction", value)

    def web_search_options(self, value: _JsonMapping | None) -> Self:
        """Enable web search with these options. An empty object selects the server's defaults."""
        return self._replace_field("web_search_options", value)

    def store(self, value: bool | None) -> Self:
        """Set whether the server stores the completion."""
        return self._replace_field("store", value)

    def metadata(self, value: _StringMapping | None) -> Self:
        """Set the tags of a stored completion."""
        return self._replace_field("metadata", value)

    def user(self, value: str | None) -> Self:
        """Set the end user's identifier. This adds no message: for that, use append(Message.user(text))."""
        return self._replace_field("user", value)

    def safety_identifier(self, value: str | None) -> Self:
        """Set the end user's identifier for the server's abuse detection."""
        return self._replace_field("safety_identifier", value)

    def prompt_cache_key(self, value: str | None) -> Self:
        """Set the key that groups requests with a common prefix, for the server's prompt cache."""
        return self._replace_field("prompt_cache_key", value)

    def prompt_cache_options(self, value: _JsonMapping | None) -> Self:
        """Set the options of the server's prompt cache, such as {"ttl": "30m"}."""
        return self._replace_field("prompt_cache_options", value)

    def prompt_cache_retention(self, value: str | None) -> Self:
        """Set how long the prompt cache is kept, such as "24h". This field preceded prompt_cache_options()."""
        return self._replace_field("prompt_cache_retention", value)

    def moderation(self, value: _JsonMapping | None) -> Self:
        """Set the "model" and "policy" with which the server moderates the input and the output."""
        return self._replace_field("moderation", value)

    def extra_body(self, value: _JsonMapping | None) -> Self:
        """Set keys that are merged last into the body, validated only as JSON. Replaces any previous extra_body."""
        return self._replace_field("extra_body", value)

    def query_params(self, value: _StringMapping | None) -> Self:
        """Set query parameters for the URL. They are never part of the body."""
        return self._replace_field("query_params", value)


# --- Client


class _Request(Request):
    """The POST of one attempt, with the caller's `cancel` event and the credentials that diagnostics must redact."""

    timeout: float  # pyright: ignore[reportIncompatibleVariableOverride]  (The opener sets it, and never to None.)

    def __init__(
        self,
        url: str,
        data: bytes,
        headers: dict[str, str],
        api_key: str,
        extra_body: _JsonMapping | None,
        cancel: threading.Event | None,
    ) -> None:
        # origin_req_host is only for cookies, and its default costs another parse of the URL.
        super().__init__(url, data, headers, origin_req_host="", method="POST")
        self.body = data  # Unlike `data`, it is always bytes.
        self.cancel = cancel
        self._api_key = api_key
        self._extra_body = extra_body

    def build_redactor(self) -> Callable[[str], str]:
        """Return a function that redacts the credentials. They include the proxy's, once ProxyHandler has run."""
        query = parse_qs(self.full_url.partition("?")[2])
        credentials = _find_credentials([self.headers, query, self._extra_body])
        if self._api_key:
            credentials.add(self._api_key)
        return _build_redactor(credentials)


def _raise_if_cancelled(cancel: threading.Event | None) -> None:
    if cancel is not None and cancel.is_set():
        raise _IncompleteResponseError(_CANCELLED)


class Client:
    """Sends requests to one server, and reuses its connections. It is thread-safe, fork-safe and picklable.

    base_url      defaults to OPENAI_BASE_URL, else OpenAI's URL
    api_key       a string, or a function that is called before each attempt; defaults to OPENAI_API_KEY, but only if
                  base_url has the origin of the default URL
    timeout       the limit, in seconds, on the wait for a complete JSON response or for a stream's next non-empty chunk
    retries       the number of further attempts after a failed connection or the status 408, 409, 429 or 5xx
    headers       further headers for each request
    ssl_context   replaces the default TLS settings and CA certificates

    A pickled client contains its API key. A client with an ssl_context cannot be pickled, and is not fork-safe.
    With any client, a child that is forked while another thread is inside OpenSSL can, rarely, deadlock there.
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
    ) -> None:
        _require_type("timeout", timeout, _NUMBER, "a number of seconds")
        _require_range("timeout", timeout, 0.001, 1_000_000)  # Sockets reject very large timeouts.
        _require_type("retries", retries, int, "an integer")
        _require_range("retries", retries, 0)
        self._url = _resolve_url(base_url)  # Its path ends in /chat/completions.
        if api_key is None:
            api_key = _read_environment(self._url, "OPENAI_API_KEY")
        if not callable(api_key):
            api_key = _validate_header_value("api_key (or OPENAI_API_KEY)", api_key)
        self._api_key = api_key
        self._headers = _build_headers(self._url, headers or {})
        self._timeout = timeout
        self._retries = retries
        self._opener: OpenerDirector = _Opener(self._url, ssl_context)

    def complete(self, params: ChatParameters | RequestBody, *, cancel: threading.Event | None = None) -> Completion:
        """Send a request and return the Completion. Raises ChatError.

        Once `cancel` is set, nothing more is sent. Within about 0.1 s, the call closes its connection and raises a
        TransportError, with any text so far in `partial`. Connecting and uploading are not interrupted. Many calls may
        share one event, since chatreq never sets it.
        """
        return self._open_stream(params, cancel, stream=False).result()  # A Stream also reads a JSON response.

    def stream(self, params: ChatParameters | RequestBody, *, cancel: threading.Event | None = None) -> Stream:
        """Send a streaming request and return its Stream. Raises ChatError, here or during iteration.

        `cancel` works as in complete(), until the stream has ended.
        """
        return self._open_stream(params, cancel, stream=True)

    def _open_stream(
        self, params: ChatParameters | RequestBody, cancel: threading.Event | None, stream: bool
    ) -> Stream:
        _require_type("params", params, (ChatParameters, RequestBody), "a ChatParameters or a RequestBody")
        if cancel is not None:
            _require_type("cancel", cancel, threading.Event, "a threading.Event")
        body = params.build() if isinstance(params, ChatParameters) else params
        return self._send_with_retries(body, body._encode_payload(stream), cancel)

    def _send_with_retries(self, body: RequestBody, data: bytes, cancel: threading.Event | None) -> Stream:
        retry_count = 0
        while True:
            can_retry = retry_count < self._retries
            request = self._build_request(body, data, cancel)  # ProxyHandler modifies a request, so it is not reused.
            try:
                return self._send_request(request)
            except APIError as error:
                if not (can_retry and _should_retry(error)):
                    raise
                reason = str(error)
                delay = _find_requested_delay(error) or _calculate_backoff(retry_count)
            except _IncompleteResponseError as failure:
                if not (can_retry and isinstance(failure, _ConnectError)):
                    raise _make_transport_error(request, failure) from failure.__cause__
                reason = str(_make_transport_error(request, failure))
                delay = _calculate_backoff(retry_count)
            retry_count += 1
            logging.getLogger("chatreq").info("retry %d of %d in %.1f s: %s", retry_count, self._retries, delay, reason)
            _wait_for_retry(request, delay)

    def _build_request(self, body: RequestBody, data: bytes, cancel: threading.Event | None) -> _Request:
        api_key = self._api_key
        if callable(api_key):
            api_key = _validate_header_value("api_key", api_key())
        headers = {"Content-Type": "application/json"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        headers = _select_non_empty(headers | self._headers)  # An empty value removes a header.
        url = _add_query_params(self._url, body.query_params or {})
        return _Request(url, data, headers, api_key, body.extra_body, cancel)

    def _send_request(self, request: _Request) -> Stream:
        """POST `request` once. Return a Stream as soon as the headers of a successful response have arrived."""
        _raise_if_cancelled(request.cancel)
        _log_request(request)
        response: _Response = self._opener.open(request, timeout=self._timeout)
        _log_traffic(request, f"< HTTP {response.status}")
        if response.status >= 300:
            raise _make_api_error(request, response, _read_error_body(request, response))
        return Stream(request, response)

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
# llama.cpp sends an "error" field. Other servers append a bare JSON error, whose lines parse as the other fields here.
_ERROR_FIELDS = {"error", '{"error"', '"error"', '"message"'}


def _find_first_line(lines: Iterator[str]) -> str:
    """Consume and return the first line that is neither blank nor a comment. Return "" if there is none."""
    for line in lines:
        line = line.lstrip(_PADDING)
        if line and not line.startswith(":"):
            return line
    return ""


def _is_field_line(line: str) -> bool:
    """Return whether `line` starts with a field name, as in "data: 1" or "X-Id: 1". JSON and HTML do not."""
    name, _, _ = line.partition(":")
    return name.rstrip().replace("-", "_").isidentifier()


def _parse_events(lines: Iterable[str]) -> Iterator[tuple[str, str, bool]]:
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
    if data_lines:
        yield event_type, "\n".join(data_lines), False


# --- Streaming

# The strings that arrive in fragments. Any other, such as "role" or "name", is repeated in full.
_TEXT_KEYS = {"content", "refusal", "reasoning", "reasoning_content", "thinking", "text", "summary", "transcript"}
_FRAGMENT_KEYS = _TEXT_KEYS | {"arguments", "input", "data"}
# Some servers send these strings as objects, which are read as their JSON text.
_CONTENT_KEYS = {"content", "text"}
_JSON_TEXT_KEYS = _CONTENT_KEYS | {"arguments"}
_MAX_CHOICES = 1024


class _Response(Protocol):
    """What a Stream needs from an HTTP response whose headers have arrived."""

    status: int
    headers: HTTPMessage
    body: _BinaryFile

    def reset_timeout(self) -> None:
        """Restore the full duration of the timeout."""

    def release(self) -> None:
        """Return the connection to the pool, after a complete response."""

    def close(self) -> None:
        """Close the connection, unless it was released. This tells the server to stop generating."""


class Chunk(NamedTuple):
    """One event of a stream: the `text` and `reasoning` that it adds to the first choice, and its `raw` JSON."""

    text: str
    reasoning: str
    raw: _JsonDict


class Stream:
    """A response in progress, from Client.stream().

    close(), leaving a `with` block, or dropping the last reference closes the connection of an unfinished stream. Only
    one thread at a time may read a stream, but any thread may close it.
    """

    def __init__(self, request: _Request, response: _Response) -> None:
        self._request = request
        self._response = response
        # The parser rejects invalid UTF-8 later, so that the events before it are still delivered.
        # The wrapper is an attribute because dropping it closes the body, which release() still has to read.
        self._lines = io.TextIOWrapper(response.body, "utf-8", "surrogateescape")
        lines = _log_lines(request, self._lines) if _is_logging_traffic() else self._lines
        self._parser = _ResponseParser(response.headers)
        self._updates = self._parser.parse_lines(lines)
        self._completion: Completion | None = None
        self._is_closed = False

    def __iter__(self) -> Iterator[str]:
        """Yield the text of the first choice as it arrives."""
        for chunk in self.chunks():
            if chunk.text:
                yield chunk.text

    def chunks(self) -> Iterator[Chunk]:
        """Yield a Chunk for each event that has choices or usage. A JSON response is one Chunk."""
        while self._completion is None:
            try:
                chunk = self._read_chunk()
            except _READ_ERRORS as failure:
                self.close()
                raise self._convert_failure(failure) from _find_cause(failure)
            except BaseException:  # KeyboardInterrupt, for example, may have lost an event.
                self.close()
                raise
            if chunk is not None:
                yield chunk

    def result(self) -> Completion:
        """Read the remainder and return the Completion. Raises ChatError if the stream failed or was closed early."""
        for _ in self.chunks():
            pass
        assert self._completion is not None, "chunks() sets it or raises"
        return self._completion

    @property
    def partial(self) -> Completion:
        """The Completion received so far."""
        return self._parser.build_partial()

    def close(self) -> None:
        """Close the connection, unless the stream has ended. Another thread may call this to interrupt a read."""
        self._is_closed = True
        self._response.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _read_chunk(self) -> Chunk | None:
        """Return the next Chunk. At the end of the response, store the Completion and release the connection."""
        _raise_if_cancelled(self._request.cancel)  # The socket's reader checks too, but lines may be buffered.
        if self._is_closed:
            raise _IncompleteResponseError(_CLOSED)
        update = next(self._updates, None)
        if update is None:
            self._completion, last_chunk = self._parser.finish_response()
            self._response.release()
            return last_chunk
        chunk, has_progress = update
        if has_progress:
            self._response.reset_timeout()
        return chunk

    def _convert_failure(self, failure: Exception) -> ChatError:
        """Return the public error for `failure`, with the Completion so far."""
        error: ChatError
        if isinstance(failure, _InvalidResponseError):
            error = _make_api_error(self._request, self._response, self._parser.last_data, failure)
        else:
            error = _make_transport_error(self._request, failure)
        partial = self.partial
        if partial.raw or partial.text:
            error.partial = partial
        return error


class _ResponseParser:
    """Turns the lines of a JSON or SSE body into Chunks and one Completion. It does no I/O."""

    def __init__(self, headers: HTTPMessage) -> None:
        self._headers = headers
        self._accumulator = _ChunkAccumulator()
        self._json_body: _JsonDict | None = None
        self._has_done_event = False
        self.last_data = ""  # The text that is being parsed, for an APIError to quote.

    def parse_lines(self, lines: Iterator[str]) -> Iterator[tuple[Chunk, bool]]:
        """Yield each event's Chunk, and whether it changed a choice. Then finish_response() gives the Completion."""
        # Servers send wrong content types, so the body itself selects the format.
        first_line = _find_first_line(lines)
        self.last_data = first_line
        lines = itertools.chain([first_line], lines)
        if _is_field_line(first_line):
            yield from self._parse_sse_body(lines)
        elif first_line:
            self._parse_json_body(lines)

    def finish_response(self) -> tuple[Completion, Chunk | None]:
        """Return the Completion, or raise if it is incomplete. If no event had its text, also return it as a Chunk."""
        try:
            document = self._json_body
            if document is None:
                document = self._accumulator.build_document(self._has_done_event)
            completion = _parse_completion(document, self._headers)
        except (ValueError, RecursionError) as cause:  # Invalid base64, for example, or extreme nesting.
            raise _InvalidResponseError(str(cause)) from cause
        has_unseen_text = completion.text and not self._accumulator.text
        if self._json_body is not None or has_unseen_text:
            return completion, Chunk(completion.text, completion.reasoning, document)
        return completion, None

    def build_partial(self) -> Completion:
        """Return the Completion so far."""
        try:
            snapshot = self._json_body or self._accumulator.build_snapshot()
            return _parse_completion(_remove_error_fields(snapshot), self._headers, is_partial=True)
        except ValueError, RecursionError, _IncompleteResponseError:  # Keep the text, even if other fields are invalid.
            return _parse_choice({"text": self._accumulator.text}, {}, {}, self._headers, is_partial=True)

    def _parse_json_body(self, lines: Iterator[str]) -> None:
        # Joining all the lines at once would keep each one in memory as an object.
        blocks = ["".join(batch) for batch in itertools.batched(lines, 1000, strict=False)]
        self.last_data = "".join(blocks).strip()
        self._json_body = _decode_json(self.last_data)
        _reject_reported_error(self._json_body)

    def _parse_sse_body(self, lines: Iterator[str]) -> Iterator[tuple[Chunk, bool]]:
        has_event = False
        for event_type, data, is_terminated in _parse_events(lines):
            has_event = True
            data = data.strip()
            if data == "[DONE]":
                self._has_done_event = True
                return
            if _is_keepalive(event_type, data):
                continue
            chunk, has_progress = self._parse_event(event_type, data, is_terminated)
            if chunk is not None:
                yield chunk, has_progress
        if not has_event:
            raise _InvalidResponseError("the body has neither JSON nor an event")

    def _parse_event(self, event_type: str, data: str, is_terminated: bool) -> tuple[Chunk | None, bool]:
        self.last_data = data
        if event_type == "error":
            raise _InvalidResponseError("the server sent an error event")
        try:
            document = _decode_json(data)
            update = self._accumulator.add_chunk(document)
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as cause:
            # Checking each field first would cost a fifth of the speed. The cause keeps a bug in this file visible.
            if not is_terminated:
                raise _IncompleteResponseError(_TRUNCATED) from cause
            raise _InvalidResponseError(f"invalid event: {cause}") from cause
        if "error" in data:  # This prefilter is much faster than inspecting every chunk.
            _reject_reported_error(document)
        return update


class _ChunkAccumulator:
    """Merges each chunk into the document that a non-streaming request would have returned."""

    def __init__(self) -> None:
        self._top_level_fields: _JsonDict = {}
        self._choices: dict[int, _JsonDict] = defaultdict(dict)
        self._text_fragments: list[str] = []
        self._ends_with_chunk = True  # A last event that is not a chunk may be an error, in an unknown format.
        self._ends_with_usage = False  # Usage in a last chunk that adds nothing else is a sign of completion.

    @property
    def text(self) -> str:
        """The text of all the Chunks so far."""
        return "".join(self._text_fragments)

    def add_chunk(self, document: _JsonDict) -> tuple[Chunk | None, bool]:
        """Merge one event's JSON. Return its Chunk (None if it is not one), and whether it changed a choice."""
        for key, value in document.items():
            if value:  # Top-level fields, such as "id" and "usage", take the last non-empty value.
                self._top_level_fields[key] = value
        choices = document.get("choices")
        if choices is None and "usage" not in document:
            self._ends_with_chunk &= document.get("type") == "ping"  # A keepalive changes nothing.
            return None, False
        self._ends_with_chunk = True
        text = ""
        reasoning = ""
        has_progress = False
        for choice in choices or ():
            index = choice.get("index") or 0
            has_progress |= _merge_delta(self._choices[index], choice)
            if len(self._choices) > _MAX_CHOICES:
                raise _IncompleteResponseError(_TOO_MANY_CHOICES)
            delta = choice.get("delta")
            if not delta or index != 0:
                continue
            if len(delta) == 1 and type(delta.get("content")) is str:  # Most deltas are only text or only calls.
                text += delta["content"]
            elif len(delta) > 1 or "tool_calls" not in delta:
                text += _extract_text(delta)
                reasoning += _extract_reasoning(delta)
        if text:
            self._text_fragments.append(text)
        self._ends_with_usage = not has_progress and bool(_find_usage(document))
        return Chunk(text, reasoning, document), has_progress

    def build_snapshot(self) -> _JsonDict:
        """Return the document so far."""
        if not self._choices:
            return self._top_level_fields
        choices = [_build_choice(merged) for merged in self._choices.values()]
        return self._top_level_fields | {"object": "chat.completion", "choices": _sort_choices(choices)}

    def build_document(self, has_done_event: bool) -> _JsonDict:
        """Return the document after the last event, or raise if the stream is not complete."""
        document = self.build_snapshot()
        choices = _get_objects(document, "choices")
        if choices and all(choice.get("finish_reason") for choice in choices):
            return document
        if not self._ends_with_chunk:
            raise _InvalidResponseError("the last event is not a chunk")
        if has_done_event and not choices:
            raise _InvalidResponseError("the stream has no choices")
        # [DONE] alone proves nothing, because gateways also send it after an upstream failure.
        if has_done_event and len(choices) == 1:
            if self._ends_with_usage or _has_end_marker(choices[0]["message"]):
                return document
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
        is_empty = not value and not (key in _CONTENT_KEYS and value == {})  # As content, {} is the text "{}".
        if is_empty:
            target.setdefault(key, value)  # An empty value never overwrites.
            continue
        previous = target.get(key)
        if type(value) is dict and key not in _JSON_TEXT_KEYS:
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


def _build_choice(merged: _JsonDict) -> _JsonDict:
    """Convert a merged choice to the non-streaming format, where its "delta" is its "message"."""
    choice: _JsonDict = _join_fragments(merged)
    delta = _get_field(choice, "delta", dict)
    choice.pop("delta", None)
    # Some servers send a message beside the deltas, or instead of them. Non-empty deltas take precedence.
    message = delta | _get_field(choice, "message", dict)
    message |= _select_non_empty(delta)
    for call in _get_objects(message, "tool_calls"):
        call.pop("index", None)
    choice["message"] = message
    return choice


# --- Completion

_NORMAL_FINISH_REASONS = {
    "",  # Some servers send none.
    "stop",
    "stop_sequence",
    "tool_call",
    "tool_calls",
    "tool_use",
    "function_call",
    "eos",
    "eos_token",
    "end_turn",
    "complete",
    "completed",
}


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
        return _parse_arguments_json(self)

    def __repr__(self) -> str:
        return f"ToolCall({self.id!r}, {self.name!r}, {self.arguments_json!r})"


def _parse_arguments_json(call: ToolCall, parse_float: type = float) -> _JsonDict:
    arguments = _try_parse_json(call.arguments_json, parse_float)
    if not isinstance(arguments, dict) or arguments.keys() == {_INVALID_JSON_KEY}:
        raise OutputError(f"the arguments of {call.name} are not a complete JSON object: {call.arguments_json:.200}")
    return arguments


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
        """Parse the text as JSON; else what follows `</think>` or `</reasoning>`; else the one JSON code block in that.

        Raises OutputError.
        """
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
    usage = _find_usage(document)
    first, *others = [_parse_choice(choice, document, usage, headers, is_partial) for choice in _sort_choices(choices)]
    if others:
        return copy.replace(first, other_choices=tuple(others))
    return first


def _sort_choices(choices: list[_JsonDict]) -> list[_JsonDict]:
    return sorted(choices, key=lambda choice: _get_field(choice, "index", int))


def _parse_choice(
    choice: _JsonDict, document: _JsonDict, usage: _JsonDict, headers: HTTPMessage, is_partial: bool
) -> Completion:
    message = _find_message(choice)
    finish_reason = _find_finish_reason(choice)
    if not (message or finish_reason or is_partial):
        raise _InvalidResponseError("a choice has no message, delta, text or finish_reason")
    cut_short = is_partial or finish_reason.lower() not in _NORMAL_FINISH_REASONS
    history_message = _normalize_message(message, cut_short)
    return Completion(
        text=_extract_text(message),
        reasoning=_extract_reasoning(message),
        refusal=_get_field(message, "refusal", str),
        finish_reason=finish_reason or None,
        cut_short=cut_short,
        tool_calls=_parse_tool_calls(history_message),
        logprobs=_find_logprobs(choice),
        audio=_decode_audio(message),
        usage=usage,
        headers=headers,
        message=history_message,
        raw=document,
    )


def _parse_tool_calls(message: Message) -> list[ToolCall]:
    calls = []
    for call in _get_objects(message, "tool_calls"):
        tool = _get_field(call, "custom", dict)
        if tool:
            arguments_json = _encode_json(tool)
        else:
            tool = _get_field(call, "function", dict)
            arguments_json = _extract_text(tool, "arguments")
        calls.append(ToolCall(call.get("id", ""), _get_field(tool, "name", str), arguments_json))
    return _FrozenList(calls)


def _get_field[T](parent: _JsonMapping, key: str, expected_type: type[T]) -> T:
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
    if document.keys() == {_FIELDS_KEY} and isinstance(document[_FIELDS_KEY], Mapping):
        try:
            return _validate_fields(document[_FIELDS_KEY])
        except TypeError, ValueError:
            pass  # It is an ordinary unknown key.
    payload = _omit_nulls(document)
    excluded_names = {"extra_body", *_find_unmet_requirements(payload)}  # Some servers have a key "extra_body".
    fields: _JsonDict = {}
    for name, value in payload.items():
        if name in excluded_names:
            continue
        try:
            fields |= _validate_fields({name: value})
        except TypeError, ValueError:
            pass  # An unknown name or an invalid value goes to extra_body.
    extra_body = {name: value for name, value in payload.items() if name not in fields}
    return fields | _validate_fields({"extra_body": extra_body or None})


# --- Response normalization

_INVALID_JSON_KEY = "invalid_json"  # Invalid arguments are sent back under this key.
_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_NOT_JSON = sentinel("_NOT_JSON")
_REASONING_KEYS = ("reasoning", "reasoning_content", "reasoning_details", "reasoning_items", "thinking_blocks")
# Servers reject a history that lacks one of these keys, or lose state. Others reject a key that they did not send.
_HISTORY_KEYS = ("content", "refusal", "function_call", "extra_content", "provider_specific_fields", *_REASONING_KEYS)
_REASONING_END_TAGS = ("</think>", "</reasoning>")
_CODE_BLOCK_OR_REASONING_TAG = r"""(?x)
    (?P<reasoning_tag> <think> | <reasoning> )
    | ```+ [ ]* (?: [a-zA-Z]\w* )?                                  # The opening fence, with an optional language.
      (?P<code> (?: "(?:[^"\\\n]+|\\.)*"? | [^"`]+ | `(?!``) )* )   # Backticks in a string do not close the block.
      (?P<closing_fence> `* )
"""
_get_json_decoder = functools.cache(json.JSONDecoder)
_decode_json_prefix = _get_json_decoder().raw_decode  # Per chunk, json.loads() adds two calls and two regex searches.


def _has_surrogate(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def _decode_json(text: str) -> _JsonDict:
    """Decode a JSON object from the server, with no surrounding whitespace."""
    if not text.isascii() and _has_surrogate(text):  # Stream decodes each invalid byte as a surrogate.
        raise _InvalidResponseError("invalid UTF-8")
    try:
        document, end = _decode_json_prefix(text)
    except (ValueError, RecursionError) as cause:
        raise _InvalidResponseError(f"invalid JSON: {cause}") from cause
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


def _walk_strings(value: object) -> Iterator[tuple[str, str]]:
    """Yield each string in a JSON value, at any depth, with its own key. The items of a list have the list's key."""
    pending = [("", value)]  # Recursion would fail on deeply nested data from a server.
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            pending.extend(value.items())
        elif isinstance(value, list):
            pending.extend((key, item) for item in value)
        elif isinstance(value, str):
            yield key, value


def _select_non_empty(parent: _JsonMapping, *keys: str) -> _JsonDict:
    """Return the items for `keys` (by default, all) except empty values and objects with only empty values."""
    selected = {}
    for key in keys or parent:
        value = parent.get(key)
        if type(value) is dict and not _select_non_empty(value):
            continue
        if value:
            selected[key] = value
    return selected


def _is_keepalive(event_type: str, data: str) -> bool:
    """Return whether an event is empty, null or a comment, or has a type such as "ping" and no JSON object."""
    if data.startswith("{") or event_type == "error":
        return False
    if event_type in ("", "message"):
        return data in ("", "null") or data.startswith(":")
    return True


def _find_message(choice: _JsonDict) -> _JsonDict:
    """Return the message, or {}. Some servers send a delta instead, or the "text" of the /completions endpoint."""
    message = _get_field(choice, "message", dict) or _get_field(choice, "delta", dict)
    return message or _omit_nulls({"content": choice.get("text")})


def _find_finish_reason(choice: _JsonDict) -> str:
    """Return the finish reason, or "". Gateways rewrite a failure to "stop", and keep the original in another field."""
    reason = _get_field(choice, "finish_reason", str)
    native_reasons = [
        _get_field(choice, "native_finish_reason", str),  # OpenRouter
        _get_field(_get_field(choice, "provider_specific_fields", dict), "native_finish_reason", str),  # LiteLLM
    ]
    for candidate in [reason, *native_reasons]:
        if candidate.lower() not in _NORMAL_FINISH_REASONS:
            return candidate
    return reason


def _find_logprobs(choice: _JsonDict) -> list[_JsonDict]:
    logprobs = choice.get("logprobs")
    if not isinstance(logprobs, dict):  # Some servers send a bare number.
        return []
    return _get_field(logprobs, "content", list)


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


def _find_usage(document: _JsonDict) -> _JsonDict:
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
    fields = _select_non_empty(message, *_HISTORY_KEYS)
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
            call_id = call.get("id")
            if not (call_id and isinstance(call_id, str)) or call_id in calls:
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
    elif _try_parse_json(text, strict=True) != arguments or _has_escaped_surrogate(text, arguments):
        text = _reencode_strings(object_text)
    return {"name": _get_field(function, "name", str), "arguments": text}


def _has_escaped_surrogate(text: str, arguments: _JsonDict) -> bool:
    """Return whether the JSON `text` of `arguments` has the escape sequence of a lone surrogate."""
    return "\\u" in text and _has_surrogate(json.dumps(arguments, ensure_ascii=False))


def _reencode_strings(text: str) -> str:
    """Return JSON `text` with its strings encoded again. Encoding its numbers again could round them.

    This escapes a raw newline. It also unescapes a lone surrogate, so that _encode_utf8() can replace it.
    """

    def encode_token(match: re.Match[str]) -> str:
        if match[0].isspace():
            return ""
        return _encode_json(_try_parse_json(match[0]))

    return re.sub(rf"{_JSON_STRING}|\s", encode_token, text)


def _unwrap_arguments(text: str) -> str:
    """Return the text of arguments that may be empty, encoded twice, preceded by a {} placeholder, or repeated."""
    text = re.sub(r"^\s*\{\s*\}(?=\s*\{)", "", text).strip()
    if text in ("", "null"):
        return "{}"
    try:
        first_value, end = _get_json_decoder(strict=False).raw_decode(text)
    except ValueError, RecursionError:
        return text
    if isinstance(first_value, str) and end == len(text):
        return first_value
    if _try_parse_json(text[end:]) == first_value:
        return text[:end]
    return text


class _ListAccumulator(list[_JsonDict]):
    """Merges a list field. In some lists, a new item is only the next fragment of an earlier one."""

    def __init__(self, previous_text: object) -> None:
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
        self._calls_by_index[index] = call
        self._calls_by_index[None] = call
        return call

    def _select_block(self, delta: _JsonDict) -> _JsonDict:
        if not self or _starts_new_block(self[-1], delta):
            self.append({})
        return self[-1]


def _starts_new_block(block: _JsonDict, delta: _JsonDict) -> bool:
    """Return whether `delta` does not continue `block`, which is a content part or a block of reasoning."""
    if _TEXT_KEYS.isdisjoint(_omit_nulls(block)):
        return True
    for key in ("type", "index"):
        if (block.get(key) or None) != (delta.get(key) or None):  # A missing index is the same as 0.
            return True
    signature = block.get("signature")
    if not signature:
        return False
    # A signature is valid only for the text before it, so further text or another signature starts a new block.
    has_text = any(delta.get(key) for key in _TEXT_KEYS)
    return has_text or delta.get("signature") not in (None, "", signature)


def _starts_new_call(call: _JsonDict, delta: _JsonDict) -> bool:
    """Return whether `delta` does not continue `call`. Some servers give every call the same index, or none."""
    function = delta.get("function") or delta.get("custom") or {}
    if not function.get("name"):
        return False
    previous = call.get("function") or call.get("custom") or {}
    if not previous.get("name"):
        return False
    if function["name"] != previous["name"]:
        return True
    if call.get("id"):
        return delta.get("id") not in (None, "", call["id"])
    # Without ids, a call ends when its arguments are complete. The first test avoids parsing them for each fragment.
    fragment = _extract_text(function, "arguments").lstrip()
    if fragment and not fragment.startswith("{"):
        return False
    previous_arguments = _extract_text(_join_fragments(previous), "arguments")
    return _try_parse_json(previous_arguments) is not _NOT_JSON


def _has_end_marker(message: _JsonDict) -> bool:
    """Return whether a message with no finish reason is visibly complete, by its tool calls or its audio."""
    calls = _parse_tool_calls(_normalize_message(message, cut_short=True))
    if len(calls) < len(_get_objects(message, "tool_calls")):  # A call has started, but has no name yet.
        return False
    if calls:
        return all(_has_valid_arguments(call) for call in calls)
    return bool(_get_field(message, "audio", dict).get("expires_at"))


def _has_valid_arguments(call: ToolCall) -> bool:
    try:
        _parse_arguments_json(call)
    except OutputError:  # They are truncated, or are only a placeholder.
        return False
    return True


def _remove_error_fields(snapshot: _JsonDict) -> _JsonDict:
    """Return an incomplete response without the fields in which a server's error could quote a credential."""
    document = _select_non_empty(snapshot, "id", "object", "created", "model", "usage")
    document["choices"] = [
        _select_non_empty(choice, "index", "message", "text", "logprobs", "finish_reason")
        for choice in _get_objects(snapshot, "choices")
    ]
    return document


def _extract_json(completion: Completion, parse_float: type = float) -> Any:
    """Parse the complete text; else the text after the reasoning; else the one JSON code block in that."""
    final_text = completion.text
    for tag in _REASONING_END_TAGS:
        _, _, final_text = final_text.rpartition(tag)
    for text in (completion.text, final_text):
        value = _try_parse_json(text, parse_float)
        if value is not _NOT_JSON:
            return value
    values = _parse_code_blocks(final_text, completion.cut_short, parse_float)
    if values and all(value == values[0] for value in values):
        return values[0]
    if completion.refusal:
        raise OutputError(f"the model refused: {completion.refusal}", completion)
    problem = f"the text is not JSON or one JSON code block (finish reason {completion.finish_reason!r})"
    raise OutputError(f"{problem}: {completion.text!r:.200}", completion)


def _parse_code_blocks(text: str, cut_short: bool, parse_float: type) -> list[Any]:
    """Return the value of each Markdown code block that holds JSON. If `text` is unfinished, none of them is final."""
    values = []
    for match in re.finditer(_CODE_BLOCK_OR_REASONING_TAG, text):
        if match["reasoning_tag"] or (cut_short and not match["closing_fence"]):
            return []
        value = _try_parse_json(match["code"], parse_float)
        if value is not _NOT_JSON:
            values.append(value)
    return values


# --- Retries

_RETRYABLE_CLIENT_STATUSES = {408, 409, 429}
_BILLING_CODES = {"insufficient_quota", "billing_not_active", "credit_balance_exhausted"}
_MAX_RETRY_DELAY = 120
_INITIAL_BACKOFF = 0.5
_MAX_BACKOFF_DOUBLINGS = 4


def _should_retry(error: APIError) -> bool:
    """Return whether the same request may succeed soon."""
    for code in _find_strings(error.body, "type", "code"):
        if code in _BILLING_CODES or "spend_limit" in code:
            return False
    if _find_requested_delay(error) > _MAX_RETRY_DELAY:
        return False
    override = error.headers.get("x-should-retry", "").lower()
    if override in ("true", "false"):
        return override == "true"
    return error.status in _RETRYABLE_CLIENT_STATUSES or error.status >= 500


def _find_strings(body: object, *keys: str) -> list[str]:
    """Return the strings that an error's body has under `keys`, at any depth."""
    return [text for key, text in _walk_strings(body) if key in keys]


def _find_requested_delay(error: APIError) -> float:
    """Return the seconds that the server asks the client to wait, or 0."""
    delays = [
        _parse_delay(error.headers.get("retry-after-ms", "")) / 1000,
        _parse_delay(error.headers.get("retry-after", "")),
    ]
    for duration in _find_strings(error.body, "retryDelay"):  # Gemini sends a duration such as "2.5s".
        delays.append(_parse_delay(duration.removesuffix("s")))
    return next((delay for delay in delays if delay > 0), 0)


def _parse_delay(text: str) -> float:
    """Parse a number of seconds, or an HTTP date as the time until then. Return 0 for anything else."""
    try:
        return float(text)
    except ValueError:
        date_fields = parsedate_tz(text)
    if date_fields is None:
        return 0
    try:
        return mktime_tz(date_fields) - time.time()
    except ValueError, OverflowError:  # The year is out of range.
        return 0


def _calculate_backoff(retry_count: int) -> float:
    jitter = random.uniform(0.75, 1)  # This keeps many clients from retrying at the same time.
    return _INITIAL_BACKOFF * math.pow(2, min(retry_count, _MAX_BACKOFF_DOUBLINGS)) * jitter


def _wait_for_retry(request: _Request, delay: float) -> None:
    """Wait for `delay` seconds. Raise TransportError as soon as the call is cancelled."""
    if request.cancel is None:
        time.sleep(delay)
    elif request.cancel.wait(delay):
        raise _make_transport_error(request, _IncompleteResponseError(_CANCELLED))


# --- Redaction

_CREDENTIAL_SUFFIXES = (
    "key", "keys", "token", "secret", "secrets", "credential", "credentials",
    "auth", "authorization", "authentication", "cookie", "code", "sig", "signature",
    "pass", "passwd", "password", "passphrase", "connectionstring",
)  # fmt: skip
_MIN_CREDENTIAL_LENGTH = 8  # A shorter value, such as "ollama", may also be an ordinary word.
_CONFIDENTIAL_ARGUMENTS = {"base_url", "headers", "query_params", "extra_body", "params", "a request"}
_ESCAPED_CHARACTER = r"""
    \\{1,8}+ (?: ud[89ab]\w\w \\+ )? (?: u\w{4} | . )?  # In JSON, which may be nested in other JSON.
    | %\w\w (?: %[89abAB]\w )*                          # In a URL, as UTF-8.
    | \+                                                # A space in a query.
"""
_WORD_START = r"(?:(?<![\w\\])|(?<=\\[nrt]))"  # In JSON text, a word may follow an escaped newline.


def _find_credentials(value: object) -> set[str]:
    """Return the strings in a JSON value whose own key marks them as credentials, and their parts."""
    candidates = []
    for key, text in _walk_strings(value):
        name = key.lower().replace("-", "").replace("_", "")
        if name.endswith(_CREDENTIAL_SUFFIXES):
            candidates += [text, *_split_credential(text)]
    return {text for text in candidates if len(text) >= _MIN_CREDENTIAL_LENGTH}


def _split_credential(text: str) -> Iterator[str]:
    """Yield the parts that a server may quote alone: the token of "Bearer token", and each value of "a=1; b=2"."""
    for item in text.replace(";", " ").split():
        yield item
        _, _, value = item.partition("=")
        yield value.strip('"=')


def _build_redactor(credentials: Iterable[str]) -> Callable[[str], str]:
    """Return a function that replaces each of `credentials` with ***, even if JSON or a URL has escaped it."""
    patterns = []
    for credential in sorted(credentials, key=len, reverse=True):  # One may be a part of another.
        pattern = "".join(map(_build_character_pattern, credential))
        if len(credential) < _MIN_CREDENTIAL_LENGTH:
            pattern = rf"{_WORD_START}{pattern}(?!\w)"
        patterns.append(re.compile(pattern))

    def redact_text(text: str) -> str:
        for pattern in patterns:
            text = pattern.sub("***", text)
        return text

    return redact_text


def _build_character_pattern(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    return f"(?x:{re.escape(character)}|{_ESCAPED_CHARACTER})"


def _describe_value(name: str, value: object) -> str:
    """Describe the invalid value of the argument `name`. If it may hold a credential, give only its type."""
    if name in _CONFIDENTIAL_ARGUMENTS or isinstance(value, Mapping):
        return type(value).__name__
    return f"{value!r:.80}"


def _format_request(class_name: str, fields: _JsonDict) -> str:
    """Return the repr of a request: the fields that are set, without credentials."""
    arguments = ", ".join(f"{name}={value!r}" for name, value in _omit_nulls(fields).items())
    redact_text = _build_redactor(_find_credentials([fields.get("query_params"), fields.get("extra_body")]))
    return redact_text(f"{class_name}({arguments})")


def _is_logging_traffic() -> bool:
    # If nothing has imported logging, nothing has enabled the logger, and the import can be avoided.
    return "logging" in sys.modules and logging.getLogger("chatreq").isEnabledFor(logging.DEBUG)


def _log_traffic(request: _Request, text: str) -> None:
    if _is_logging_traffic():
        redact_text = request.build_redactor()
        logging.getLogger("chatreq").debug("%s", redact_text(text))


def _log_request(request: _Request) -> None:
    if _is_logging_traffic():  # Decoding a long body is slow.
        _log_traffic(request, f"> POST {_describe_destination(request)} {request.body.decode()}")


def _log_lines(request: _Request, lines: Iterator[str]) -> Iterator[str]:
    """Yield the `lines` of a response, and log each one that is not blank."""
    logger = logging.getLogger("chatreq")
    redact_text = request.build_redactor()
    for line in lines:
        if not line.isspace():
            logger.debug("< %s", redact_text(line.rstrip()))
        yield line


# --- Error construction

_CANCELLED = "the call was cancelled"
_CLOSED = "the stream was closed before it was complete"
_TRUNCATED = "connection closed before the response was complete"
_NO_FINISH_REASON = (
    "the stream is truncated: [DONE] arrived before each choice had a finish reason; "
    'if this server never sends one, request one choice and set stream_options({"include_usage": True})'
)
_TOO_MANY_CHOICES = f"the response exceeds the limit of {_MAX_CHOICES:,} choices"
_MAX_EXCERPT_LENGTH = 400
# The keys that lead to a server's message, to the field that it rejects ("loc"), and to the root cause ("raw").
_ERROR_MESSAGE_KEYS = ("error", "message", "detail", "loc", "msg", "metadata", "raw", "x_groq", "choices")


def _make_transport_error(request: _Request, failure: Exception) -> TransportError:
    hint = failure.hint if isinstance(failure, _IncompleteResponseError) else ""
    reason = _TRUNCATED if isinstance(failure, IncompleteRead) else str(failure)
    return TransportError(_format_error_message(request, "no complete response", hint, reason))


def _make_api_error(request: _Request, response: _Response, text: str, failure: Exception | None = None) -> APIError:
    """Return the error for the server's `text`. With a 2xx status, `failure` says why it is not a completion."""
    redact_text = request.build_redactor()
    try:
        # Only strings are redacted, so that an API key such as "null" leaves the JSON valid.
        body = json.loads(re.sub(_JSON_STRING, lambda match: redact_text(match[0]), text))
        detail = _extract_error_message(body)
    except ValueError, RecursionError:
        body = redact_text(text)
        detail = body
    hint = _find_hint(request, response)
    if failure is not None and not hint:
        hint = f"not a completion: {failure}"
    message = _format_error_message(request, f"HTTP {response.status}", hint, detail)
    return APIError(message, response.status, body, response.headers)


def _find_cause(failure: Exception) -> BaseException | None:
    """Return the __cause__ for the public error: the original exception, unless it may quote a credential."""
    if isinstance(failure, OSError):
        return failure
    if isinstance(failure, HTTPException):  # Its context quotes the server's bytes.
        return None
    return failure.__cause__


def _format_error_message(request: _Request, summary: str, hint: str, detail: str) -> str:
    """Return one printable line, with the URL and the start of `detail`."""
    redact_text = request.build_redactor()
    detail = redact_text(detail)  # Truncating first could leave a part of a credential.
    if detail.lstrip().lower().startswith(("<!", "<html")):
        detail = re.sub("<[^<>]*>", " ", detail)
    excerpt = " ".join(detail.split(maxsplit=_MAX_EXCERPT_LENGTH))[:_MAX_EXCERPT_LENGTH]
    message = f"{summary} from {_describe_destination(request)}"
    if hint:
        message += f" ({hint})"
    message += f": {excerpt or '(no text)'}"
    printable_message = "".join(filter(str.isprintable, message))
    return redact_text(printable_message)


def _describe_destination(request: Request) -> str:
    url = _strip_query(request.full_url)
    if request.host != urlsplit(url).netloc:
        return f"{url} through the proxy {request.host}"
    return url


def _read_error_body(request: _Request, response: _Response) -> str:
    """Return as much of an error response's body as arrives. If it is an event, return the event's data."""
    data = io.BytesIO()
    try:
        while block := response.body.read1():
            data.write(block)
        response.release()
    except OSError, HTTPException:
        pass  # The status is still worth reporting.
    finally:
        response.close()
    text = data.getvalue().decode("utf-8-sig", "replace")
    _log_traffic(request, f"< {text}")
    if _is_field_line(text.lstrip()):
        for _, event_data, _ in _parse_events(io.StringIO(text, newline=None)):
            return event_data
    return text


def _find_hint(request: Request, response: _Response) -> str:
    """Return a remedy for a failure that the server's own message does not explain, or ""."""
    has_key = request.has_header("Authorization") or request.has_header("Api-key")
    if response.status == 401 and not has_key:
        return "no Authorization was sent: pass api_key, or set both OPENAI_API_KEY and OPENAI_BASE_URL for this server"
    if response.status == 404 and urlsplit(_strip_query(request.full_url)).path == _ENDPOINT_PATH:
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
        fields = _select_non_empty(error, *_ERROR_MESSAGE_KEYS)
        if not fields:
            return json.dumps(error, ensure_ascii=False)
        error = list(fields.values())
    if isinstance(error, list):
        return ": ".join(map(_extract_error_message, error))
    return str(error)


# --- URLs and proxies

_DEFAULT_BASE_URL = "https://api.openai.com/v1"
_ENDPOINT_PATH = "/chat/completions"
_DEFAULT_PORTS = {"http": 80, "https": 443}
_HEADER_NAME = r"[a-zA-Z0-9!#$%&'*+.^_`|~-]+"


def _get_default_base_url() -> str:
    return os.environ.get("OPENAI_BASE_URL", "").strip(_PADDING) or _DEFAULT_BASE_URL


def _resolve_url(base_url: str | None) -> str:
    """Return the endpoint's URL. The ValueError does not quote `base_url`, which may contain a credential."""
    if base_url is None:
        base_url = _get_default_base_url()
    _require_type("base_url", base_url, str, "a string")
    base_url, _, _ = base_url.strip(_PADDING).partition("#")
    address, _, query = base_url.partition("?")
    origin = _parse_origin(address)
    if origin is None:
        raise ValueError("base_url (or OPENAI_BASE_URL) must be http(s)://host[:port]/path, with no user or password")
    path = quote(urlsplit(address).path, safe="/%:@=,+;!$&'()*")
    url = origin + path.rstrip("/").removesuffix(_ENDPOINT_PATH) + _ENDPOINT_PATH
    if query:  # It may be signed, so only the characters that HTTP forbids are encoded.
        url += "?" + quote(query, safe=string.punctuation)
    return url


def _parse_origin(url: str) -> str | None:
    """Return "scheme://host[:port]" in a form that can be compared, or None if `url` is not a plain HTTP(S) URL."""
    try:
        parts = urlsplit(_strip_query(url))
        port = parts.port
    except ValueError:  # The port or the IPv6 address is invalid.
        return None
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or port == 0:
        return None
    if "@" in parts.netloc or " " in parts.netloc or not parts.netloc.isprintable():
        return None
    authority = parts.netloc.lower().removesuffix(f":{_DEFAULT_PORTS[parts.scheme]}")
    return f"{parts.scheme}://{authority}"


def _add_query_params(url: str, query_params: _StringMapping) -> str:
    """Return `url` with `query_params`, which replace any parameters of the same names. The others stay as written."""
    if not query_params:
        return url
    address, _, query = url.partition("?")
    parameters = []
    for parameter in query.split("&"):
        name, _, _ = parameter.partition("=")
        if parameter and unquote_plus(name) not in query_params:
            parameters.append(parameter)
    parameters.append(urlencode(query_params, quote_via=quote))
    return f"{address}?{'&'.join(parameters)}"


def _strip_query(url: str) -> str:
    """Return `url` without the query, whose credentials must not reach a diagnostic or the cache of urlsplit()."""
    return url.partition("?")[0]


def _read_environment(url: str, name: str) -> str:
    """Return the environment variable `name` if `url` has the scheme, host and port of the default URL, else ""."""
    if _parse_origin(url) != _parse_origin(_get_default_base_url()):
        return ""
    return os.environ.get(name, "")


def _build_headers(url: str, custom_headers: _StringMapping) -> dict[str, str]:
    """Return the headers that are the same for each request. Those with empty values are not sent."""
    _require_type("headers", custom_headers, Mapping, "a dict of strings")
    default_headers = {
        "User-Agent": f"chatreq/{__version__}",  # Several providers reject urllib's.
        "OpenAI-Organization": _read_environment(url, "OPENAI_ORG_ID"),
        "OpenAI-Project": _read_environment(url, "OPENAI_PROJECT_ID"),
    }
    headers = {}
    for name, value in [*default_headers.items(), *custom_headers.items()]:
        _require_type("headers", name, str, "a dict with string keys")
        name = name.strip()
        if not re.fullmatch(_HEADER_NAME, name):  # The name is not quoted, since it may include the value.
            raise ValueError('headers has an invalid name; write each header as {"Name": "value"}')
        headers[name.title()] = _validate_header_value(name, value)
    if "Content-Length" in headers or "Transfer-Encoding" in headers:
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
    host = server.hostname or ""
    if _is_loopback(host) or proxy_bypass(server.netloc):
        return {}
    proxies = getproxies()
    if _is_in_ranges(host, proxies.get("no", "")):
        return {}
    for prefix in (server.scheme, "all"):  # urllib ignores all_proxy.
        proxy = proxies.get(prefix, "").strip()
        if proxy:
            return {server.scheme: _validate_proxy(f"{prefix}_proxy", proxy, server.scheme)}
    return {}


def _validate_proxy(variable: str, proxy: str, server_scheme: str) -> str:
    """Return the URL of `proxy`. The ValueError does not quote it, since it may contain a password."""
    if ":/" not in proxy:
        proxy = f"http://{proxy}"
    scheme, _, remainder = proxy.partition("://")
    credentials, _, address = remainder.rpartition("@")
    # http.client sends CONNECT without TLS, even to an https:// proxy.
    exposes_password = credentials and scheme.lower() == "https" and server_scheme == "https"
    if exposes_password or _parse_origin(f"{scheme}://{address}") is None:
        raise ValueError(
            f"{variable} (or {variable.upper()}) must be http://[user:password@]host[:port]; SOCKS is not supported"
        )
    return proxy


def _is_loopback(host: str) -> bool:
    address = _parse_ip_address(host)
    if address is not None:
        return address.is_loopback or address.is_unspecified
    top_level_domain = host.removesuffix(".").rpartition(".")[2]
    return top_level_domain == "localhost"


def _is_in_ranges(host: str, no_proxy: str) -> bool:
    """Return whether `host` is in an address range of `no_proxy`, such as 10.0.0.0/8. urllib ignores those."""
    address = _parse_ip_address(host)
    if address is None:
        return False
    for entry in no_proxy.replace(",", " ").split():
        try:
            network = ip_network(entry, strict=False)
        except ValueError:  # It is a host name.
            continue
        if address in network:
            return True
    return False


def _parse_ip_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        if ":" in host:
            return IPv6Address(host)
        return IPv4Address(socket.inet_aton(host))  # Like the resolver, this accepts short forms such as 127.1.
    except ValueError, OSError:
        return None


# --- Connection pool

_MAX_RESPONSE_SIZE = 256 << 20
_RESPONSE_TOO_LARGE = "the response exceeds the limit of 256 MiB"
# These are in seconds.
_MAX_CONNECT_TIMEOUT = 10
_KEEPALIVE_EXPIRY = 30
_TCP_KEEPALIVE_DELAY = 60
_RESEND_WINDOW = 1  # A server that held a request for longer may have processed and billed it.
_GRACE_PERIOD = 0.1  # The wait for bytes that should already be in transit.
_POLL_INTERVAL = 0.1

_CERTIFICATE_HINT = (
    "if the issuer is unknown, set SSL_CERT_FILE to its CA file, or run Install Certificates.command for python.org's "
    "macOS build; if it is trusted but fails the strict X.509 checks, as some corporate CAs do, pass an ssl_context "
    "without VERIFY_X509_STRICT"
)
_TLS_ALERT_HINT = "the server rejected the TLS handshake; check the host name, or a client certificate in ssl_context"
_PLAINTEXT_HINT = "this port does not use TLS; try http://"
_PROXY_HINT = "check the proxy credentials in https_proxy or all_proxy, or set no_proxy"


class _Opener(OpenerDirector):
    """An opener with only two handlers. The default one would forward the API key in a redirect, and open file://."""

    def __init__(self, url: str, ssl_context: ssl.SSLContext | None) -> None:
        super().__init__()
        if ssl_context is not None and not hasattr(ssl_context, "wrap_socket"):
            raise TypeError(f"ssl_context must be an ssl.SSLContext, got {ssl_context!r:.80}")
        self._url = url
        self._ssl_context = ssl_context
        self._handler = _PoolingHandler(ssl_context)
        for handler in (ProxyHandler(_find_proxies(url)), self._handler):
            self.add_handler(handler)
            handler.parent = weakref.proxy(self)  # With no cycle, dropping a client closes its connections immediately.

    def close(self) -> None:
        self._handler.pool.close()

    def __reduce__(self) -> tuple[type[Self], tuple[str, ssl.SSLContext | None]]:
        return type(self), (self._url, self._ssl_context)


class _PoolingHandler(BaseHandler):
    """Replaces urllib's HTTPHandler and HTTPSHandler, which close the connection after each response.

    It raises _ConnectError for a failure that can be retried, and _IncompleteResponseError for any other.
    """

    def __init__(self, ssl_context: ssl.SSLContext | None) -> None:
        self._ssl_context = ssl_context
        self._pools: dict[int, _ConnectionPool] = {}

    @property
    def pool(self) -> _ConnectionPool:
        """The pool of this process. A forked child must not use the sockets or the locks of its parent."""
        process_id = os.getpid()
        if process_id not in self._pools:
            self._pools.setdefault(process_id, _ConnectionPool())  # Another thread may have been first.
        return self._pools[process_id]

    def http_open(self, request: _Request) -> _Response:
        connection = self.pool.take_connection()
        if connection is not None:
            try:
                return self._send_request(request, connection)
            except _ConnectError:
                _raise_if_cancelled(request.cancel)  # Otherwise resend: the server had closed the idle connection.
        return self._send_request(request, self._open_connection(request))

    https_open = http_open

    def _open_connection(self, request: _Request) -> HTTPConnection:
        ssl_context = None
        if request.type == "https":
            ssl_context = self._ssl_context or self.pool.get_default_ssl_context()
        timeout = min(request.timeout, _MAX_CONNECT_TIMEOUT)
        connection = _create_connection(request, ssl_context, timeout)
        try:
            connection.connect()
        except (OSError, HTTPException) as cause:
            connection.close()
            _clear_tls_errors(ssl_context)
            reason = f"cannot connect (waiting up to {timeout:g} s per address): {cause}"
            raise _classify_failure(cause, reason) from cause
        _enable_tcp_keepalive(connection.sock)
        return connection

    def _send_request(self, request: _Request, connection: HTTPConnection) -> _Response:
        """Return the response as soon as its headers have arrived. On any failure, close `connection`."""
        try:
            _raise_if_cancelled(request.cancel)  # Connecting may have taken a while.
            is_sent = _write_request(request, connection)
            reader = _SocketReader(connection.sock, request.timeout, request.cancel)
            if not is_sent:  # A server may reject a large upload early, so its response is still read.
                reader.shorten_timeout()
            response = _read_headers(connection, reader)
        except BaseException:
            connection.close()
            raise
        is_reusable = is_sent and response.keeps_connection_open
        return _PooledResponse(response, reader, connection, self.pool if is_reusable else None)


def _create_connection(request: Request, ssl_context: ssl.SSLContext | None, timeout: float) -> HTTPConnection:
    """Return an unopened connection to request.host, which is the proxy if ProxyHandler has selected one."""
    if ssl_context is None:
        return HTTPConnection(request.host, timeout=timeout)
    connection = http.client.HTTPSConnection(request.host, timeout=timeout, context=ssl_context)
    authority = urlsplit(_strip_query(request.full_url)).netloc
    if request.host != authority and not request.has_proxy():  # The proxy is a tunnel for TLS.
        connection.port = HTTPConnection(request.host).port  # The default port of a proxy is 80, not 443.
        connection.set_tunnel(authority, headers=_select_non_empty(request.headers, "Proxy-authorization"))
    return connection


def _enable_tcp_keepalive(sock: socket.socket) -> None:
    """Send probes, where the system can, so that a NAT mapping does not expire during a long generation."""
    delay_option = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None)
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if delay_option is not None:
            sock.setsockopt(socket.IPPROTO_TCP, delay_option, _TCP_KEEPALIVE_DELAY)


def _write_request(request: _Request, connection: HTTPConnection) -> bool:
    """Return whether the complete request was sent."""
    headers = {name.title(): value for name, value in request.headers.items()}
    if not request.has_proxy():  # The proxy's credentials must not pass through a tunnel.
        headers.pop("Proxy-Authorization", None)
    connection.sock.settimeout(request.timeout)
    try:
        connection.request("POST", request.selector, request.body, headers)
    except OSError:
        _clear_tls_errors(_get_ssl_context(connection.sock))
        return False
    return True


def _read_headers(connection: HTTPConnection, reader: _SocketReader) -> _HTTPResponse:
    connection.response_class = functools.partial(_HTTPResponse, reader)  # type: ignore[assignment]
    resend_deadline = time.monotonic() + _RESEND_WINDOW
    try:
        response = cast(_HTTPResponse, connection.getresponse())
    except OSError as cause:
        if reader.byte_count or isinstance(cause, TimeoutError) or time.monotonic() > resend_deadline:
            raise _IncompleteResponseError(str(cause)) from cause
        raise _classify_failure(cause, str(cause)) from cause
    except HTTPException as error:  # It is not chained, because it may quote a credential.
        raise _IncompleteResponseError(str(error)) from None
    if response.length is None:  # Otherwise the reader must reject EOF, since read1() ignores a declared length.
        reader.allow_eof()
    elif response.length > _MAX_RESPONSE_SIZE:
        raise _IncompleteResponseError(_RESPONSE_TOO_LARGE)
    return response


def _classify_failure(cause: Exception, reason: str) -> _IncompleteResponseError:
    """Return the error for a request that the server has not processed. It is a _ConnectError unless permanent."""
    tls_reason = getattr(cause, "reason", None) or ""  # An ssl.SSLError has OpenSSL's name for the failure.
    if tls_reason == "CERTIFICATE_VERIFY_FAILED":
        return _IncompleteResponseError(reason, _CERTIFICATE_HINT)
    if "_ALERT_" in tls_reason:
        return _IncompleteResponseError(reason, _TLS_ALERT_HINT)
    if tls_reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return _IncompleteResponseError(reason, _PLAINTEXT_HINT)
    # http.client reports the proxy's status only as text.
    if str(cause).startswith(("Tunnel connection failed: 403", "Tunnel connection failed: 407")):
        return _IncompleteResponseError(reason, _PROXY_HINT)
    return _ConnectError(reason)


def _get_ssl_context(sock: socket.socket) -> ssl.SSLContext | None:
    return getattr(sock, "context", None)


def _clear_tls_errors(ssl_context: ssl.SSLContext | None) -> None:
    """Clear this thread's OpenSSL error queue, as creating an SSLObject does.

    CPython can leave a socket's error there, which fails the thread's next read of any other socket:
    https://github.com/python/cpython/issues/148594
    """
    if ssl_context is not None:
        ssl_context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="unused")


class _IdleConnection(NamedTuple):
    connection: HTTPConnection
    expiry_time: float


class _ConnectionPool:
    """The idle connections and the default TLS context of one client in one process."""

    def __init__(self) -> None:
        self._idle: deque[_IdleConnection] = deque()  # Oldest first. Each operation is atomic, so it needs no lock.
        self._default_ssl_context: ssl.SSLContext | None = None
        self._ssl_context_lock = threading.Lock()
        weakref.finalize(self, _close_connections, self._idle)

    def get_default_ssl_context(self) -> ssl.SSLContext:
        """Return the TLS context. Creating it takes about 20 ms, so that happens once, on first use."""
        if not _HAS_SSL:
            raise _IncompleteResponseError("this Python has no ssl module, so only http:// URLs work")
        with self._ssl_context_lock:
            if self._default_ssl_context is None:
                self._default_ssl_context = ssl.create_default_context()
                self._default_ssl_context.set_alpn_protocols(["http/1.1"])
            return self._default_ssl_context

    def add_connection(self, connection: HTTPConnection) -> None:
        self._idle.append(_IdleConnection(connection, time.monotonic() + _KEEPALIVE_EXPIRY))

    def take_connection(self) -> HTTPConnection | None:
        """Remove and return the newest reusable connection. Close those that have expired or have unread data."""
        try:
            while self._idle[0].expiry_time <= time.monotonic():
                self._idle.popleft().connection.close()
            while True:
                connection = self._idle.pop().connection
                if not _is_readable(connection.sock):
                    return connection
                connection.close()
        except IndexError:  # The pool is empty. Testing that first would race with other threads.
            return None

    def close(self) -> None:
        _close_connections(self._idle)


def _close_connections(idle: deque[_IdleConnection]) -> None:
    with suppress(IndexError):  # The deque is empty.
        while True:
            idle.pop().connection.close()


def _is_readable(sock: socket.socket) -> bool:
    """Return whether an idle socket has data or EOF, by reading a byte without blocking.

    select() fails on high descriptors, and Windows has no poll().
    """
    sock.settimeout(0)
    try:
        sock.recv(1)
    except OSError:  # There is no data, or the connection is broken, which sending will detect.
        return False
    return True


class _PooledResponse:
    """The _Response of a real connection, which it owns until release() or close(). With no `pool`, it closes it."""

    def __init__(
        self, response: _HTTPResponse, reader: _SocketReader, connection: HTTPConnection, pool: _ConnectionPool | None
    ) -> None:
        self.status = response.status
        self.headers = response.headers
        self.body: _BinaryFile = response
        self._reader = reader
        self._connection = connection
        self._pool = pool
        # Unlike __del__(), this runs before the socket's own finalizer, even in a reference cycle.
        finalizer = weakref.finalize(self, reader.close_socket)
        finalizer.atexit = False  # A daemon thread may still be reading then.

    def reset_timeout(self) -> None:
        self._reader.reset_timeout()

    def release(self) -> None:
        if self._pool is not None and self._discard_remainder() and self._reader.detach_socket():
            self._pool.add_connection(self._connection)
        self.close()

    def close(self) -> None:
        self._reader.close_socket()  # HTTPConnection.close() would clear the `fp` that another thread may be reading.

    def _discard_remainder(self) -> bool:
        """Return whether the end of the body, which follows [DONE], arrived in time. Reuse requires that."""
        self._reader.shorten_timeout()
        try:
            self.body.read()
        except (*_READ_ERRORS, ValueError):  # http.client raises ValueError for a negative chunk size.
            return False
        return True


class _HTTPResponse(HTTPResponse):
    """An HTTPResponse that reads from a _SocketReader, and skips every 1xx response."""

    keeps_connection_open = False

    def __init__(self, reader: _SocketReader, sock: socket.socket, method: str) -> None:
        super().__init__(cast(socket.socket, reader), method=method)  # It calls only makefile().

    def begin(self) -> None:
        super().begin()
        while self.status < 200:  # http.client skips only status 100.
            self.headers = None  # type: ignore[assignment]  # Otherwise begin() returns immediately.
            super().begin()
        self.keeps_connection_open = not self.will_close
        self.will_close = False  # Otherwise HTTPConnection closes the socket before the body is read.

    def flush(self) -> None:
        """Do nothing. The inherited method raises in close() if the garbage collector has closed `fp` first."""


class _SocketReader(io.RawIOBase):
    """Reads one response from a socket, headers included, within the timeout and the size limit, until cancelled.

    It polls, for two reasons. A socket's own timeout restarts at each byte, so padding could extend it indefinitely.
    And on Windows, neither Ctrl-C nor another thread can interrupt a blocked read.
    """

    def __init__(self, sock: socket.socket, timeout: float, cancel: threading.Event | None) -> None:
        sock.settimeout(min(timeout, _POLL_INTERVAL))
        self._sock = sock
        self._timeout = timeout
        self._cancel = cancel
        self._remaining_time = timeout  # Only the time spent waiting for the socket reduces it.
        self._socket_lock = threading.Lock()
        self._owns_socket = True
        self._is_closing = False
        self._allows_eof = False
        self.byte_count = 0

    def makefile(self, mode: str) -> io.BufferedReader[Self]:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        byte_count = None
        while byte_count is None:
            _raise_if_cancelled(self._cancel)
            if self._remaining_time <= 0:
                raise TimeoutError(f"timed out (timeout={self._timeout:g})")
            start_time = time.monotonic()
            byte_count = self._poll_socket(buffer)
            self._remaining_time -= time.monotonic() - start_time
            if self._is_closing:
                self.close_socket()
                raise _IncompleteResponseError(_CLOSED)
        if byte_count == 0 and not self._allows_eof:
            raise ConnectionError(_TRUNCATED)
        self.byte_count += byte_count
        if self.byte_count > _MAX_RESPONSE_SIZE:
            raise _IncompleteResponseError(_RESPONSE_TOO_LARGE)
        return byte_count

    def reset_timeout(self) -> None:
        self._remaining_time = self._timeout

    def shorten_timeout(self) -> None:
        self._remaining_time = _GRACE_PERIOD

    def allow_eof(self) -> None:
        self._allows_eof = True

    def detach_socket(self) -> bool:
        """Give up the socket, so that close_socket() leaves it open. Return False if it is too late for that."""
        with self._socket_lock:
            if self._is_closing:
                return False
            self._owns_socket = False
            return True

    def close_socket(self) -> None:
        """Close the socket. If a thread is reading it, that thread does so when its poll returns.

        Closing it during a read would let the read continue on the next socket that gets the same descriptor.
        """
        self._is_closing = True
        if not self._socket_lock.acquire(blocking=False):
            return
        try:
            if self._owns_socket:
                self._sock.close()
        finally:
            self._socket_lock.release()

    def _poll_socket(self, buffer: Buffer) -> int | None:
        """Wait briefly for data. Return the number of bytes received, which is 0 at EOF, or None if none arrived."""
        with self._socket_lock:
            if self._is_closing:
                return None
            try:
                return self._sock.recv_into(buffer, 0)  # 0 means the buffer's size, and spares ssl from measuring it.
            except OSError as error:
                if isinstance(error, TimeoutError) and error.errno is None:  # With an errno, it is TCP's own timeout.
                    return None
                _clear_tls_errors(_get_ssl_context(self._sock))
                raise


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
lazy import difflib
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
_FILE_SIGNATURES = {
    rb"\x89PNG": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"RIFF....WAVE": "audio/wav",
    rb"%PDF-": "application/pdf",
}
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}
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
    if path.lstrip().lower().startswith(("http://", "https://", "data:image/")):
        return _build_url_part(path.strip(), media_type)
    try:
        with open(path, "rb") as file:
            return _read_content_part(file, media_type, path)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def _build_url_part(url: str, media_type: str | None) -> _JsonDict:
    address, _, _ = _strip_query(url).partition("#")
    media_type = media_type or _find_extension_type(address)
    if media_type and not media_type.strip().lower().startswith("image/"):
        raise ValueError(f"cannot attach {address}: only an image can be a URL; download the file first")
    return {"type": "image_url", "image_url": {"url": url}}


def _read_content_part(file: BinaryIO, media_type: str | None, path: str) -> _JsonDict:
    """Read `file` into a content part. `path` is empty if the caller passed bytes."""
    label = path or f"the data with media_type={media_type!r}"
    data = _read_input(file, label)
    media_type = media_type or _detect_media_type(data, path)
    media_type = media_type.partition(";")[0].strip().lower()
    if media_type.startswith("text/") or media_type.endswith(("json", "jsonl", "xml", "yaml")):
        text = _decode_text(data, label)
        return {"type": "text", "text": _wrap_file_text(text, path) if path else text}
    if not data:
        raise ValueError(f"{label} is empty")
    encoded = base64.b64encode(data).decode()
    if media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{encoded}"}}
    if media_type in _AUDIO_FORMATS:
        return {"type": "input_audio", "input_audio": {"data": encoded, "format": _AUDIO_FORMATS[media_type]}}
    if media_type == "application/pdf":
        filename = Path(path).name or "file.pdf"
        return {"type": "file", "file": {"filename": filename, "file_data": f"data:{media_type};base64,{encoded}"}}
    raise ValueError(f"{label} has an unsupported type; {_SUPPORTED_MEDIA}")


def _detect_media_type(data: bytes, path: str) -> str:
    """Return the type by the file signature, else the extension. Any other file is text, but other bytes have none."""
    for signature, media_type in _FILE_SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return media_type
    if not path:
        return ""
    return _find_extension_type(path) or "text/plain"


def _find_extension_type(path: str) -> str | None:
    _, extension = os.path.splitext(path.strip())
    return _MEDIA_TYPES.get(extension.lower())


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
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _wrap_file_text(text: str, path: str) -> str:
    """Label `text` with its file name. An absolute path would disclose the user's directories to the server."""
    name = Path(path).name if os.path.isabs(path) else path
    name = name.replace('"', "&quot;")
    return f'<file name="{name}">\n{text.removesuffix("\n")}\n</file>'


# --- Offline client


class OfflineClient(Client):
    """A Client with no network, for lessons and tests. `requests` lists the request bodies, as dicts.

    It returns `replies` in order. Each is a str, an assistant message as a dict, a complete response such as
    `reply.raw`, or an exception to raise. When none is left, it raises ChatError. Given no replies, it echoes each
    prompt. A tool call has the format of the API:

        {"tool_calls": [{"function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}]}
    """

    def __init__(self, *replies: str | _JsonMapping | BaseException) -> None:
        super().__init__("http://localhost/offline", api_key="", retries=0)
        self.requests: list[_JsonDict] = []
        self._opener = _OfflineOpener(replies, self.requests)


class _OfflineOpener(OpenerDirector):
    """Records each request and responds with the next reply, instead of opening a connection."""

    def __init__(self, replies: Sequence[str | _JsonMapping | BaseException], requests: list[_JsonDict]) -> None:
        super().__init__()
        self._replies = iter(replies) if replies else None
        self._requests = requests

    def open(self, request: _Request, timeout: float) -> _Response:  # type: ignore[override]
        payload = json.loads(request.body)
        self._requests.append(payload)
        reply: str | _JsonMapping | BaseException
        if self._replies is None:
            reply = f"(offline echo) {_extract_text(payload['messages'][-1])}"
        else:
            reply = next(self._replies, ChatError("OfflineClient has no replies left"))
        if isinstance(reply, BaseException):
            raise reply
        _require_type("each reply", reply, (str, Mapping), "a str, a message or response as a dict, or an exception")
        if isinstance(reply, str):
            reply = {"content": reply}
        return _OfflineResponse(_encode_reply(dict(reply), stream=bool(payload.get("stream"))))


def _encode_reply(reply: _JsonDict, stream: bool) -> str:
    """Return a response body. An assistant message becomes one JSON object, or one event per word."""
    if "choices" in reply or "error" in reply:  # It is a complete response.
        return json.dumps(reply)
    message = {"role": "assistant", **reply}
    last_choice = {"index": 0, "finish_reason": "tool_calls" if reply.get("tool_calls") else "stop"}
    if not (stream and isinstance(reply.get("content"), str)):
        return json.dumps({"choices": [{**last_choice, "message": message}]})
    fragments = re.split("(?= )", message.pop("content"))
    choices: list[_JsonDict] = [{"delta": {"content": fragment}} for fragment in fragments]
    choices.append({**last_choice, "delta": message})
    events = [json.dumps({"choices": [choice]}) for choice in choices]
    return "".join(f"data: {data}\n\n" for data in [*events, "[DONE]"])


class _OfflineResponse:
    """A _Response that has no connection."""

    def __init__(self, text: str) -> None:
        self.status = 200
        self.headers = HTTPMessage()
        self.body: _BinaryFile = io.BytesIO(text.encode())

    def reset_timeout(self) -> None:
        pass

    def release(self) -> None:
        pass

    def close(self) -> None:
        pass


# --- JSON Schema

_Function = Callable[..., object]

_METADATA_HINT = "a str, since a constraint would not be enforced (use Literal, or check it in __post_init__)"
_MANUAL_SCHEMA_HINT = "use a type from help(as_format), or write the JSON Schema by hand and read reply.json()"
_ANNOTATION_HINTS = {
    dict: "only a tool parameter can be a dict, and only with str keys; otherwise use a dataclass or TypedDict",
    Any: "only a tool parameter can be Any; otherwise use a union of the possible types",
    list: "add the item type, as in list[str]",
    set: "use list[T]",
    tuple: "use tuple[T, ...], or a dataclass for items of different types",
}
_INVALID_NAME_CHARACTER = re.compile("[^a-zA-Z0-9_-]")
_JSON_TYPES = (str, int, Decimal, bool, NoneType, list, dict)  # Fractions are parsed as Decimal, to lose no digit.
_ANNOTATION_WRAPPERS = (Annotated, Required, NotRequired, ReadOnly)
# Servers compile a pattern to a grammar, so these use only basic syntax.
_DECIMAL_PATTERN = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?"
_DATE_PATTERN = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_HOUR_AND_MINUTE_PATTERN = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME_PATTERN = rf"{_HOUR_AND_MINUTE_PATTERN}(:[0-5][0-9](\.[0-9]{{1,6}})?)?(Z|[+-]{_HOUR_AND_MINUTE_PATTERN})?"
_DATETIME_PATTERN = f"{_DATE_PATTERN}T{_TIME_PATTERN}"
_UUID_PATTERN = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"


def as_format(cls: type) -> _JsonDict:
    """Return the strict response_format for a dataclass or TypedDict, in which every field is required.

    The supported annotations are:

        str, int, float, bool, None; unions, Literal and Enum; nested dataclasses and TypedDicts
        list[T], Sequence[T] and tuple[T, ...]
        date, datetime, Decimal, Path and UUID, which the model writes as strings
        `type` aliases, NewType and Annotated[T, "description"]

    Any other annotation, or a recursive one, is a TypeError. A class's own docstring is its description, and so is the
    `doc` of a dataclass field. llama.cpp and Ollama enforce the schema but never show it to the model, so describe the
    fields in the prompt too. The schema is cached, and therefore read-only.
    """
    schema = _get_response_decoder(cls).schema
    name = _sanitize_name(cls.__name__)
    return {"type": "json_schema", "json_schema": {"name": name, "strict": True, "schema": schema}}


def parse[T](reply: Completion, cls: type[T]) -> T:
    """Return the JSON in `reply` as an instance of `cls`, or raise OutputError with the path of the invalid value.

    Two coercions apply. A string where the type accepts none is parsed as JSON, once. Null means the default, for a
    field that has one and does not accept None. A union selects the first branch whose schema the value satisfies, and
    an integer prefers int to float. Only if there is no such branch do coercions and defaults apply.
    """
    _require_type("reply", reply, Completion, "a Completion")
    decoder = _get_response_decoder(cls)
    value = _extract_json(reply, Decimal)
    try:
        return cast(T, decoder.decode_value(value, is_lenient=True))
    except _MismatchError as mismatch:
        raise OutputError(f"{cls.__name__}{mismatch}", reply) from None


def _sanitize_name(name: str) -> str:
    """Return `name` in the form that servers require of a schema's or a tool's name."""
    return _INVALID_NAME_CHARACTER.sub("_", name)[:64] or "_"


def _get_response_decoder(cls: type) -> _Decoder:
    if not _is_record_class(cls):
        raise TypeError(f"cls must be a dataclass or TypedDict, got {cls!r:.80}; wrap it in one, or write the schema")
    return _build_response_decoder(cls)


@functools.lru_cache
def _build_response_decoder(cls: type) -> _Decoder:
    return _build_decoder(cls, _Context(cls.__name__, is_strict=True))


class _MismatchError(Exception):
    """A JSON value does not match its annotation. Each enclosing decoder prepends its part of the path."""


@dataclass(frozen=True)
class _Decoder:
    """The JSON Schema of an annotation, and the conversion of a JSON value to it.

    A value of one of `exact_types` needs no conversion. One of `input_types` is passed to convert(value, is_lenient),
    which raises ValueError or _MismatchError if it is invalid. Unless `is_lenient` is true, the value must satisfy the
    schema. Otherwise coercions, defaults and other formats of a string are accepted too.
    """

    schema: _JsonDict
    exact_types: tuple[type, ...] = ()
    input_types: tuple[type, ...] = ()
    convert: Callable[[Any, bool], object] | None = None

    def decode_value(self, value: object, is_lenient: bool, parses_string: bool = True) -> object:
        """Return `value` as an instance of the annotation, or raise _MismatchError.

        If `is_lenient` and `parses_string` are true, a string that is not accepted is parsed as JSON.
        """
        if type(value) in self.exact_types:
            return value
        if self.convert and type(value) in self.input_types:
            try:
                return self.convert(value, is_lenient)
            except ValueError, ArithmeticError:
                pass  # The schema explains the mismatch better.
            except _MismatchError:
                if not isinstance(value, str):
                    raise
        if is_lenient and parses_string and isinstance(value, str):
            parsed_value = _try_parse_json(value, Decimal)
            if parsed_value is not _NOT_JSON and not isinstance(parsed_value, str):
                return self.decode_value(parsed_value, is_lenient)
        expected = _select_non_empty(self.schema, "type", "enum", "description") or self.schema
        actual = json.dumps(value, ensure_ascii=False, default=float)
        raise _MismatchError(f" must match {expected}, got {actual:.80}")

    def add_descriptions(self, *descriptions: str | None) -> _Decoder:
        """Return a copy whose schema is read-only, and has `descriptions` before its own."""
        texts = [text for text in (*descriptions, self.schema.get("description")) if text]
        schema = self.schema | _select_non_empty({"description": "\n".join(texts).strip()})
        return copy.replace(self, schema=_freeze_json("a schema", schema))


class _Context(NamedTuple):
    """The position of an annotation: its field, whether the schema is strict, and the annotations around it."""

    field: str
    is_strict: bool
    parents: tuple[object, ...] = ()


class _Field(NamedTuple):
    """A field of a class, or a parameter of a function."""

    annotation: Any
    is_required: bool
    description: str | None = None


def _build_decoder(annotation: Any, context: _Context) -> _Decoder:
    """Return the decoder for `annotation`, or raise TypeError if it is not supported."""
    if annotation in context.parents:
        raise TypeError(f"{context.field} has the recursive annotation {annotation!r:.80}; {_MANUAL_SCHEMA_HINT}")
    context = context._replace(parents=(*context.parents, annotation))
    decoder = (
        _build_wrapper_decoder(annotation, context)
        or _build_generic_decoder(annotation, context)
        or _build_class_decoder(annotation or NoneType, context)
    )
    if decoder is None:
        origin = get_origin(annotation) or annotation
        hint = next((hint for cls, hint in _ANNOTATION_HINTS.items() if cls is origin), _MANUAL_SCHEMA_HINT)
        raise TypeError(f"{context.field} has the unsupported annotation {annotation!r:.80}; {hint}")
    return decoder


def _build_wrapper_decoder(annotation: Any, context: _Context) -> _Decoder | None:
    """Return the decoder for an annotation that only names, qualifies or describes another; otherwise None."""
    if isinstance(annotation, TypeAliasType):
        return _build_decoder(call_evaluate_function(annotation.evaluate_value, Format.FORWARDREF), context)
    if isinstance(annotation, NewType):
        return _build_decoder(annotation.__supertype__, context)
    if get_origin(annotation) in _ANNOTATION_WRAPPERS:
        inner_annotation, *descriptions = get_args(annotation)
        for description in descriptions:
            _require_type(f"the Annotated metadata of {context.field}", description, str, _METADATA_HINT)
        return _build_decoder(inner_annotation, context).add_descriptions(*descriptions)
    return None


def _build_generic_decoder(annotation: Any, context: _Context) -> _Decoder | None:
    """Return the decoder for a union, a Literal, Any or a supported collection; otherwise None."""
    origin = get_origin(annotation) or annotation
    args = get_args(annotation)
    if origin is Union:
        return _build_union_decoder([_build_decoder(arg, context) for arg in args])
    if origin is Literal:
        return _build_enum_decoder(args, context)
    if origin in (list, Sequence) and args:
        return _build_array_decoder(list, _build_decoder(args[0], context))
    if origin is tuple and args[1:] == (...,):
        return _build_array_decoder(tuple, _build_decoder(args[0], context))
    if context.is_strict:  # It has no open objects.
        return None
    if origin is Any:
        return _Decoder({}, input_types=_JSON_TYPES, convert=_convert_any)
    if origin is dict:
        key_annotation, item_annotation = args or (str, Any)
        if _build_decoder(key_annotation, context).exact_types == (str,):
            return _build_dict_decoder(_build_decoder(item_annotation, context))
    return None


def _build_class_decoder(cls: object, context: _Context) -> _Decoder | None:
    """Return the decoder for an Enum, a record or a scalar; otherwise None."""
    if not isinstance(cls, type):
        return None
    if issubclass(cls, enum.Enum):
        return _build_enum_decoder(list(cls), context).add_descriptions(cls.__doc__)
    if _is_record_class(cls):
        fields = _list_dataclass_fields(cls) if dataclasses.is_dataclass(cls) else _list_typed_dict_fields(cls)
        decoder = _build_record_decoder(cls, fields, context._replace(field=cls.__name__))
        return decoder.add_descriptions(_get_own_docstring(cls))
    return _get_scalar_decoders().get(cls)


def _build_union_decoder(branches: list[_Decoder]) -> _Decoder:
    def convert_union(value: object, is_lenient: bool) -> object:
        try:
            return _select_branch(branches, value, is_lenient=False)
        except _MismatchError:
            if not is_lenient:
                raise
        return _select_branch(branches, value, is_lenient=True)

    exact_types = branches[0].exact_types
    if NoneType in branches[-1].exact_types:  # For X | None, this saves an exception per null.
        exact_types += (NoneType,)
    return _Decoder({"anyOf": [branch.schema for branch in branches]}, exact_types, _JSON_TYPES, convert_union)


def _select_branch(branches: list[_Decoder], value: object, is_lenient: bool) -> object:
    """Return the result of the first branch that accepts `value`. An integer becomes a float only as a last resort."""
    messages = []
    float_result = None
    for branch in branches:
        try:
            # The union itself parses a string as JSON, and then selects again.
            result = branch.decode_value(value, is_lenient, parses_string=False)
        except _MismatchError as mismatch:
            messages.append(str(mismatch))
            continue
        if not (type(value) is int and type(result) is float):
            return result
        float_result = result
    if float_result is None:
        raise _MismatchError(", or".join(messages))
    return float_result


def _build_enum_decoder(members: Sequence[object], context: _Context) -> _Decoder:
    """Return the decoder for the values of a Literal or the members of an Enum."""
    values = [member.value if isinstance(member, enum.Enum) else member for member in members]
    values_by_type = defaultdict(list)
    for value in _freeze_json(context.field, values):
        type_name = _build_decoder(type(value), context).schema["type"]
        values_by_type[type_name].append(value)
    # Anthropic rejects an enum that has a list of types.
    schemas = [{"type": type_name, "enum": group} for type_name, group in values_by_type.items()]
    schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    # The second item of a key separates True from 1, which Python considers equal.
    keys = [(value, type(value) is bool) for value in _try_parse_json(_encode_json(values), Decimal)]

    def convert_member(value: object, is_lenient: bool) -> object:
        return members[keys.index((value, type(value) is bool))]

    return _Decoder(schema, input_types=_JSON_TYPES, convert=convert_member)


def _build_array_decoder(result_type: Callable[[list[object]], object], item_decoder: _Decoder) -> _Decoder:
    def convert_array(value: list[object], is_lenient: bool) -> object:
        items = []
        for index, item in enumerate(value):
            try:
                items.append(item_decoder.decode_value(item, is_lenient))
            except _MismatchError as mismatch:
                raise _MismatchError(f"[{index}]{mismatch}") from None
        return result_type(items)

    return _Decoder({"type": "array", "items": item_decoder.schema}, input_types=(list,), convert=convert_array)


def _build_dict_decoder(item_decoder: _Decoder) -> _Decoder:
    def convert_dict(value: _JsonDict, is_lenient: bool) -> object:
        items = {}
        for key, item in value.items():
            try:
                items[key] = item_decoder.decode_value(item, is_lenient)
            except _MismatchError as mismatch:
                raise _MismatchError(f"[{key!r:.80}]{mismatch}") from None
        return items

    schema = {"type": "object", "additionalProperties": item_decoder.schema}
    return _Decoder(schema, input_types=(dict,), convert=convert_dict)


def _build_record_decoder(factory: _Function, fields: dict[str, _Field], context: _Context) -> _Decoder:
    """Return the decoder for the fields of a class or the parameters of a function, which `factory` takes by name."""
    decoders = {}
    for name, field in fields.items():
        decoder = _build_decoder(field.annotation, context._replace(field=f"{context.field}.{name}"))
        decoders[name] = decoder.add_descriptions(field.description) if field.description else decoder
    required_names = [name for name, field in fields.items() if field.is_required]
    schema_required_names = list(fields) if context.is_strict else required_names

    def convert_record(value: _JsonDict, is_lenient: bool) -> object:
        arguments = _decode_fields(value, decoders, required_names, is_lenient)
        if len(arguments) < len(decoders):
            for name in required_names if is_lenient else schema_required_names:
                if name not in arguments:
                    raise _MismatchError(f".{name} is missing")
        try:
            return factory(**arguments)
        except ValueError as error:  # From the class's __post_init__().
            raise _MismatchError(f" is not a valid {context.field}: {error}") from None

    properties = {name: decoder.schema for name, decoder in decoders.items()}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    if schema_required_names:  # Some servers reject an empty list.
        schema["required"] = schema_required_names
    return _Decoder(schema, input_types=(dict,), convert=convert_record)


def _decode_fields(
    value: _JsonDict, decoders: dict[str, _Decoder], required_names: list[str], is_lenient: bool
) -> dict[str, object]:
    fields = dict(value)  # Most fields need no conversion.
    for name, item in value.items():
        decoder = decoders.get(name)
        if decoder is None:
            raise _MismatchError(f".{name:.80} is not a known field")
        if type(item) in decoder.exact_types:
            continue
        try:
            fields[name] = decoder.decode_value(item, is_lenient)
        except _MismatchError as mismatch:
            means_default = is_lenient and item is None and name not in required_names
            if not means_default:
                raise _MismatchError(f".{name}{mismatch}") from None
            del fields[name]
    return fields


def _build_string_decoder(
    parse_string: Callable[[Any], object], description: str, pattern: str = "", format_name: str = ""
) -> _Decoder:
    """Return the decoder for a type that the model writes as a string. `pattern` matches what its schema allows."""

    def convert_string(value: object, is_lenient: bool) -> object:
        if pattern and not is_lenient:
            if not (isinstance(value, str) and re.fullmatch(pattern, value)):
                raise ValueError("the value does not match the pattern")
        return parse_string(value)

    schema = {"type": "string", "description": description}
    if format_name:
        schema["format"] = format_name
    elif pattern:
        schema["pattern"] = f"^{pattern}$"
    return _Decoder(schema, input_types=(str,), convert=convert_string)


@functools.cache
def _get_scalar_decoders() -> dict[type, _Decoder]:
    """Return the decoder of each scalar type. As a constant, this table would defeat the lazy imports.

    Servers that compile a schema to a grammar enforce "format" and "pattern", and never show "description" to the
    model. datetime has a pattern, because the format "date-time" would force the model to invent a UTC offset.
    """
    decimal_decoder = _build_string_decoder(_parse_decimal, "A decimal number, such as 19.99", _DECIMAL_PATTERN)
    return {
        str: _Decoder({"type": "string"}, exact_types=(str,)),
        bool: _Decoder({"type": "boolean"}, exact_types=(bool,)),
        NoneType: _Decoder({"type": "null"}, exact_types=(NoneType,)),
        int: _Decoder({"type": "integer"}, exact_types=(int,), input_types=(Decimal,), convert=_convert_integer),
        float: _Decoder({"type": "number"}, input_types=(Decimal, int), convert=_convert_float),
        Decimal: copy.replace(decimal_decoder, input_types=(str, Decimal, int)),
        date: _build_string_decoder(date.fromisoformat, "An ISO 8601 date, as YYYY-MM-DD", _DATE_PATTERN, "date"),
        datetime: _build_string_decoder(
            _parse_datetime, "An ISO 8601 time, as YYYY-MM-DDThh:mm:ss and any offset", _DATETIME_PATTERN
        ),
        Path: _build_string_decoder(Path, "A file system path"),
        UUID: _build_string_decoder(UUID, "A UUID", _UUID_PATTERN, "uuid"),
    }


def _convert_integer(value: Decimal, is_lenient: bool) -> int:
    """Accept 2.0 for 2, since JSON has only one number type."""
    if value % 1:
        raise ValueError("the number has a fractional part")
    return int(value)


def _convert_float(value: Decimal | int, is_lenient: bool) -> float:
    number = float(value)
    if math.isinf(number):
        raise ValueError("the number is too large for a float")
    if not is_lenient and type(value) is int and number != value:
        raise ValueError("a float would round the integer, which another branch of the union may not")
    return number


def _convert_any(value: object, is_lenient: bool) -> object:
    """Return `value` with a float for each Decimal."""
    return json.loads(json.dumps(value, default=float, allow_nan=False))


def _parse_decimal(value: str | int | Decimal) -> Decimal:
    number = Decimal(value)
    if not number.is_finite():
        raise ValueError("the number is not finite")
    return number


def _parse_datetime(text: str) -> datetime:
    text = text.upper()  # RFC 3339 also allows "t" and "z".
    if not re.fullmatch("[0-9W-]+([T ].+)?", text):  # fromisoformat() would read "2027-01-02+05:00" as 5 o'clock.
        raise ValueError('the time must follow "T" or a space')
    return datetime.fromisoformat(text)


def _is_record_class(annotation: object) -> bool:
    """Return whether `annotation` is a dataclass or a TypedDict, including one from typing_extensions."""
    if not isinstance(annotation, type):
        return False
    return dataclasses.is_dataclass(annotation) or hasattr(annotation, "__total__")


def _get_own_docstring(cls: type) -> str:
    """Return the docstring of `cls`, unless @dataclass has generated it from the name and the signature."""
    docstring = cls.__doc__ or ""
    name, _, signature = docstring.partition("(")
    is_generated = name == cls.__name__ and (not signature or signature.endswith(")"))
    return "" if is_generated else docstring


def _list_dataclass_fields(cls: type) -> dict[str, _Field]:
    annotations = _resolve_annotations(cls, cls.__name__)
    descriptions = {field.name: field.doc for field in dataclasses.fields(cls)}
    return {
        name: _Field(annotations.get(name), _is_required_parameter(cls.__name__, parameter), descriptions.get(name))
        for name, parameter in _get_parameters(cls).items()
    }


def _list_typed_dict_fields(cls: Any) -> dict[str, _Field]:
    return {
        name: _Field(annotation, _is_required_key(annotation, default=name in cls.__required_keys__))
        for name, annotation in _resolve_annotations(cls, cls.__name__).items()
    }


def _is_required_key(annotation: Any, default: bool) -> bool:
    """Apply Required or NotRequired, which __required_keys__ ignores if the annotation is a string."""
    origin = get_origin(annotation)
    if origin in (Required, NotRequired):
        return origin is Required
    if origin in _ANNOTATION_WRAPPERS:
        return _is_required_key(get_args(annotation)[0], default)
    return default


def _is_required_parameter(owner_name: str, parameter: inspect.Parameter) -> bool:
    """Return whether `parameter` has no default. Raise TypeError if its default only describes a field."""
    default = parameter.default
    # The field objects of pydantic, dataclasses and msgspec all have these two attributes.
    if hasattr(default, "default") and hasattr(default, "default_factory"):
        raise TypeError(
            f"{owner_name}.{parameter.name} has a {type(default).__name__} object as its default; use a plain default, "
            'Annotated[T, "description"], and Literal or your own check for a constraint'
        )
    return default is parameter.empty


def _resolve_annotations(owner: Any, name: str, namespace: dict[str, Any] | None = None) -> dict[str, Any]:
    try:
        return get_type_hints(owner, namespace, include_extras=True)
    except (NameError, TypeError) as error:
        annotations = inspect.get_annotations(owner, format=Format.STRING)
        raise TypeError(f"cannot resolve the annotations of {name} {annotations}: {error}") from None


def _get_parameters(function: _Function) -> dict[str, inspect.Parameter]:
    """Return the parameters of `function`, except those that a functools.partial binds."""
    # Decorators are skipped, up to an object that binds arguments.
    function = inspect.unwrap(function, stop=lambda wrapper: isinstance(wrapper, (functools.partial, MethodType)))
    if isinstance(function, functools.partial):
        unbound = list(_get_parameters(function.func).items())[len(function.args) :]
        return {name: parameter for name, parameter in unbound if name not in function.keywords}
    return dict(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters)


# --- Tools


def as_tool(function: _Function) -> _JsonDict:
    """Return the tool definition of a function, method or functools.partial, from its signature and docstring.

    Parameters take the annotations of as_format(), and also dict[str, T], dict and Any. A parameter or nested field
    with a default is optional. The model cannot see or override the arguments that a partial binds.
    """
    declaration = {
        "name": _get_tool_name(function),
        "description": inspect.getdoc(_find_owner(function, "__doc__")),
        "parameters": _copy_json(_build_arguments_decoder(function).schema),
    }
    return {"type": "function", "function": _select_non_empty(declaration)}


def call_tool(call: ToolCall, functions: Sequence[_Function]) -> Message:
    """Run `call` with validated arguments, and return the tool message to append.

    An unknown name or invalid arguments become the result, for the model to read. The function's own exception
    propagates. A result is a non-empty str, or is sent as JSON: JSON values, dataclasses, enums, sets, iterators, and
    as strings the datetime types, Decimal, Fraction, Path and UUID. Any other type is a TypeError.
    """
    _require_type("call", call, ToolCall, "an item of reply.tool_calls")
    result = _run_call(call, _index_functions(functions), catch=())
    return Message.tool(call.id, _serialize_result(result, catch=()))


def run_tools(
    client: Client,
    params: ChatParameters,
    functions: Sequence[_Function],
    *,
    max_rounds: int = 10,
    on_text: Callable[[str], object] | None = None,
    on_reply: Callable[[Completion], object] | None = None,
    catch: tuple[type[Exception], ...] = (),
) -> tuple[Completion, ChatParameters]:
    """Run the model's calls until it makes none. Return the final Completion and the complete conversation.

    functions    replaces the function tools in `params`; tools of other types are kept
    max_rounds   the limit on the number of rounds, each a completion and its calls; reaching it is an OutputError
    on_text      if given, each response is streamed, and this receives its text
    on_reply     receives each Completion before its calls run
    catch        the exception classes that become the tool result instead of propagating

    A JSON response_format prevents calls on llama.cpp and Ollama, so each round is sent without it. If the model makes
    no call, only `on_reply` receives that completion, and the round is sent again with the format. This costs one more
    request per loop, and `on_text` receives only the text of requests that have the format.

    A completion with no call is an OutputError if it has the finish reason "tool_calls", or if it has no text and is
    cut short or only reasoning. A tool_choice that forces a call applies only to the first round, and is removed from
    the conversation. In the name of a call, each character that servers reject is replaced with "_".

    An exception from any round carries the conversation as `params`, and passing that back resumes the loop. A function
    that has returned never runs again. Pending calls run first, without `on_reply`, so to approve each call, write a
    loop around call_tool() instead. A call that a later user message skipped gets the result "not run".
    """
    _require_type("params", params, ChatParameters, "a ChatParameters")
    _require_type("max_rounds", max_rounds, int, "an integer")
    _require_range("max_rounds", max_rounds, 1)
    _require_type("catch", catch, (tuple, type), "a tuple of exception classes")
    loop = _ToolLoop(client, params, _index_functions(functions), on_text, on_reply, catch)
    try:
        reply = loop.run_rounds(max_rounds)
    except BaseException as error:
        _attach_params(error, loop.params)
        raise
    return reply, loop.params


class _ToolLoop:
    """The state of run_tools(). `params` is the conversation so far, which is resumable after each step."""

    def __init__(
        self,
        client: Client,
        params: ChatParameters,
        functions: dict[str, _Function],
        on_text: Callable[[str], object] | None,
        on_reply: Callable[[Completion], object] | None,
        catch: tuple[type[Exception], ...],
    ) -> None:
        self._client = client
        self._functions = functions
        self._on_text = on_text
        self._on_reply = on_reply or _ignore_value
        self._catch = catch
        payload = params.build()._payload
        self._defers_format = bool(functions) and _is_json_format(payload.get("response_format"))
        self._later_tool_choice = _remove_forced_choice(payload.get("tool_choice"))
        tools = [tool for tool in _get_objects(payload, "tools") if "function" not in tool]
        tools += map(as_tool, functions.values())
        self.params, self._pending_calls = _repair_history(params.tools(tools or None))

    def run_rounds(self, max_rounds: int) -> Completion:
        self._run_pending_calls()
        reply = None
        for _ in range(max_rounds):
            reply = self._request_round()
            self._append_reply(reply)
            if not reply.tool_calls:
                return reply
            self._run_pending_calls()
        raise OutputError(f"the model was still calling tools after max_rounds={max_rounds}", reply)

    def _request_round(self) -> Completion:
        if self._defers_format:
            on_text = None if self._on_text is None else _ignore_value
            reply = _request_completion(self._client, self.params.response_format(None), on_text)
            if reply.tool_calls or _is_unusable(reply):
                return reply
            self._on_reply(reply)
        return _request_completion(self._client, self.params, self._on_text)

    def _append_reply(self, reply: Completion) -> None:
        if _is_unusable(reply):
            self._on_reply(reply)
            raise OutputError(f"no tool call or final text arrived (finish reason {reply.finish_reason!r})", reply)
        message, self._pending_calls = _sanitize_calls(reply.message)
        self.params = self.params.append(message).tool_choice(self._later_tool_choice)
        if message is not reply.message:  # on_reply may be a guard, so it must see the names that will run.
            reply = copy.replace(reply, message=message, tool_calls=self._pending_calls)
        self._on_reply(reply)

    def _run_pending_calls(self) -> None:
        for call in self._pending_calls:
            result = _run_call(call, self._functions, self._catch)
            # The function has run, so the call gets a result even if serialization raises. Resuming then skips it.
            content = "Error: the function ran, but its result could not be serialized"
            try:
                content = _serialize_result(result, self._catch)
            finally:
                self.params = self.params.append(Message.tool(call.id, content))


def _ignore_value(value: object) -> None:
    pass


def _request_completion(client: Client, params: ChatParameters, on_text: Callable[[str], object] | None) -> Completion:
    if on_text is None:
        return client.complete(params)
    with client.stream(params) as stream:
        for text in stream:
            on_text(text)
        return stream.result()


def _is_json_format(response_format: object) -> bool:
    return isinstance(response_format, Mapping) and response_format.get("type") != "text"


def _is_unusable(reply: Completion) -> bool:
    """Return whether `reply` can neither continue the loop nor end it."""
    if reply.tool_calls:
        return False
    if (reply.finish_reason or "").lower() in ("tool_call", "tool_calls", "tool_use"):
        return True
    if reply.text.strip():
        return False
    has_reasoning = bool(reply.reasoning) or any(key in reply.message for key in _REASONING_KEYS)
    has_other_output = bool(reply.refusal or reply.audio)
    return reply.cut_short or (has_reasoning and not has_other_output)


def _remove_forced_choice(tool_choice: Any) -> Any:
    """Return a tool_choice that lets the model stop calling tools."""
    if isinstance(tool_choice, Mapping) and "allowed_tools" in tool_choice:
        return {**tool_choice, "allowed_tools": {**tool_choice["allowed_tools"], "mode": "auto"}}
    return tool_choice if tool_choice in ("auto", "none") else None


def _attach_params(error: BaseException, params: ChatParameters) -> None:
    """Set error.params. A nested loop's conversation is replaced, but not the `params` of a database error."""
    previous_params = getattr(error, "params", params)
    if isinstance(error, ChatError) or isinstance(previous_params, ChatParameters):
        object.__setattr__(error, "params", params)  # The exception may be a frozen dataclass.


def _repair_history(params: ChatParameters) -> tuple[ChatParameters, list[ToolCall]]:
    """Return a conversation that servers accept: each call has a valid name, and each skipped call has a result.

    Also return the pending calls: those at the end of the history that have no result yet.
    """
    messages = []
    pending: list[ToolCall] = []
    for message in params.history:
        if message["role"] == "tool":
            pending = [call for call in pending if call.id != message.get("tool_call_id")]
        else:
            messages += [Message.tool(call.id, "Error: this call was not run") for call in pending]
            message, pending = _sanitize_calls(message)
        messages.append(message)
    valid_ids = {call.id for call in pending if call.id and isinstance(call.id, str)}
    if len(valid_ids) < len(pending):
        raise TypeError("each item of tool_calls in messages must have a unique id, as a string")
    return params.messages(messages), pending


def _sanitize_calls(message: Message) -> tuple[Message, list[ToolCall]]:
    """Return `message` with valid function names, and its calls. Models generate names such as "functions.search"."""
    if "tool_calls" not in message:
        return message, []
    calls = _parse_tool_calls(message)
    if all(call.name == _sanitize_name(call.name) for call in calls):
        return message, calls
    message = Message(message, tool_calls=[_sanitize_call_name(call) for call in message["tool_calls"]])
    return message, _parse_tool_calls(message)


def _sanitize_call_name(call: _JsonDict) -> _JsonDict:
    function = _get_field(call, "function", dict)
    if not function:
        return call
    name = _sanitize_name(_get_field(function, "name", str))
    return {**call, "function": {**function, "name": name}}


def _index_functions(functions: Sequence[_Function]) -> dict[str, _Function]:
    """Return `functions` by their tool names."""
    _require_type("functions", functions, _ARRAY, "a list")
    functions_by_name = {}
    for function in functions:
        name = _get_tool_name(function)
        if name in functions_by_name:
            raise ValueError(f"duplicate tool name {name!r} in functions")
        functions_by_name[name] = function
    return functions_by_name


def _find_owner(function: _Function, attribute: str) -> _Function:
    """Return `function` or, if it is a functools.partial that has no `attribute` of its own, what it calls."""
    while isinstance(function, functools.partial) and attribute not in vars(function):
        function = function.func
    return function


def _get_tool_name(function: _Function) -> str:
    owner = _find_owner(function, "__name__")
    if not hasattr(owner, "__name__") or isinstance(owner, type) or inspect.iscoroutinefunction(function):
        raise TypeError(f"a tool must be a named function, not a class or an async function; got {owner!r:.80}")
    return _sanitize_name(owner.__name__)


def _find_globals(function: _Function) -> dict[str, Any]:
    """Return the namespace in which `function` was defined. Decorators may be outside a partial, and inside it."""
    owner = _find_owner(inspect.unwrap(function), "__globals__")
    return getattr(inspect.unwrap(owner), "__globals__", {})


def _build_arguments_decoder(function: _Function) -> _Decoder:
    tool_name = _get_tool_name(function)
    parameters = _get_parameters(function)
    for name, parameter in parameters.items():
        is_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if parameter.annotation is parameter.empty or not is_keyword:
            raise TypeError(f"{tool_name}.{name} must have an annotation, and accept one value by keyword")
    # Only these annotations are resolved. Those of the result and of bound arguments may name unimported types.
    owner = SimpleNamespace(__annotations__={name: parameter.annotation for name, parameter in parameters.items()})
    annotations = _resolve_annotations(owner, tool_name, _find_globals(function))
    fields = {
        name: _Field(annotations[name], _is_required_parameter(tool_name, parameter))
        for name, parameter in parameters.items()
    }
    return _build_record_decoder(dict, fields, _Context(tool_name, is_strict=False))


def _run_call(call: ToolCall, functions: dict[str, _Function], catch: tuple[type[Exception], ...]) -> object:
    """Return the function's result, or an error message for the model."""
    if call.name not in functions:
        return f"Error: there is no tool named {call.name!r:.80}; use one of {list(functions)}"
    function = functions[call.name]
    decoder = _build_arguments_decoder(function)
    try:
        arguments = cast(_JsonDict, decoder.decode_value(_parse_arguments_json(call, Decimal), is_lenient=True))
    except (OutputError, _MismatchError) as error:
        return f"Error: {str(error).removeprefix('.')}"
    try:
        return function(**arguments)
    except catch as error:
        return _describe_exception(error)


def _describe_exception(error: Exception) -> str:
    return f"Error: {type(error).__name__}: {error}"


def _serialize_result(result: Any, catch: tuple[type[Exception], ...]) -> str:
    if isinstance(result, Iterator):
        try:
            result = list(result)  # A generator's code runs only now.
        except catch as error:
            return _describe_exception(error)
    if _is_text_part(result):  # From attach().
        result = result["text"]
    if isinstance(result, str):
        return result
    return json.dumps(_convert_to_json(result), ensure_ascii=False)


def _convert_to_json(value: object) -> Any:
    """Convert a tool's result to JSON types, or raise TypeError. The str() of other objects may omit their data."""
    if isinstance(value, enum.Enum):
        return _convert_to_json(value.value)
    if isinstance(value, (str, int, float, NoneType)):
        return value
    if isinstance(value, (list, tuple, Set, Iterator)):
        return list(map(_convert_to_json, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if _is_media_part(value):
        raise TypeError("a tool result cannot be a media part; send it in a Message.user() after the result")
    if isinstance(value, Mapping):
        converted = {str(_convert_to_json(key)): _convert_to_json(item) for key, item in value.items()}
        if len(converted) == len(value):  # Otherwise two keys, such as 1 and "1", have the same text.
            return converted
    if isinstance(value, (date, time_of_day, timedelta, Decimal, Fraction, PurePath, UUID)):
        return str(value)
    raise TypeError(f"a tool result of type {type(value).__name__} cannot be sent without loss; return a str or JSON")


def _is_media_part(value: object) -> bool:
    match value:
        case (
            {"type": "image_url", "image_url": {"url": _}}
            | {"type": "input_audio", "input_audio": {"data": _}}
            | {"type": "file", "file": {"file_data": _}}
        ):
            return True
        case _:
            return False


# --- Command line

_STDIN_NOTICE_DELAY = 2
_MISSPELLING_CUTOFF = 0.85  # "max_token" is above this similarity to a field's name, and "top_k" is below it.
_MULTILINE_DELIMITER = '"""'


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status. --help, --version and a closed pipe raise SystemExit(0).

    The status is 0 for success; 1 for an error, a refusal, or an empty or truncated response; 2 for a usage error; and
    130 for Ctrl-C.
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


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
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
    add(
        "-o",
        "--option",
        action="append",
        default=[],
        metavar="FIELD=VALUE",
        help="any field, as JSON or a string; null unsets it",
    )
    add("-c", "--conversation", metavar="FILE", help="continue the conversation saved in FILE, or start one")
    add("--base-url", metavar="URL", help="the server (default: OPENAI_BASE_URL, else OpenAI)")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="the limit on each wait (default: 600)")
    add("--json", action="store_true", help="print the complete response")
    add("--dry-run", action="store_true", help="print the request body without sending it")
    add("--offline", action="store_true", help="echo the prompt, with no server")
    add("-v", "--verbose", action="store_true", help="log the request and response on standard error")
    add("--version", action="version", version=f"chatreq {__version__}")
    return parser.parse_intermixed_args(argv)


def _run_command(args: argparse.Namespace) -> None:
    if args.verbose or sys.stderr.isatty():
        logging.basicConfig(format="%(message)s", level="DEBUG" if args.verbose else "INFO", force=True)
    conversation = _Conversation(args)
    is_terminal = sys.stdin is not None and sys.stdin.isatty()
    if is_terminal and not (args.prompt or args.dry_run):
        _run_chat(conversation)
    else:
        conversation.run_turn(_read_prompt(args))


class _Conversation:
    """The command's conversation. A failed turn does not change it."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._file = _ConversationFile(args.conversation) if args.conversation else None
        saved_params = self._file.load_params() if self._file else ChatParameters()
        self._params = _apply_arguments(saved_params, args)
        self._attachments = [attach(path) for path in args.attach]
        self._client = OfflineClient() if args.offline else Client(args.base_url, timeout=args.timeout)
        self._printer = _Printer(exits_on_closed_pipe=self._file is None)
        self._prints_json: bool = args.json
        self._is_dry_run: bool = args.dry_run

    def run_turn(self, prompt: str) -> None:
        params, _ = _repair_history(self._params.append(Message.user(prompt, *self._attachments)))
        # Only --offline runs without a model.
        unsaved_defaults: _JsonDict = {"model": "offline", "stream": None if self._prints_json else True}
        body = RequestBody(**(unsaved_defaults | params._fields))
        if self._is_dry_run:
            self._printer.print_json(body.to_dict())
            return
        if self._file:
            self._file.require_writable()
        reply = self._print_response(body)
        _require_usable_reply(reply, body)
        params = params.append(reply.message)
        if self._file:
            self._file.save_params(params)
        self._params = params
        self._attachments = []
        if self._printer.is_pipe_closed:
            sys.exit(0)
        if reply.cut_short:
            _print_notice(_describe_truncation(reply))
        if not self._prints_json and (reply.other_choices or _has_other_output(reply)):
            _print_notice("the response contains more than this text; --json prints all of it")

    def _print_response(self, body: RequestBody) -> Completion:
        if body.stream and not self._prints_json:
            with self._client.stream(body) as stream:
                self._printer.print_chunks(stream.chunks())
                return stream.result()
        reply = self._client.complete(body)
        if self._prints_json:
            self._printer.print_json(reply.raw)
        else:
            self._printer.print_chunks([Chunk(reply.text, reply.reasoning, reply.raw)])
        return reply


def _require_usable_reply(reply: Completion, body: RequestBody) -> None:
    """Raise OutputError if `reply` is a refusal, is empty, or is truncated other than at the user's token limit."""
    if reply.refusal:
        raise OutputError(f"the model refused: {reply.refusal}")
    has_text = bool(reply.text.strip())
    if reply.cut_short:
        is_at_limit = (reply.finish_reason or "").lower() in ("length", "max_tokens")
        has_user_limit = body.max_tokens or body.max_completion_tokens
        if not (is_at_limit and has_user_limit and has_text):
            raise OutputError(_describe_truncation(reply))
    if not (has_text or _has_other_output(reply)):
        raise OutputError(f"the response has no text (finish reason {reply.finish_reason!r})")


def _describe_truncation(reply: Completion) -> str:
    return f"the response is truncated (finish reason {reply.finish_reason!r})"


def _has_other_output(reply: Completion) -> bool:
    """Return whether the first choice has output that is not text."""
    message = _find_message(_sort_choices(reply.raw["choices"])[0])
    return bool(_select_non_empty(message, "tool_calls", "function_call", "audio", "images"))


def _apply_arguments(params: ChatParameters, args: argparse.Namespace) -> ChatParameters:
    """Apply -m, -o and -s to a conversation."""
    model = args.model.strip() or params._fields.get("model") or os.environ.get("OPENAI_MODEL", "").strip()
    params = params.model(model or None)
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
    """Apply one -o FIELD=VALUE. An unknown field goes to extra_body, and null unsets any field."""
    name, separator, text = option.partition("=")
    name = name.strip()
    if not (name and separator):
        raise ValueError("-o requires FIELD=VALUE")  # The text is not quoted, since it may contain a credential.
    value = _try_parse_json(text)
    if value is _NOT_JSON:
        value = text
    extra_body = params._fields.get("extra_body", {})
    if name not in _CONSTRAINTS:
        if name not in extra_body:
            _reject_misspelled_field(name)
        items = {key: item for key, item in extra_body.items() if key != name}
        if value is not None:
            items[name] = value
        return params.extra_body(items or None)
    if name == "extra_body" and isinstance(value, dict):
        value = extra_body | value
    try:
        return params._replace_field(name, value)
    except TypeError as error:
        raise ValueError(f"""{error}; write the value of -o as JSON, such as true, 0.5 or '"12"'""") from None


def _reject_misspelled_field(name: str) -> None:
    """Raise ValueError if `name` is close to a field's name. Most servers would ignore it."""
    matches = difflib.get_close_matches(name.lower(), _CONSTRAINTS, n=1, cutoff=_MISSPELLING_CUTOFF)
    if matches:
        raise ValueError(
            f"-o {name} is not a field; did you mean {matches[0]}? "
            f"""To send it as it is, use -o extra_body='{{"{name}": VALUE}}'"""
        )


def _run_chat(conversation: _Conversation) -> None:
    _enable_line_editing()
    _print_notice(f"type one line, or several between two {_MULTILINE_DELIMITER} lines; Ctrl-D exits")
    while True:
        try:
            prompt = _read_typed_prompt()
            if prompt:
                conversation.run_turn(prompt)
        except EOFError:
            return
        except ChatError as error:  # An OSError, such as a failed save, ends the command.
            _print_notice(error)
        except KeyboardInterrupt:
            _print_notice("interrupted")


def _enable_line_editing() -> None:
    """Let input() use readline, which also removes the terminal's limit on the length of a line."""
    if sys.platform == "win32":
        return
    try:
        import readline
    except ImportError:
        return
    # This setting makes a paste one input, but Python disables it. libedit and dumb terminals do not support it.
    if readline.backend == "readline" and os.environ.get("TERM") != "dumb":
        readline.parse_and_bind("set enable-bracketed-paste on")


def _read_typed_prompt() -> str:
    text = _read_line("> " if sys.stdout.isatty() else "")
    if text.strip() != _MULTILINE_DELIMITER:
        is_paste = "\n" in text  # Its first line keeps its indentation.
        return text.rstrip() if is_paste else text.strip()
    lines = []
    while (line := _read_line("")).rstrip() != _MULTILINE_DELIMITER:
        lines.append(line)
    return "\n".join(lines)


def _read_line(prompt: str) -> str:
    line = input(prompt)
    if line.strip() == "\x04":  # The Windows console passes Ctrl-D on as a character.
        raise EOFError("Ctrl-D")
    return line


def _read_prompt(args: argparse.Namespace) -> str:
    piped_text = _read_piped_text(has_prompt=bool(args.prompt or args.attach))
    prompt = "\n\n".join(text for text in (" ".join(args.prompt), piped_text) if text)
    if not (prompt.strip() or args.attach):
        raise ValueError("no prompt: pass one as arguments or on standard input (see --help)")
    return prompt


def _read_piped_text(has_prompt: bool) -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    stdin = sys.stdin.buffer
    if isinstance(stdin, io.BufferedReader):
        if has_prompt and _is_partly_read(stdin):  # A shell's `while read` loop may need the other lines.
            _print_notice(
                "standard input is a partly read file, and is not sent; "
                "to send the remainder, use `cat | chatreq ...`, and to skip it silently, add </dev/null"
            )
            return ""
        _wait_for_input(stdin)
    data = _read_input(stdin, "standard input")
    return _decode_text(data, "standard input").rstrip()


def _is_partly_read(file: io.BufferedReader) -> bool:
    descriptor = file.fileno()
    return os.path.isfile(descriptor) and 0 < file.tell() < os.fstat(descriptor).st_size


def _wait_for_input(stdin: io.BufferedReader) -> None:
    """Wait for the first byte or EOF. If that takes long, tell the user why the command is silent."""
    notice = "waiting for standard input; add </dev/null to skip it"
    timer = threading.Timer(_STDIN_NOTICE_DELAY, _print_notice, [notice])
    timer.start()
    try:
        stdin.peek()
    finally:
        timer.cancel()


class _Printer:
    """Prints responses. After the reader closes the pipe, it exits, or discards the output so a turn can be saved."""

    def __init__(self, exits_on_closed_pipe: bool) -> None:
        self._exits_on_closed_pipe = exits_on_closed_pipe
        self.is_pipe_closed = False

    def print_json(self, document: _JsonDict) -> None:
        self._write_text(json.dumps(document, indent=2) + "\n")

    def print_chunks(self, chunks: Iterable[Chunk]) -> None:
        """Print the text, and the reasoning if standard error is a terminal. End each with a newline."""
        shows_reasoning = sys.stderr.isatty()
        has_open_reasoning_line = False
        has_open_text_line = False
        try:
            for chunk in chunks:
                if chunk.reasoning and shows_reasoning:
                    print(chunk.reasoning, end="", file=sys.stderr, flush=True)
                    has_open_reasoning_line = True
                if chunk.text and has_open_reasoning_line:
                    print(file=sys.stderr)
                    has_open_reasoning_line = False
                if chunk.text:
                    has_open_text_line = not chunk.text.endswith("\n")
                    self._write_text(chunk.text)
        finally:
            if has_open_reasoning_line:
                print(file=sys.stderr)
            if has_open_text_line:
                self._write_text("\n")

    def _write_text(self, text: str) -> None:
        try:
            print(text, end="", flush=True)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Otherwise the flush at exit also fails.
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows reports a closed pipe as EINVAL.
                raise
            self.is_pipe_closed = True
            if self._exits_on_closed_pipe:
                sys.exit(0)


def _print_notice(message: object) -> None:
    print("chatreq:", *str(message).split(), file=sys.stderr)


class _ConversationFile:
    """The file of -c. It is replaced only if it has not changed since it was read.

    As in git, the new content goes to FILE.lock, which is created exclusively and then renamed to FILE.
    """

    def __init__(self, name: str) -> None:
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

    def require_writable(self) -> None:
        """Raise if a turn could not be saved. Finding that out after the request would lose the response."""
        if not os.access(self._path.parent, os.W_OK):
            raise ValueError(f"-c requires a regular file in a writable directory, got {self._path}")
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
            self._lock_path.unlink(missing_ok=True)
            raise
        self._content = content

    def _read_content(self) -> bytes:
        if self._path.is_file():
            return self._path.read_bytes()
        if self._path.exists():
            raise ValueError(f"-c requires a regular file, got {self._path}")
        return b""


if __name__ == "__main__":
    sys.exit(main())
