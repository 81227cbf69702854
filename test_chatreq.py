"""Tests for chatreq, in the order of its sections. Run them with `python3 -m unittest`.

They connect only to loopback servers that they start. The live tests also require CHATREQ_LIVE_URL and
CHATREQ_LIVE_MODEL, and CHATREQ_LIVE_KEY if the server needs one. CHATREQ_LIVE_LACKS lists the features that it lacks:
"n" for several choices, and "refusal" for an error on a prompt that is too long.
"""

import asyncio
import base64
import concurrent.futures
import contextlib
import copy
import dataclasses
import email.utils
import enum
import errno
import functools
import gc
import gzip
import http.client
import http.server
import importlib.util
import inspect
import io
import itertools
import json
import math
import multiprocessing
import operator
import os
import pathlib
import pickle
import random
import re
import select
import shlex
import shutil
import signal
import socket
import sqlite3
import ssl
import stat
import string
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import types
import typing
import unittest
import uuid
import warnings
import weakref
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal, NewType, NotRequired, TypedDict
from unittest import mock

import chatreq
from chatreq import (
    APIError,
    ChatError,
    ChatParameters,
    Client,
    Message,
    OfflineClient,
    OutputError,
    RequestBody,
    ToolCall,
    TransportError,
    as_format,
    as_tool,
    attach,
    call_tool,
    parse,
    run_tools,
)

MODULE_PATH = pathlib.Path(chatreq.__file__).resolve()
PARAMS = ChatParameters("m", [Message.user("Hi")])
API_KEY = "sk-t0p/s3cret+value"
USAGE = {"total_tokens": 9}

# --- Response builders


def make_completion(content="Hello", finish_reason="stop", **message_fields):
    message = {"role": "assistant", "content": content, **message_fields}
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}


def make_chunk(content=None, finish_reason=None, index=0, **delta_fields):
    delta = {"content": content, **delta_fields}
    return {"choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}]}


def make_call(name="add", arguments='{"a": 1, "b": 2}', id="c1", **call_fields):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}, **call_fields}


def make_call_chunk(arguments):
    return make_chunk(tool_calls=[make_call(arguments=arguments, index=0)])


def encode_events(*events):
    """Return an SSE body. Each event is a JSON document, or its data as a str."""
    lines = [event if isinstance(event, str) else json.dumps(event, ensure_ascii=False) for event in events]
    return "".join(f"data: {line}\n\n" for line in lines).encode()


def encode_headers(status=200, **headers):
    lines = [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    return "\r\n".join([f"HTTP/1.1 {status} X", *lines, "", ""]).encode()


def encode_response(body, status=200, **headers):
    if not isinstance(body, bytes):
        body = json.dumps(body).encode()
    return encode_headers(status, content_length=len(body), **headers) + body


def encode_http_chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


CHUNKED_HEADERS = encode_headers(transfer_encoding="chunked")


def encode_chunked_response(*segments):
    return CHUNKED_HEADERS + b"".join(map(encode_http_chunk, [*segments, b""]))


def encode_stream(*events):
    return encode_chunked_response(encode_events(*events))


def encode_stream_start(*events):
    """Return a chunked response without its final HTTP chunk."""
    return CHUNKED_HEADERS + encode_http_chunk(encode_events(*events))


def split_at(sequence, offsets):
    return [sequence[start:end] for start, end in itertools.pairwise([0, *sorted(offsets), None])]


# --- Scripted server


def send_and_close(data):
    """Return a step that sends `data` and closes the connection."""

    def run_step(handler):
        handler.wfile.write(data)
        handler.close_connection = True

    return run_step


def send_and_stall(data=b"", padding=b"", interval=0.01):
    """Return a step that sends `data`, then `padding` repeatedly, until the client disconnects or 20 s have passed."""

    def run_step(handler):
        handler.close_connection = True
        deadline = time.monotonic() + 20
        with contextlib.suppress(OSError):
            handler.wfile.write(data)
            while time.monotonic() < deadline and not select.select([handler.connection], [], [], interval)[0]:
                handler.wfile.write(padding)
        handler.server.disconnected.set()

    return run_step


def send_message(handler, message):
    """Send an assistant message as JSON or SSE, whichever the request selects."""
    if not handler.body.get("stream"):
        handler.wfile.write(encode_response(make_completion(**message) | {"usage": {"total_tokens": 12}}))
        return
    text_chunks = [make_chunk(word) for word in re.split("(?= )", message.get("content") or "")]
    last_chunk = make_chunk(**{"finish_reason": "stop", **message, "content": None})
    handler.wfile.write(encode_stream(*text_chunks, last_chunk, "[DONE]"))


def send_echo(handler):
    send_message(handler, {"content": handler.body["messages"][-1]["content"]})


class ScriptedHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        self.server.connection_count += 1
        if self.server.ssl_context:
            self.request = self.server.ssl_context.wrap_socket(self.request, server_side=True)
        super().setup()

    def finish(self):
        super().finish()
        self.request.close()

    def do_POST(self):
        step = self.server.steps.pop(0) if self.server.steps else self.server.default_step
        if self.server.reads_body:
            self.read_body()
        if callable(step):
            step(self)
        else:
            self.wfile.write(step if isinstance(step, bytes) else encode_response(step))

    def read_body(self):
        length = int(self.headers["Content-Length"])
        data = self.rfile.read(length)
        if len(data) < length:
            raise ConnectionError("the client disconnected before sending the complete body")
        self.body = json.loads(data.decode())
        self.server.requests.append(types.SimpleNamespace(path=self.path, headers=self.headers, body=self.body))

    def do_CONNECT(self):
        """Act as a proxy, and then as the server at the other end of the tunnel."""
        self.server.requests.append(types.SimpleNamespace(path=self.path, headers=self.headers))
        self.wfile.write(encode_headers(self.server.tunnel_status))
        if self.server.tunnel_status != 200:
            return
        self.rfile.close()
        self.request = self.server.tunnel_ssl_context.wrap_socket(self.request, server_side=True)
        super().setup()
        self.close_connection = False

    def log_message(self, *args):
        pass


class ScriptedServer(http.server.ThreadingHTTPServer):
    """Responds with each of `steps` (a JSON document, raw bytes or a function), and then with `default_step`."""

    request_queue_size = 512
    tunnel_status = 200
    reads_body = True

    def __init__(self, ssl_context=None):
        super().__init__(("127.0.0.1", 0), ScriptedHandler)
        self.ssl_context = ssl_context
        self.steps = []
        self.default_step = send_echo
        self.requests = []
        self.connection_count = 0
        self.disconnected = threading.Event()
        self.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{self.server_port}/v1"

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, address)


def setUpModule():
    """Remove the user's keys and proxies from the environment, and block every host except loopback."""
    environment = {name: value for name, value in os.environ.items() if not re.search("(?i)^OPENAI|_proxy$", name)}
    environment["OPENAI_BASE_URL"] = "http://127.0.0.1:9/v1"
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback(host, *args, **kwargs):
        if host not in ("127.0.0.1", "localhost") and host not in os.environ.get("CHATREQ_LIVE_URL", ""):
            raise AssertionError(f"tried to resolve {host}")
        return getaddrinfo(host, *args, **kwargs)

    unittest.enterModuleContext(mock.patch.dict(os.environ, environment, clear=True))
    unittest.enterModuleContext(mock.patch("socket.getaddrinfo", resolve_loopback))


class TestCase(unittest.TestCase):
    """Provides a scripted server and a client for it, each created on first use."""

    @functools.cached_property
    def server(self):
        return self.start_server()

    @functools.cached_property
    def client(self):
        return self.enterContext(Client(self.server.url, retries=0, timeout=10))

    def start_server(self, ssl_context=None):
        server = self.enterContext(ScriptedServer(ssl_context))
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        self.addCleanup(server.shutdown)
        return server

    def get_completion(self, *steps, params=PARAMS, client=None):
        self.server.steps = list(steps)
        return (client or self.client).complete(params)

    def open_stream(self, step, client=None):
        self.server.steps = [step]
        return self.enterContext((client or self.client).stream(PARAMS))

    def set_environment(self, **values):
        self.enterContext(mock.patch.dict(os.environ, values))

    def create_directory(self):
        return pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))

    def write_file(self, name, data):
        path = self.create_directory() / name
        path.write_bytes(data)
        return path

    def start_python(self, *args, **options):
        """Start Python with pipes. It receives SIGINT even if this process ignores that signal."""
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, previous_handler)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return self.enterContext(subprocess.Popen([sys.executable, "-S", *args], **pipes | options))

    def assert_output(self, process, expected_stdout):
        """Assert that a finished process succeeded, and printed only `expected_stdout`."""
        self.assertEqual(process.stderr, "")
        self.assertEqual(process.stdout, expected_stdout)
        self.assertEqual(process.returncode, 0)


def run_python(*args, stdin="", cwd=MODULE_PATH.parent, uses_site_packages=False, **environment):
    command = [sys.executable, *([] if uses_site_packages else ["-S"]), *map(str, args)]
    environment = os.environ | environment
    return subprocess.run(
        command, input=stdin, capture_output=True, encoding="utf-8", cwd=cwd, env=environment, timeout=60
    )


def open_memory_stream(body):
    """Return a Stream over the bytes of a response body, with no socket."""
    response = mock.NonCallableMock(status=200, headers=http.client.HTTPMessage(), body=io.BytesIO(body))
    return chatreq.Stream(chatreq._Request("http://localhost/", b"", {}, "", None, None), response)


def parse_document(document):
    return open_memory_stream(json.dumps(document).encode()).result()


def merge_chunks(*chunks):
    """Return the Completion for `chunks` followed by usage and [DONE]. Check that iteration yields its text."""
    stream = open_memory_stream(encode_events(*chunks, {"choices": [], "usage": USAGE}, "[DONE]"))
    streamed_text = "".join(stream)
    assert streamed_text == stream.result().text
    return stream.result()


def copy_by_pickle(value):
    return pickle.loads(pickle.dumps(value))


def send_prompt(client, text, stream=False):
    return client.complete(ChatParameters("m", [Message.user(text)]).stream(stream))


def set_event_after(seconds):
    event = threading.Event()
    threading.Timer(seconds, event.set).start()
    return event


# --- Sample data

ALL_FIELDS = {
    "model": "m",
    "messages": [{"role": "user", "content": "é😀", "name": "kept"}],
    "temperature": 0,
    "top_p": 0.5,
    "frequency_penalty": -2,
    "presence_penalty": 2.0,
    "logit_bias": {"7": -100},
    "logprobs": True,
    "top_logprobs": 0,
    "max_tokens": 1,
    "max_completion_tokens": 2,
    "n": 3,
    "seed": -4,
    "stop": ["a", "b"],
    "stream": False,
    "stream_options": {"include_usage": True},
    "response_format": {"type": "json_object"},
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "functions": [{"name": "f"}],
    "function_call": {"name": "f"},
    "reasoning_effort": "new",
    "verbosity": "low",
    "service_tier": "flex",
    "modalities": ["text", "audio"],
    "audio": {"voice": "v", "format": "wav"},
    "prediction": {"type": "content", "content": "x"},
    "web_search_options": {},
    "store": False,
    "metadata": {"a": "b"},
    "user": "u",
    "safety_identifier": "s",
    "prompt_cache_key": "k",
    "prompt_cache_options": {"ttl": "30m"},
    "prompt_cache_retention": "24h",
    "moderation": {"model": "x"},
    "extra_body": {"top_k": 5},
    "query_params": {"v": "1"},
}
SIGNED_BLOCK = {"type": "reasoning.text", "index": 0, "text": "Let me see", "signature": "c2ln"}
FULL_MESSAGE = {
    "role": "assistant",
    "content": "Héllo 😀",
    "reasoning": "Let me see",
    "reasoning_details": [SIGNED_BLOCK],
    "audio": {"id": "au", "data": "AQID", "transcript": "Hello"},
    "tool_calls": [make_call(extra_content={"google": {"thought_signature": "c2ln"}}), make_call("now", "{}", "c2")],
}
LOGPROBS = [{"token": "H", "logprob": -0.5}, {"token": "é", "logprob": -1}]
FULL_COMPLETION = {
    "id": "r1",
    "object": "chat.completion",
    "choices": [
        {"index": 0, "message": FULL_MESSAGE, "finish_reason": "tool_calls", "logprobs": {"content": LOGPROBS}}
    ],
    "usage": USAGE,
}


def build_with_methods(fields):
    params = ChatParameters()
    for name, value in fields.items():
        params = getattr(params, name)(value)
    return params


def generate_json(rng, depth=2):
    if depth and rng.random() < 0.5:
        items = [generate_json(rng, depth - 1) for _ in range(rng.randrange(3))]
        return rng.choice([items, {rng.choice(["a", "type", "text", "id"]): item for item in items}])
    return rng.choice([None, True, False, 0, 1, -7, 0.5, "", "x", "é\u2028"])


def generate_chunks(rng):
    """Split FULL_COMPLETION into chunks, in which the deltas of different fields are randomly interleaved."""

    def split_text(text):
        return split_at(text, [rng.randrange(len(text) + 1) for _ in range(rng.randrange(3))])

    blocks = [SIGNED_BLOCK | {"text": text, "signature": None} for text in split_text(SIGNED_BLOCK["text"])]
    blocks.append(SIGNED_BLOCK | {"text": ""})
    calls = []
    for index, call in enumerate(FULL_MESSAGE["tool_calls"]):
        calls.append(call | {"index": index, "function": {"name": call["function"]["name"]}})
        for text in split_text(call["function"]["arguments"]):
            calls.append({"index": index, "function": {"arguments": text}})
    delta_queues = [
        [{"role": "assistant", "content": text} for text in split_text(FULL_MESSAGE["content"])],
        [{"reasoning": text} for text in split_text(FULL_MESSAGE["reasoning"])],
        [{"reasoning_details": [block]} for block in blocks],
        [{"audio": {"id": "au", "data": text}} for text in split_text("AQID")],
        [{"audio": {"transcript": text}} for text in split_text("Hello")],
        [{"tool_calls": [call]} for call in calls],
    ]
    choices = []
    while any(delta_queues):
        queue = rng.choice([queue for queue in delta_queues if queue])
        choices.append({"index": 0, "delta": queue.pop(0)})
    choices += [{"index": 0, "logprobs": {"content": [entry]}} for entry in LOGPROBS]
    choices.append({"index": 0, "finish_reason": "tool_calls"})
    return [{"id": "r1", "choices": [choice]} for choice in choices] + [{"choices": [], "usage": USAGE}]


# --- Module


class ModuleTest(TestCase):
    def test_works_without_extras(self):
        core_source = re.split("(?m)^# --- Extras", MODULE_PATH.read_text("utf-8"))[0]
        directory = self.write_file("chatreq.py", core_source.encode()).parent
        code = """if True:
            from chatreq import *
            params = ChatParameters("m", [Message.user("a", {"type": "text", "text": "b c"})])
            client = Client()
            print(repr(client.complete(params).text), list(client.stream(params)), {"attach", "parse"} & set(dir()))
        """
        process = run_python("-W", "error", "-c", code, cwd=directory, OPENAI_BASE_URL=self.server.url)
        self.assert_output(process, "'a\\n\\nb c' ['a\\n\\nb', ' c'] set()\n")

    def test_loads_by_path_without_reading_environment(self):
        spec = importlib.util.spec_from_file_location("vendored", MODULE_PATH)
        module = importlib.util.module_from_spec(spec)
        with mock.patch("os.environ", None):
            spec.loader.exec_module(module)
        completion = module.OfflineClient("Yes").complete(module.ChatParameters("m", PARAMS.history))
        self.assertEqual(completion.text, "Yes")

    def test_public_names_have_docstrings(self):
        for public_name in chatreq.__all__:
            with self.subTest(public_name):
                owner = getattr(chatreq, public_name)
                self.assertTrue(owner.__doc__)
                for name, member in vars(owner).items():
                    if not name.startswith("_") and isinstance(member, (property, classmethod, types.FunctionType)):
                        self.assertTrue(inspect.getdoc(getattr(owner, name)), name)

    def test_reading_order_names_functions_of_part_1(self):
        part_1, _, _ = MODULE_PATH.read_text("utf-8").partition("= Part 2.")
        names = re.findall(r"(?m)^    ([\w.]+)\(\) ", chatreq.__doc__)
        self.assertGreater(len(names), 5)
        for name in names:
            with self.subTest(name):
                function = operator.attrgetter(name)(chatreq)
                self.assertIn(inspect.getsource(function), part_1)

    def test_works_without_ssl_module(self):
        code = """if True:
            import pydoc, sys
            sys.modules["ssl"] = None
            from chatreq import *
            params = ChatParameters("m", [Message.user("Hi")])
            print(Client().complete(params).text, OfflineClient("Yes").complete(params).text)
            print("ssl.SSLContext" in pydoc.render_doc("chatreq"))
            Client("https://127.0.0.1:9").complete(params)
        """
        process = run_python("-c", code, OPENAI_BASE_URL=self.server.url)
        self.assertEqual(process.stdout, "Hi Yes\nTrue\n")
        self.assertRegex(process.stderr, "TransportError: .* no ssl module")


# --- Messages


class MessageTest(TestCase):
    def test_constructors_set_role_and_content(self):
        for role in ("system", "developer", "user", "assistant"):
            with self.subTest(role):
                self.assertEqual(getattr(Message, role)("a"), {"role": role, "content": "a"})

    def test_content_parts_follow_text(self):
        part = {"type": "image_url", "image_url": {"url": "u"}}
        self.assertEqual(Message.user("a", part)["content"], [{"type": "text", "text": "a"}, part])
        self.assertEqual(Message.user("", part)["content"], [part])

    def test_tool_result_is_json_unless_string(self):
        self.assertEqual(Message.tool("c", {"é": 1}), {"role": "tool", "tool_call_id": "c", "content": '{"é": 1}'})
        self.assertEqual(Message.tool("c", "as is")["content"], "as is")

    def test_tool_result_is_never_empty(self):
        self.assertEqual(Message.tool("c", "")["content"], '""')
        self.assertEqual(serialize_result(""), '""')
        self.assertEqual(serialize_result(attach(b"", "text/plain")), '""')

    def test_plain_text_parts_become_string(self):
        part = {"type": "text", "text": "b"}
        self.assertEqual(Message.user("a", part, part), Message.user("a\n\nb\n\nb"))
        cached_part = part | {"cache_control": {"type": "ephemeral"}}
        self.assertEqual(Message.user("", cached_part)["content"], [cached_part])

    def test_invalid_arguments_are_rejected(self):
        for constructor, *args in [
            (Message.user, None),
            (Message.user, "a", "photo.png"),
            (Message.system, 3),
            (Message.system, None),
            (Message.tool, None, "x"),
            (Message.tool, "c", object()),
            (Message, {"content": "no role"}),
        ]:
            with self.subTest(args=args), self.assertRaises(TypeError):
                constructor(*args)

    def test_message_is_deeply_immutable(self):
        message = Message.user("a", {"type": "x", "x": {"y": 1}})
        for statement in [
            "message['a'] = 1",
            "del message['role']",
            "message.update(a=1)",
            "message |= {'a': 1}",
            "message.pop('role')",
            "message['content'].append(1)",
            "parts = message['content']; parts += [1]",
            "message['content'][0] = 1",
            "message['content'][1]['x'].clear()",
        ]:
            with self.subTest(statement), self.assertRaisesRegex(TypeError, "read-only"):
                exec(statement, {"message": message})


# --- Request


class RequestTest(TestCase):
    def test_every_field_reaches_body(self):
        self.assertEqual([field.name for field in dataclasses.fields(RequestBody)], list(ALL_FIELDS))
        expected = {name: value for name, value in ALL_FIELDS.items() if name not in ("extra_body", "query_params")}
        body = build_with_methods(ALL_FIELDS).build()
        self.assertEqual(body.to_dict(), expected | {"top_k": 5})
        self.assertEqual(body, RequestBody(**ALL_FIELDS))

    def test_unset_fields_are_omitted(self):
        params = PARAMS.seed(1).seed(None).logit_bias({7: 1})
        self.assertEqual(params.build().to_dict(), PARAMS.build().to_dict() | {"logit_bias": {"7": 1}})
        for text in (repr(params), repr(params.build())):
            with self.subTest(text):
                self.assertIn("logit_bias", text)
                self.assertNotIn("seed", text)

    def test_fields_can_be_keyword_arguments(self):
        self.assertEqual(ChatParameters(**ALL_FIELDS), build_with_methods(ALL_FIELDS))
        self.assertEqual(ChatParameters("m", PARAMS.history, seed=None), PARAMS)

    def test_unknown_keyword_argument_is_rejected(self):
        for name, value in [("temprature", 0), ("timeout", 5), ("extra_headers", None)]:
            with self.subTest(name), self.assertRaisesRegex(TypeError, f"'{name}' is not a request field"):
                ChatParameters("m", **{name: value})

    def test_builder_and_dataclass_reject_same_values(self):
        circular = {}
        circular["self"] = circular
        for error_type, name, value, pattern in [
            (ValueError, "temperature", 7, "between 0 and 2, got 7; use extra_body"),
            (ValueError, "top_p", math.nan, "got nan"),
            (ValueError, "max_tokens", 0, "at least 1"),
            (ValueError, "logit_bias", {1: 101}, "got 101"),
            (ValueError, "stop", list("abcde"), "4"),
            (ValueError, "messages", [], "at least 1"),
            (ValueError, "extra_body", {"a": [math.inf]}, "inf"),
            (ValueError, "extra_body", circular, "itself"),
            (TypeError, "temperature", True, "a number, got True"),
            (TypeError, "n", 1.0, "an integer"),
            (TypeError, "logprobs", 1, "got 1"),
            (TypeError, "logit_bias", {1.5: 1}, "1.5"),
            (TypeError, "messages", "Hi", "got 'Hi'"),
            (TypeError, "messages", ["Hi"], "got 'Hi'"),
            (TypeError, "modalities", "text", "list"),
            (TypeError, "stop", [1], "got 1"),
            (TypeError, "metadata", {"a": 1}, "got 1"),
            (TypeError, "tools", [{"a": {1}}], "JSON"),
            (TypeError, "extra_body", {1: 2}, "JSON"),
        ]:
            with self.subTest(name=name, pattern=pattern):
                with self.assertRaisesRegex(error_type, f"{name}.*{pattern}") as caught:
                    getattr(PARAMS, name)(value)
                with self.assertRaisesRegex(error_type, re.escape(str(caught.exception))):
                    RequestBody(**ALL_FIELDS | {name: value})
                if value != []:  # The constructor accepts an empty history.
                    with self.assertRaisesRegex(error_type, re.escape(str(caught.exception))):
                        ChatParameters(**{name: value})

    def test_build_validates_dependencies(self):
        for params, pattern in [
            (ChatParameters().append(Message.user("a")), "model"),
            (ChatParameters("m", []).user("Hi"), r"\.user\(\) adds no message"),
            (PARAMS.top_logprobs(2), "logprobs=True"),
            (PARAMS.modalities(["audio"]), "audio"),
        ]:
            with self.subTest(pattern), self.assertRaisesRegex(ValueError, pattern):
                params.build()

    def test_satisfied_dependencies_are_accepted(self):
        self.assertEqual(PARAMS.top_logprobs(2).logprobs(True).build().top_logprobs, 2)
        self.assertEqual(PARAMS.modalities(["no_audio"]).build().modalities, ["no_audio"])

    def test_requests_are_immutable_values(self):
        fields = copy.deepcopy(ALL_FIELDS)
        params = build_with_methods(fields)
        body = RequestBody(**fields)
        fields["tools"][0]["function"]["name"] = "changed"
        body.to_dict()["tools"][0].clear()
        for value, expected in [
            (params, build_with_methods(dict(reversed(ALL_FIELDS.items())))),
            (body, RequestBody(**ALL_FIELDS)),
        ]:
            with self.subTest(type(value)):
                self.assertEqual({value, copy.deepcopy(value), copy_by_pickle(value)}, {expected})
                with self.assertRaises(AttributeError):
                    value.seed = 1
        self.assertNotEqual(params, params.seed(5))
        self.assertEqual(copy.replace(body, seed=5), params.seed(5).build())

    def test_copies_share_messages(self):
        extended = PARAMS.append({"role": "assistant", "content": "a"}).seed(1)
        self.assertIs(extended.build().messages[0], PARAMS.build().messages[0])
        self.assertEqual(len(PARAMS.build().messages), 1)
        self.assertEqual(len(extended.build().messages), 2)

    def test_append_equals_messages(self):
        messages = [Message.user(str(number)) for number in range(3000)]
        params = ChatParameters("m")
        for first, second in itertools.batched(messages, 2, strict=True):
            params = params.append(first, dict(second)).seed(None)
        self.assertEqual({params, copy_by_pickle(params)}, {ChatParameters("m", messages)})
        self.assertEqual(params.messages([Message.user("Hi")]), PARAMS)

    def test_append_rejects_string(self):
        with self.assertRaisesRegex(TypeError, r"Message\.user\(text\)"):
            PARAMS.append("Hi")

    def test_frozen_lists_are_validated_as_messages(self):
        extra_body = (
            PARAMS.extra_body({"valid": [{"role": "user", "content": "Hi"}], "invalid": [{}]}).build().extra_body
        )
        self.assertIsInstance(PARAMS.messages(extra_body["valid"]).history[0], Message)
        for messages in (extra_body["invalid"], PARAMS.history + [{}]):
            with self.subTest(messages), self.assertRaisesRegex(TypeError, "role"):
                PARAMS.messages(messages)

    def test_later_method_overrides_extra_body(self):
        params = PARAMS.extra_body({"temperature": 5, "a": 1})
        self.assertEqual(params.temperature(1), PARAMS.temperature(1).extra_body({"a": 1}))
        self.assertNotIn("temperature", params.temperature(None).build().to_dict())
        self.assertEqual(PARAMS.n(1).extra_body({"n": 0}).build().to_dict()["n"], 0)

    def test_history_is_read_only_list(self):
        params = ChatParameters().append(Message.user("a"), {"role": "assistant", "content": "b"})
        self.assertEqual(params.messages(params.history[-1:]).history, [Message.assistant("b")])
        self.assertEqual(ChatParameters().history, [])
        with self.assertRaises(TypeError):
            params.history.clear()


# --- Client


class ClientTest(TestCase):
    def test_request_arrives_as_built(self):
        params = build_with_methods(ALL_FIELDS).query_params({"v": "a&b=é #"})
        self.get_completion(make_completion(), params=params, client=Client(self.server.url + "?v=0&k=1"))
        [request] = self.server.requests
        expected_body = params.build().to_dict()
        del expected_body["stream_options"]
        self.assertEqual(request.body, expected_body)
        self.assertEqual(request.path, "/v1/chat/completions?k=1&v=a%26b%3D%C3%A9%20%23")
        self.assertEqual(request.headers["User-Agent"], f"chatreq/{chatreq.__version__}")
        self.assertEqual(request.headers.get_all("Content-Type"), ["application/json"])

    def test_stream_options_are_sent_when_streaming(self):
        self.get_completion(make_completion(), params=build_with_methods(ALL_FIELDS).stream(True).build())
        self.assertIn("stream_options", self.server.requests[0].body)

    def test_surrogates_are_joined_or_replaced_only_in_request(self):
        for text, expected in [
            ("日本 caf\udce9.txt", "日本 caf\ufffd.txt"),
            ("\ud83d\ude00", "😀"),
            ("\ud83da\ude00\ud83d", "\ufffda\ufffd\ufffd"),
        ]:
            with self.subTest(ascii(text)):
                params = ChatParameters("m", [Message.user(text)], user=text)
                self.get_completion(params=params)
                self.assertEqual(self.server.requests[-1].body["messages"][0]["content"], expected)
                self.assertEqual(self.server.requests[-1].body["user"], expected)
                self.assertEqual(params.history[0]["content"], text)
                self.assertIn(json.dumps(text), params.to_json())

    def test_extra_body_can_replace_messages(self):
        self.get_completion(make_completion(), params=PARAMS.extra_body({"messages": "nonstandard"}))
        self.assertEqual(self.server.requests[0].body, {"model": "m", "messages": "nonstandard"})

    def test_invalid_base_url_is_rejected_without_quoting_it(self):
        for url in ("", "h:80", "file:///s3cret", "http://a:s3cret@h", "http://a:s3cret/@h", "http://a b", "http://\1"):
            with self.subTest(url):
                with self.assertRaisesRegex(ValueError, "base_url") as caught:
                    Client(url)
                self.assertNotIn("s3cret", str(caught.exception))

    def test_invalid_settings_are_rejected(self):
        for error_type, name, value in [
            (ValueError, "timeout", 0),
            (ValueError, "timeout", math.inf),
            (TypeError, "timeout", "1"),
            (ValueError, "retries", -1),
            (TypeError, "retries", 1.5),
            (TypeError, "ssl_context", "ca.pem"),
            (ValueError, "headers", {"content-length": "5"}),
            (ValueError, "headers", {" Transfer-Encoding": "chunked"}),
        ]:
            with self.subTest(name=name, value=value), self.assertRaisesRegex(error_type, name):
                Client(**{name: value})

    def test_header_name_must_be_string(self):
        with self.assertRaisesRegex(TypeError, "str"):
            Client(headers={1: "x"})

    def test_dict_is_rejected_as_params(self):
        with self.assertRaisesRegex(TypeError, "params"):
            self.client.complete({"model": "m"})

    def test_attempts_use_urllib_and_share_connection(self):
        code = """if True:
            import sys
            from chatreq import *
            sys.addaudithook(lambda name, args: name == "urllib.Request" and print(args[3], args[0].split("/", 3)[3]))
            with Client() as client:
                for _ in range(2):
                    client.complete(ChatParameters("m", [Message.user("Hi")]))
        """
        self.server.steps = [encode_response({}, 503, retry_after_ms=1)]
        process = run_python("-c", code, OPENAI_BASE_URL=self.server.url)
        self.assert_output(process, "POST v1/chat/completions\n" * 3)
        self.assertEqual(self.server.connection_count, 1)

    def test_settings_are_read_only(self):
        for name in inspect.signature(Client).parameters:
            with self.subTest(name), self.assertRaisesRegex(AttributeError, rf"Client\({name}="):
                setattr(self.client, name, 1)

    def test_api_key_function_is_called_per_attempt(self):
        keys = iter([f"{API_KEY}1", f" {API_KEY}2\n"])
        client = Client(self.server.url, lambda: next(keys))
        steps = [encode_response({}, 503, retry_after_ms=1), encode_response({"error": f"bad {API_KEY}2"}, 401)]
        with self.assertRaisesRegex(APIError, r"bad \*\*\*"):
            self.get_completion(*steps, client=client)
        authorizations = [request.headers["Authorization"] for request in self.server.requests]
        self.assertEqual(authorizations, [f"Bearer {API_KEY}1", f"Bearer {API_KEY}2"])

    def test_failed_call_creates_no_reference_cycle(self):
        self.addCleanup(gc.enable)
        gc.disable()
        client = Client(self.server.url, timeout=0.2, retries=1)
        for name, step in {
            "error status": encode_response({"error": "no"}, 400),
            "retried status": encode_response({}, 503, retry_after_ms=1),
            "disconnect": send_and_close(b""),
            "invalid status line": send_and_close(b"nonsense\r\n"),
            "timeout": send_and_stall(CHUNKED_HEADERS),
            "invalid JSON": encode_response(b"{"),
            "invalid chunk": encode_stream(make_chunk("a"), {"choices": 1}),
            "error event": encode_stream(make_chunk("a"), {"error": "no"}),
            "truncation": send_and_close(encode_stream_start(make_chunk("a"))),
        }.items():
            with self.subTest(name), mock.patch("time.sleep"):
                self.server.default_step = step
                body = PARAMS.build()
                reference = weakref.ref(body)
                with contextlib.suppress(ChatError):  # assertRaises() would clear the frames, and hide a cycle.
                    client.complete(body)
                    self.fail("expected a ChatError")
                del body
                self.assertIsNone(reference())
                self.assertFalse([item for item in gc.get_objects() if type(item) is chatreq._Request])


class CancellationTest(TestCase):
    @contextlib.contextmanager
    def assert_cancelled(self):
        start_time = time.monotonic()
        with self.assertRaisesRegex(TransportError, "cancelled") as caught:
            yield caught
        self.assertLess(time.monotonic() - start_time, 2)

    def test_event_that_is_already_set_sends_nothing(self):
        cancel = threading.Event()
        cancel.set()
        offline_client = OfflineClient()
        for method in (self.client.complete, self.client.stream, offline_client.complete):
            with self.subTest(method), self.assert_cancelled():
                method(PARAMS, cancel=cancel)
        self.assertEqual(self.server.connection_count, 0)
        self.assertEqual(offline_client.requests, [])

    def test_cancelled_wait_disconnects_without_retry(self):
        client = Client(self.server.url)
        for name, step in {
            "before headers": send_and_stall(),
            "slow headers": send_and_stall(b"HTTP/1.1 200 OK\r\nX: ", b"x"),
            "JSON body": send_and_stall(encode_headers() + b'{"a": "', b"x"),
            "error body": send_and_stall(encode_headers(503, content_length=9)),
            "keepalives": send_and_stall(CHUNKED_HEADERS, encode_http_chunk(b": ping\n\n")),
        }.items():
            with self.subTest(name):
                self.server.requests.clear()
                self.server.disconnected.clear()
                self.server.steps = [step]
                with self.assert_cancelled():
                    client.complete(PARAMS, cancel=set_event_after(0.1))
                self.assertTrue(self.server.disconnected.wait(5))
                self.assertEqual(len(self.server.requests), 1)

    def test_cancelled_retry_delay_sends_nothing_more(self):
        self.server.default_step = encode_response({}, 429, retry_after=60)
        get_api_key = mock.Mock(return_value="key")
        with self.assert_cancelled():
            Client(self.server.url, get_api_key).complete(PARAMS, cancel=set_event_after(0.2))
        self.assertEqual(len(self.server.requests), 1)
        self.assertEqual(get_api_key.call_count, 1)

    def test_call_cancelled_while_connecting_is_not_sent(self):
        def connect_and_cancel(*args):
            cancel.set()
            return create_connection(*args)

        cancel = threading.Event()
        create_connection = socket.create_connection
        with mock.patch("socket.create_connection", connect_and_cancel), self.assert_cancelled():
            self.client.complete(PARAMS, cancel=cancel)
        self.assertEqual(self.get_completion().text, "Hi")
        self.assertEqual(len(self.server.requests), 1)

    def test_cancelled_stream_stops_before_buffered_chunks(self):
        cancel = threading.Event()
        self.server.steps = [encode_stream(make_chunk("a"), make_chunk("b", "stop"), "[DONE]")]
        with self.assert_cancelled() as caught:
            for _ in self.client.stream(PARAMS, cancel=cancel):
                cancel.set()
        self.assertEqual(caught.exception.partial.text, "a")

    def test_shared_event_is_never_set(self):
        cancel = threading.Event()
        self.server.steps = [send_and_stall(CHUNKED_HEADERS), encode_response({}, 400)]
        self.client.stream(PARAMS, cancel=cancel).close()
        self.assertRaises(APIError, self.client.complete, PARAMS, cancel=cancel)
        self.assertEqual(self.client.complete(PARAMS, cancel=cancel).text, "Hi")
        self.assertFalse(cancel.is_set())

    def test_event_does_not_affect_finished_call_or_its_connection(self):
        cancel = threading.Event()
        stream = self.client.stream(PARAMS, cancel=cancel)
        stream.result()
        cancel.set()
        self.assertEqual(stream.result().text, "Hi")
        self.assertEqual(self.get_completion().text, "Hi")
        self.assertEqual(self.server.connection_count, 1)

    def test_asyncio_event_is_rejected(self):
        with self.assertRaisesRegex(TypeError, "cancel must be a threading.Event"):
            self.client.complete(PARAMS, cancel=asyncio.Event())


# --- Server-sent events


class ServerSentEventsTest(TestCase):
    def parse_events(self, text):
        """Return the type and data of each terminated event."""
        events = chatreq._parse_events(io.StringIO(text, newline=None))
        return [(event_type, data) for event_type, data, is_terminated in events if is_terminated]

    def test_whatwg_examples(self):
        for name, text, expected in [
            ("multi-line data", "data: heron\ndata: +1\ndata: 42\n\n", [("", "heron\n+1\n42")]),
            (
                "comment, id fields and leading spaces",
                ": a comment\n\ndata: one\nid: 7\n\ndata:two\nid\n\ndata:  three\n\n",
                [("", "one"), ("", "two"), ("", " three")],
            ),
            ("empty data and unterminated block", "data\n\ndata\ndata\n\ndata:", [("", ""), ("", "\n")]),
            ("optional space", "data:wren\n\ndata: wren\n\n", [("", "wren"), ("", "wren")]),
            (
                "event types",
                "event: open\ndata: 1\n\nevent: shut\ndata: 2\n\ndata: 3\n\n",
                [("open", "1"), ("shut", "2"), ("", "3")],
            ),
            ("event type without data", "event: open\n\ndata: a\n\n", [("", "a")]),
            ("colon in value", "data: a: b\n\n", [("", "a: b")]),
            ("case-sensitive field names", "Data: a\nretry: 5\n\n", []),
            ("line endings", "\ufeffdata: a\rdata: b\r\ndata: c\u2028d\n\r", [("", "a\nb\nc\u2028d")]),
        ]:
            with self.subTest(name):
                self.assertEqual(self.parse_events(text), expected)

    def test_error_field_is_error_event(self):
        self.assertEqual(self.parse_events("error: no\n\n"), [("error", "no")])

    def test_unterminated_event_is_marked(self):
        [(event_type, data, is_terminated)] = chatreq._parse_events(["event: x\n", "\n", "data: a\n"])
        self.assertEqual(event_type, "")
        self.assertEqual(data, "a")
        self.assertFalse(is_terminated)

    def test_json_body_is_not_parsed_as_events(self):
        with self.assertRaisesRegex(APIError, "not a completion") as caught:
            open_memory_stream(b"\n{\n\ndata: 1}").result()
        self.assertEqual(caught.exception.body, "{\n\ndata: 1}")

    def test_events_are_independent_of_byte_boundaries(self):
        rng = random.Random(3)
        chunks = [make_chunk("é😀"), make_chunk("a\u2028b\x85"), make_chunk("!", "stop")]
        first, second, third = (json.dumps(chunk, ensure_ascii=False) for chunk in chunks)
        text = (
            f"\ufeffdata:{first}\n\n: comment\n\nevent: ping\ndata: 1\n\ndata:\n\ndata: : keepalive\n\nid: 1\nunknown\n"
            f"data: {{\ndata: {second[1:]}\n\nevent: message\ndata: {third}\n\n"
            'data: {"type": "ping"}\n\ndata: [DONE]\n\n'
        )
        for _ in range(60):
            data = text.replace("\n", rng.choice(["\n", "\r", "\r\n"])).encode()
            offsets = rng.sample(range(1, len(data)), rng.choice([1, 20, len(data) - 1]))
            stream = self.open_stream(encode_chunked_response(*split_at(data, offsets)))
            self.assertEqual([chunk.raw for chunk in stream.chunks()], chunks)

    def test_padding_is_ignored(self):
        for padding in (b" ", b"\t ", b" \n", b"\n \n", "\ufeff".encode()):
            with self.subTest(padding):
                body = padding + encode_events(make_chunk("Do not "))
                body += padding + encode_events(make_chunk("delete.", "stop"))
                self.assertEqual("".join(open_memory_stream(body)), "Do not delete.")

    def test_spaces_before_data_are_ignored(self):
        body = b"event: chunk\n" + encode_events("  " + json.dumps(make_chunk("a", "stop")), "  [DONE]")
        self.assertEqual(open_memory_stream(body).result().text, "a")

    def test_keepalives_are_skipped(self):
        for data in ("", "null", " null", ": keepalive"):
            with self.subTest(data):
                stream = open_memory_stream(encode_events(data, make_chunk("a"), data, make_chunk("b", "stop"), data))
                self.assertEqual([chunk.text for chunk in stream.chunks()], ["a", "b"])

    def test_body_may_start_with_unknown_field(self):
        for line in (b"x1: a", b"X-Request-Id: 7", b"retry: 100", b"data"):
            with self.subTest(line):
                body = line + b"\n\n" + encode_events(make_chunk("a", "stop"))
                self.assertEqual("".join(open_memory_stream(body)), "a")

    def test_body_without_event_is_quoted(self):
        for text in ("upstream: loading", "Unauthorized", "Error: no capacity\n\n", ": wait\nstatus: queued\n"):
            with self.subTest(text), self.assertRaisesRegex(APIError, text.split()[-1]):
                self.get_completion(encode_response(text.encode()))


# --- Streaming


class StreamTest(TestCase):
    def test_chunks_are_yielded_before_response_ends(self):
        start = encode_stream_start(make_chunk(reasoning_content="Hm"), make_chunk("Par"))
        stream = self.open_stream(send_and_stall(start))
        chunks = stream.chunks()
        self.assertEqual(next(chunks).reasoning, "Hm")
        self.assertEqual(next(chunks).text, "Par")
        self.assertEqual(stream.partial.text, "Par")

    def test_result_continues_after_iteration(self):
        stream = self.open_stream(encode_stream(*map(make_chunk, "aa"), make_chunk("b", "stop"), make_chunk("c")))
        self.assertEqual(next(iter(stream)), "a")
        self.assertEqual(stream.result().text, "aabc")
        self.assertEqual(list(stream), [])

    def test_partial_has_no_side_effect(self):
        stream = self.open_stream(encode_response(encode_events("[DONE]")))
        self.assertEqual(stream.partial.text, "")
        with self.assertRaisesRegex(APIError, "not a completion"):
            stream.result()

    def test_stream_accepts_json_response(self):
        document = make_completion()
        for text in (
            json.dumps(document, indent=1),
            f"\ufeff\n \n{json.dumps(document)}",
            f": wait\n{json.dumps(document)}",
        ):
            with self.subTest(text):
                stream = self.open_stream(encode_response(text.encode(), content_type="text/event-stream"))
                self.assertEqual(list(stream), ["Hello"])

    def test_complete_accepts_sse_response(self):
        body = encode_events(make_chunk("a"), make_chunk("b", "stop")) + b"data: [DONE]"
        self.assertEqual(self.get_completion(encode_response(body)).text, "ab")

    def test_event_may_hold_complete_message(self):
        self.assertEqual(merge_chunks(make_completion()).text, "Hello")

    def test_truncation_at_any_byte_never_loses_text_silently(self):
        first_event = encode_events(make_chunk("é"))
        other_events = encode_events(make_chunk("b", "stop"), "[DONE]")
        json_body = json.dumps(make_completion("éb"), ensure_ascii=False).encode()
        for name, response in {
            "JSON with length": encode_response(json_body),
            "JSON until EOF": encode_headers() + json_body,
            "chunked SSE": encode_chunked_response(first_event, other_events),
            "SSE until EOF": encode_headers() + first_event + other_events,
            "SSE with length": encode_response(first_event + other_events),
        }.items():
            with self.subTest(name):
                for size in range(len(response) + 1):
                    step = send_and_close(response[:size])
                    try:
                        self.assertEqual(self.get_completion(step, step).text, "éb")
                    except ChatError as error:
                        self.assertLess(size, len(response))
                        if first_event in response[:size]:
                            self.assertIsInstance(error, TransportError)
                            self.assertIn(error.partial.text, ("é", "éb"))

    def test_close_disconnects(self):
        stream = self.open_stream(send_and_stall(encode_stream_start(make_chunk("a"))))
        next(iter(stream))
        stream.close()
        self.assertTrue(self.server.disconnected.wait(5))
        with self.assertRaisesRegex(ChatError, "closed") as caught:
            stream.result()
        self.assertEqual(caught.exception.partial.text, "a")

    def test_dropping_stream_disconnects(self):
        finished_stream = self.client.stream(PARAMS)
        finished_stream.result()
        for name in ("reused connection", "new connection"):
            with self.subTest(name), warnings.catch_warnings(record=True, action="always") as caught_warnings:
                self.server.disconnected.clear()
                self.server.steps = [send_and_stall(encode_stream_start(make_chunk("a")))]
                next(iter(self.client.stream(PARAMS)))
                self.assertTrue(self.server.disconnected.wait(5))
                self.assertEqual(Client(self.server.url).complete(PARAMS).text, "Hi")
                gc.collect()
                self.assertEqual([str(warning.message) for warning in caught_warnings], [])

    def test_stream_in_reference_cycle_is_closed_silently(self):
        def collect_and_make_file(reader, mode):
            gc.collect(0)  # The response becomes older than its file, which is then finalized first.
            return make_file(reader, mode)

        make_file = chatreq._SocketReader.makefile
        self.server.steps = [send_and_stall(encode_stream_start(make_chunk("a")))]
        gc.collect()
        with mock.patch.object(chatreq._SocketReader, "makefile", collect_and_make_file):
            cycle = [self.client.stream(PARAMS)]
        cycle.append(cycle)
        with mock.patch("sys.unraisablehook") as hook, warnings.catch_warnings(action="error"):
            del cycle
            gc.collect()
        self.assertTrue(self.server.disconnected.wait(5))
        hook.assert_not_called()

    def test_close_interrupts_read_in_other_thread(self):
        for headers in (CHUNKED_HEADERS, encode_headers(connection="close")):
            with self.subTest(headers):
                self.server.disconnected.clear()
                stream = self.open_stream(send_and_stall(headers), Client(self.server.url))
                threading.Timer(0.05, stream.close).start()
                with self.assertRaisesRegex(TransportError, "stream was closed"):
                    stream.result()
                self.assertTrue(self.server.disconnected.wait(5))

    def test_done_with_end_indicator_is_complete(self):
        usage = {"usage": USAGE}
        for events in [
            [{"choices": [{"index": 0, "delta": {}, **usage}]}],
            [make_call_chunk("{}"), make_call_chunk('{"a": 1}')],
            [usage],
            [make_chunk("") | usage, {"type": "ping"}],
            [{"choices": [], "x_groq": usage}],
            [make_chunk(audio={"expires_at": 1})],
            [make_call_chunk('{"a": 1}')],
        ]:
            with self.subTest(events):
                self.assertFalse(self.get_completion(encode_stream(make_chunk("Par"), *events, "[DONE]")).cut_short)
                with self.assertRaises(ChatError):
                    self.get_completion(encode_stream(make_chunk("Par"), *events))

    def test_done_without_end_indicator_is_truncated(self):
        usage = {"usage": USAGE}
        for events in [
            [],
            [make_chunk("t") | usage],
            [usage, make_chunk("t")],
            [{"usage": None}],
            [make_call_chunk("")],
            [make_call_chunk("{}")],
            [make_call_chunk('{"a": 1}'), make_chunk(tool_calls=[make_call(arguments="{}", id="c2", index=1)])],
            [make_call_chunk('{"a"')],
            [make_call_chunk('{"a": 1}'), make_chunk(tool_calls=[make_call("", "", id="c2", index=1)])],
        ]:
            with self.subTest(events):
                with self.assertRaisesRegex(TransportError, "include_usage") as caught:
                    self.get_completion(encode_stream(make_chunk("Par"), *events, "[DONE]"))
                self.assertStartsWith(caught.exception.partial.text, "Par")
                self.assertTrue(caught.exception.partial.cut_short)

    def test_unknown_event_after_end_indicator_is_error(self):
        for indicator in ({"usage": USAGE}, make_call_chunk('{"a": 1}')):
            with self.subTest(indicator), self.assertRaisesRegex(APIError, "upstream failed"):
                self.get_completion(
                    encode_stream(make_chunk("Par"), indicator, {"detail": "upstream failed"}, "[DONE]")
                )

    def test_incrementing_choice_index_is_truncated(self):
        for ending in ([make_chunk("!", "stop", index=2)], [{"usage": USAGE}]):
            with self.subTest(ending), self.assertRaises(TransportError):
                self.get_completion(encode_stream(make_chunk("Do"), make_chunk(" not", index=1), *ending, "[DONE]"))

    def test_each_of_several_choices_needs_finish_reason(self):
        empty_call_chunk = make_chunk(index=1, tool_calls=[make_call(arguments="", index=0)])
        for chunks, ending in itertools.product(
            [
                [make_chunk("A", "stop"), make_chunk("B", index=1)],
                [make_chunk("A"), make_chunk("B", "stop", index=1)],
                [make_chunk("A"), make_chunk("B", index=1)],
                [make_chunk("A", "stop"), empty_call_chunk],
            ],
            [[], ["[DONE]"], [{"usage": USAGE}, "[DONE]"]],
        ):
            with self.subTest(chunks=chunks, ending=ending):
                with self.assertRaises(TransportError) as caught:
                    self.get_completion(encode_stream(*chunks, *ending), params=PARAMS.n(2))
                first, second = caught.exception.partial.choices
                self.assertEqual(first.text, "A")
                self.assertTrue(second.cut_short)
                for call in second.tool_calls:
                    self.assertRaises(OutputError, getattr, call, "arguments")

    def test_random_stream_is_complete_or_raises(self):
        rng = random.Random(5)
        paddings = [b"", b"", b" ", b"\n", b" \n", b": ping\n", b"data:\n\n", encode_events({"choices": []})]
        outcomes = set()
        for _ in range(300):
            fragments = [rng.choice(["é", " a", "\n", "😀", "data: "]) for _ in range(rng.randrange(1, 6))]
            expected_text = "".join(fragments)
            events = [*map(make_chunk, fragments), make_chunk(None, "stop"), "[DONE]"]
            if rng.random() < 0.3:  # A gateway's upstream has failed.
                del events[rng.randrange(len(events) - 1) : -1]
            body = b"".join(rng.choice(paddings) + encode_events(event) for event in events)
            body = body[: rng.choice([None, rng.randrange(1, len(body))])]
            segments = split_at(body, {rng.randrange(len(body)) for _ in range(3)} - {0})
            step = rng.choice([encode_chunked_response(*segments), send_and_close(encode_headers() + body)])
            stream = self.open_stream(step)
            try:
                self.assertEqual("".join(stream), expected_text)
                self.assertEqual(stream.result().text, expected_text)
                outcomes.add("complete")
            except ChatError:
                self.assertStartsWith(expected_text, stream.partial.text)
                outcomes.add("error")
        self.assertEqual(outcomes, {"complete", "error"})

    def test_keyboard_interrupt_closes_stream(self):
        for function_name in ("_decode_json", "_merge_delta"):
            with self.subTest(function_name):
                stream = self.open_stream(encode_stream(make_chunk("a"), make_chunk("b"), make_chunk("c", "stop")))
                next(iter(stream))
                with mock.patch.object(chatreq, function_name, side_effect=KeyboardInterrupt):
                    self.assertRaises(KeyboardInterrupt, list, stream)
                with self.assertRaisesRegex(TransportError, "closed") as caught:
                    stream.result()
                self.assertEqual(caught.exception.partial.text, "a")

    def test_bug_in_merge_is_cause_of_error(self):
        bug = AttributeError("a typo")
        with mock.patch.object(chatreq, "_merge_delta", side_effect=bug):
            with self.assertRaisesRegex(APIError, "a typo") as caught:
                merge_chunks(make_chunk("a", "stop"))
        self.assertIs(caught.exception.__cause__, bug)

    def test_choice_count_is_limited(self):
        choices = [make_chunk("a", "stop", index)["choices"][0] for index in range(1025)]
        for encode in (encode_response, encode_stream):
            with self.subTest(encode.__name__):
                self.assertEqual(len(self.get_completion(encode({"choices": choices[:-1]})).choices), 1024)
                with self.assertRaisesRegex(TransportError, "1,024"):
                    self.get_completion(encode({"choices": choices}))


class DeltaMergeTest(TestCase):
    def test_random_chunks_merge_to_original(self):
        rng = random.Random(4)
        expected_message = parse_document(FULL_COMPLETION).message
        for _ in range(100):
            completion = merge_chunks(*generate_chunks(rng))
            self.assertEqual(completion.raw, FULL_COMPLETION)
            self.assertEqual(completion.message, expected_message)

    def test_choices_merge_separately(self):
        completion = merge_chunks(
            make_chunk("B", index=1), make_chunk("A"), make_chunk("b", "length", index=1), make_chunk("a", "stop")
        )
        self.assertEqual([choice.text for choice in completion.choices], ["Aa", "Bb"])
        self.assertEqual([choice.finish_reason for choice in completion.choices], ["stop", "length"])

    def test_empty_values_never_overwrite(self):
        first = make_chunk("a", "stop") | {"id": "r", "x_groq": {"usage": USAGE}}
        second = make_chunk("", "") | {"id": "", "usage": None}
        completion = open_memory_stream(encode_events(first, second)).result()
        self.assertEqual(completion.finish_reason, "stop")
        self.assertEqual(completion.raw["id"], "r")
        self.assertEqual(completion.usage, USAGE)

    def test_text_may_be_in_message_delta_or_choice(self):
        self.assertEqual(merge_chunks(make_chunk("", role="assistant"), make_completion()).text, "Hello")
        for document in (make_chunk("Hello"), {"choices": [{"text": "Hello"}]}):
            with self.subTest(document):
                self.assertEqual(parse_document(document).text, "Hello")
                self.assertEqual(merge_chunks(document).text, "Hello")

    def test_chunk_may_hold_several_deltas_of_one_choice(self):
        choices = make_chunk("a", reasoning="x")["choices"] + make_chunk("b", reasoning="y")["choices"]
        self.assertEqual(merge_chunks({"choices": choices}).text, "ab")

    def test_empty_object_content_is_text(self):
        self.assertEqual(merge_chunks(make_chunk({})).text, "{}")
        parts = [{"type": "text", "text": "a = "}]
        for contents in (["a = ", {}], [parts, {}], [parts, [{"type": "text", "text": {}}]]):
            with self.subTest(contents):
                self.assertEqual(merge_chunks(*map(make_chunk, contents)).text, "a = {}")

    def test_unknown_delta_keys_do_not_affect_text(self):
        self.assertEqual(merge_chunks(make_chunk("a", logprob=-1), make_chunk("b", token_ids=[1])).text, "ab")

    def test_cumulative_message_beside_deltas_is_ignored(self):
        chunks = [{"choices": [{"delta": {"content": text[-1]}, "message": {"content": text}}]} for text in ("a", "ab")]
        self.assertEqual(merge_chunks(*chunks).text, "ab")

    def test_content_may_switch_between_string_and_parts(self):
        parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "m"}]}]
        completion = merge_chunks(*map(make_chunk, ["a", parts, parts, "b", "c"]))
        self.assertEqual(completion.text, "abc")
        self.assertEqual(completion.reasoning, "mm")
        self.assertEqual(len(completion.message["content"]), 3)

    def test_distinct_blocks_are_not_merged(self):
        encrypted_block = {"type": "reasoning.encrypted", "index": 0, "data": "x"}
        blocks = [SIGNED_BLOCK, SIGNED_BLOCK | {"index": 1}, encrypted_block, encrypted_block]
        blocks += [encrypted_block | {"text": None}] * 2
        completion = merge_chunks(*(make_chunk(reasoning_details=[block]) for block in blocks))
        self.assertEqual(completion.message["reasoning_details"], blocks)

    def test_signature_ends_thinking_block(self):
        def make_block(text, signature=""):
            return {"type": "thinking", "thinking": text, "signature": signature}

        redacted_block = {"type": "redacted_thinking", "data": "x"}
        for name, deltas, expected in [
            ("one block", [make_block("a"), make_block("b"), make_block("", "s1")], [make_block("ab", "s1")]),
            ("repeated signature", [make_block("a", "s1"), make_block("", "s1")], [make_block("a", "s1")]),
            (
                "text after signature",
                [make_block("a"), make_block("", "s1"), make_block("b"), make_block("", "s2")],
                [make_block("a", "s1"), make_block("b", "s2")],
            ),
            (
                "only signatures",
                [make_block("", "s1"), make_block("", "s2")],
                [make_block("", "s1"), make_block("", "s2")],
            ),
            ("redacted", [redacted_block, redacted_block], [redacted_block, redacted_block]),
        ]:
            for key in ("thinking_blocks", "reasoning_details"):
                with self.subTest(name, key=key):
                    completion = merge_chunks(*(make_chunk(**{key: [delta]}) for delta in deltas))
                    self.assertEqual(completion.message[key], expected)

    def test_each_audio_fragment_may_be_padded(self):
        completion = merge_chunks(make_chunk(audio={"data": "AQ=="}), make_chunk(audio={"data": "AgM="}))
        self.assertEqual(completion.audio, b"\1\2\3")

    def test_tool_call_boundaries(self):
        first = ("f", {"a": 1})
        second = ("f", {"a": 2})
        for case, deltas, expected in [  # Each delta is (index, id, name, arguments).
            ("no index", [(None, "x", "f", '{"a"'), (None, None, None, ":1}")], [first]),
            ("same index", [(0, "x", "f", '{"a":1}'), (0, "y", "f", '{"a":2}')], [first, second]),
            ("changing ids", [(0, "x", "f", '{"a"'), (0, "y", "", ":1}")], [first]),
            ("repeated name", [(0, "x", "f", '{"a"'), (0, "x", "f", ":1}"), (0, "", "f", "")], [first]),
            ("no ids", [(0, "", "f", '{"a"'), (0, "", "f", ":1}"), (0, "", "f", '{"a":2}')], [first, second]),
            ("only names", [(None, "", "f", ""), (None, "", "g", "")], [("f", {}), ("g", {})]),
            ("object arguments", [(0, "", "f", {"a": 1}), (0, "", "f", {"a": 2})], [first, second]),
            ("interleaved", [(5, "x", "f", "{"), (2, "y", "f", '{"a":2}'), (5, "", "", '"a":1}')], [first, second]),
            ("empty", [(0, "", "", "")], []),
        ]:
            with self.subTest(case):
                calls = [make_call(name, arguments, id, index=index) for index, id, name, arguments in deltas]
                completion = merge_chunks(*(make_chunk(tool_calls=[call]) for call in calls), make_chunk(None, "stop"))
                self.assertEqual([(call.name, call.arguments) for call in completion.tool_calls], expected)
                if calls[0]["id"]:
                    self.assertEqual(completion.tool_calls[0].id, "x")

    def test_custom_tool_call_keeps_its_format(self):
        first = {"index": 0, "id": "x", "type": "custom", "custom": {"name": "sql", "input": "SEL"}}
        second = {"index": 0, "custom": {"input": "ECT"}}
        completion = merge_chunks(make_chunk(tool_calls=[first]), make_chunk(tool_calls=[second]))
        self.assertEqual(completion.tool_calls[0].arguments["input"], "SELECT")
        self.assertEqual(completion.message["tool_calls"][0]["custom"], {"name": "sql", "input": "SELECT"})

    def test_custom_tool_call_may_lack_input(self):
        completion = merge_chunks(make_chunk(tool_calls=[{"id": "x", "custom": {"name": "sql"}}]))
        self.assertEqual(completion.tool_calls[0].arguments, {"name": "sql"})

    def test_custom_tool_calls_at_one_index_are_separate(self):
        tools = [{"name": "sql", "input": "SELECT 1"}, {"name": "shell", "input": "ls"}]
        chunks = [make_chunk(tool_calls=[{"index": 0, "id": tool["name"], "custom": tool}]) for tool in tools]
        self.assertEqual([call.arguments for call in merge_chunks(*chunks).tool_calls], tools)

    def test_chunk_has_reasoning_beside_text_part(self):
        parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes"}]
        [chunk] = open_memory_stream(encode_events(make_chunk(parts, "stop"))).chunks()
        self.assertEqual(chunk.reasoning, "Hm")
        self.assertEqual(chunk.text, "Yes")


# --- Completion


class CompletionTest(TestCase):
    def test_attributes(self):
        completion = self.get_completion(FULL_COMPLETION)
        for name, expected in {
            "text": "Héllo 😀",
            "reasoning": "Let me see",
            "refusal": "",
            "finish_reason": "tool_calls",
            "audio": b"\1\2\3",
            "usage": USAGE,
            "logprobs": LOGPROBS,
            "tool_calls": [ToolCall("c1", "add", '{"a": 1, "b": 2}'), ToolCall("c2", "now", "{}")],
            "raw": FULL_COMPLETION,
            "choices": [completion],
        }.items():
            with self.subTest(name):
                self.assertEqual(getattr(completion, name), expected)
        self.assertEqual([call.arguments for call in completion.tool_calls], [{"a": 1, "b": 2}, {}])

    def test_completion_and_call_are_immutable_values(self):
        first = self.get_completion(FULL_COMPLETION)
        second = self.get_completion(FULL_COMPLETION)
        for value, equal_value, name in [(first, second, "text"), (first.tool_calls[0], second.tool_calls[0], "name")]:
            with self.subTest(name):
                self.assertEqual({value, copy_by_pickle(value)}, {equal_value})
                with self.assertRaises(AttributeError):
                    setattr(value, name, "changed")
        with self.assertRaises(TypeError):
            first.tool_calls.clear()

    def test_copy_replace_keeps_other_fields(self):
        completion = merge_chunks(make_chunk("A", "stop"), make_chunk("B", "stop", index=1))
        self.assertEqual([choice.text for choice in copy.replace(completion, text="C").choices], ["C", "B"])
        self.assertEqual(copy.replace(ToolCall("c", "f", '{"a": 1}'), name="g").arguments, {"a": 1})

    def test_normal_finish_reason_is_not_cut_short(self):
        for reason in (
            None,
            "stop",
            "STOP",
            "tool_calls",
            "tool_call",
            "eos_token",
            "End_Turn",
            "complete",
            "completed",
        ):
            with self.subTest(reason):
                self.assertIs(parse_document(make_completion("a", reason)).cut_short, False)

    def test_other_finish_reason_is_cut_short(self):
        for reason in ("length", "model_length", "content_filter", "abort", "stopped"):
            with self.subTest(reason):
                self.assertIs(parse_document(make_completion("a", reason)).cut_short, True)

    def test_abnormal_native_finish_reason_replaces_normal_one(self):
        for reason, native_reason, expected_reason, expected_cut_short in [
            ("stop", "network_error", "network_error", True),
            ("stop", "MALFORMED_FUNCTION_CALL", "MALFORMED_FUNCTION_CALL", True),
            ("stop", "end_turn", "stop", False),
            ("stop", "COMPLETED", "stop", False),
            ("stop", None, "stop", False),
            ("length", "max_tokens", "length", True),
            ("tool_calls", "length", "length", True),
            ("tool_calls", "tool_use", "tool_calls", False),
        ]:
            native_field = {"native_finish_reason": native_reason}
            for choice_fields in (native_field, {"provider_specific_fields": native_field}):
                document = make_completion("a", reason)
                document["choices"][0] |= choice_fields
                for parse_response in (parse_document, merge_chunks):
                    with self.subTest(choice_fields, parse_response=parse_response):
                        self.assertEqual(parse_response(document).finish_reason, expected_reason)
                        self.assertIs(parse_response(document).cut_short, expected_cut_short)

    def test_choice_without_message_is_rejected(self):
        for choice in ({}, {"output": "A heron."}, {"index": 0, "message": None}, {"message": {}}):
            for parse_response in (parse_document, merge_chunks):
                with (
                    self.subTest(choice, parse_response=parse_response),
                    self.assertRaisesRegex(APIError, "no message"),
                ):
                    parse_response({"choices": [choice]})

    def test_finish_reason_without_message_is_accepted(self):
        self.assertTrue(parse_document({"choices": [{"finish_reason": "content_filter"}]}).cut_short)

    def test_usage_may_be_inside_choice(self):
        last_chunk = {"choices": [{"index": 0, "finish_reason": "stop", "usage": USAGE}]}
        self.assertEqual(open_memory_stream(encode_events(make_chunk("a"), last_chunk)).result().usage, USAGE)
        self.assertEqual(parse_document(last_chunk).usage, USAGE)

    def test_arguments_json_is_readable_if_invalid(self):
        completion = parse_document(make_completion(tool_calls=[make_call(arguments='{"path": "a')]))
        [call] = completion.tool_calls
        self.assertEqual(json.loads(call.arguments_json), {"invalid_json": '{"path": "a'})
        self.assertEqual(call.arguments_json, completion.message["tool_calls"][0]["function"]["arguments"])

    def test_headers_are_case_insensitive(self):
        for body in (make_completion(), encode_events(make_chunk("a", "stop"))):
            with self.subTest(body):
                completion = copy_by_pickle(self.get_completion(encode_response(body, x_request_id="7")))
                self.assertEqual(completion.headers["X-Request-ID"], "7")
                self.assertEqual(completion.choices[0].headers.get("x-request-id"), "7")

    def test_invalid_field_is_named(self):
        for name, document in {
            "choices": {"choices": "none"},
            "index": {"choices": [{"index": "first"}]},
            "message": {"choices": [{"message": 1}]},
            "content": make_completion(5),
            "finish_reason": make_completion("a", 7),
            "refusal": make_completion(refusal=["no"]),
            "tool_calls": make_completion(tool_calls=[None]),
            "function": make_completion(tool_calls=[{"function": "f"}]),
            "name": make_completion(tool_calls=[make_call(5)]),
            "usage": make_completion() | {"usage": 1},
        }.items():
            with self.subTest(name), self.assertRaisesRegex(APIError, f"{name} has type"):
                parse_document(document)

    def test_nonstandard_logprobs_are_ignored(self):
        self.assertEqual(parse_document({"choices": [{"text": "a", "logprobs": -0.5}]}).logprobs, [])


# --- Deserialization


class DeserializationTest(TestCase):
    def test_invalid_and_unknown_fields_go_to_extra_body(self):
        extra = {"temperature": 5, "logprobs": 3, "top_k": 1, "extra_body": {"google": {}}, "modalities": ["audio"]}
        document = PARAMS.build().to_dict() | extra
        body = RequestBody.from_dict(document | {"seed": None})
        self.assertEqual(body.extra_body, extra)
        self.assertEqual(body.to_dict(), document)

    def test_append_never_discards_invalid_history(self):
        params = ChatParameters.from_json('{"model": "m", "messages": [{"content": "no role"}]}')
        with self.assertRaisesRegex(TypeError, "role"):
            params.append(Message.user("a"))

    def test_random_request_survives_round_trip(self):
        rng = random.Random(1)
        for _ in range(300):
            fields = {name: value for name, value in ALL_FIELDS.items() if rng.random() < 0.5}
            keys = rng.sample([*ALL_FIELDS, "x", "y", "chatreq_fields"], rng.randrange(4))
            fields["extra_body"] = rng.choice([None, {key: generate_json(rng) for key in keys}])
            params = build_with_methods(fields)
            self.assertEqual(ChatParameters.from_json(params.to_json(rng.choice([None, 2]))), params)

    def test_saved_format_is_stable(self):
        fields = '"model": "m", "messages": [{"role": "user", "content": "Hi"}]'
        for text, params in [
            (
                f'{{{fields}, "query_params": {{"v": "1"}}, "k": 5}}',
                PARAMS.query_params({"v": "1"}).extra_body({"k": 5}),
            ),
            (f'{{"chatreq_fields": {{{fields}, "extra_body": {{"seed": null}}}}}}', PARAMS.extra_body({"seed": None})),
        ]:
            with self.subTest(text):
                self.assertEqual(params.to_json(), text)
                self.assertEqual(ChatParameters.from_json(text), params)

    def test_bom_and_crlf_are_accepted(self):
        params = PARAMS.append(Message.user("é"))
        text = "\ufeff " + params.to_json(2).replace("\n", "\r\n").replace("\\u00e9", "é")
        for saved in (text, text.encode()):
            with self.subTest(type(saved)):
                self.assertEqual(ChatParameters.from_json(saved), params)

    def test_invalid_json_is_rejected(self):
        for saved in ("{", "[" * 200_000, b'{"user": "\xe9"}'):
            with self.subTest(saved[:20]), self.assertRaisesRegex(ValueError, "not JSON"):
                ChatParameters.from_json(saved)
        with self.assertRaisesRegex(TypeError, "JSON object"):
            ChatParameters.from_json("[]")

    def test_format_version_1_loads_completely(self):
        fields = (
            '"model": "m", "messages": [{"role": "system", "content": "Be brief."}, '
            '{"role": "user", "content": "Caf\\u00e9?"}, {"role": "assistant", "tool_calls": [{"id": "c1", '
            '"type": "function", "function": {"name": "add", "arguments": "{\\"a\\":"}}]}, '
            '{"role": "tool", "tool_call_id": "c1", "content": "3"}], "logit_bias": {"7": 1}, '
            '"query_params": {"v": "1"}'
        )
        call_message = {"role": "assistant", "tool_calls": [make_call(arguments='{"a":')]}
        messages = [Message.system("Be brief."), Message.user("Café?"), call_message, Message.tool("c1", 3)]
        params = ChatParameters("m", messages).logit_bias({7: 1}).query_params({"v": "1"})
        for text, extra_body in [
            ("{" + fields + ', "top_k": 5}', {"top_k": 5}),
            ('{"chatreq_fields": {' + fields + ', "extra_body": {"seed": null}}}', {"seed": None}),
        ]:
            with self.subTest(extra_body):
                self.assertEqual(ChatParameters.from_json(text), params.extra_body(extra_body))
                self.assertEqual(params.extra_body(extra_body).to_json(), text)

    def test_fields_saved_in_extra_body_load_completely(self):
        """Before 0.4.0, these three fields could only be in extra_body."""
        fields = PARAMS.build().to_dict()
        valid = {"prompt_cache_options": {"ttl": "30m"}, "prompt_cache_retention": "24h", "moderation": {"model": "x"}}
        for extra_body in (valid, {"moderation": "auto", "prompt_cache_retention": 24}):
            for document in (fields | extra_body, {"chatreq_fields": fields | {"extra_body": extra_body}}):
                with self.subTest(document):
                    params = ChatParameters.from_json(json.dumps(document))
                    self.assertEqual(params.build().to_dict(), fields | extra_body)


# --- Response normalization


class NormalizationTest(TestCase):
    def assert_readable(self, completion):
        """Assert that each attribute has its documented type, and that the message can be sent back."""
        for choice in completion.choices:
            for name, expected_type in dict(text=str, reasoning=str, refusal=str, audio=bytes, usage=dict).items():
                self.assertIsInstance(getattr(choice, name), expected_type)
            with contextlib.suppress(OutputError):
                choice.json()
            for call in choice.tool_calls:
                with contextlib.suppress(OutputError):
                    self.assertIsInstance(call.arguments, dict)
            PARAMS.append(choice.message).to_json()
        self.assertEqual(copy_by_pickle(completion).text, completion.text)

    def test_history_message_keeps_only_accepted_keys(self):
        dropped = {"refusal": None, "tool_calls": [], "function_call": {"name": ""}, "audio": {"id": ""}, "other": 1}
        empty_reasoning = {"reasoning_content": "", "tool_calls": [make_call()]}
        gateway_state = {"content": "a", "reasoning_items": [{"id": "r"}], "provider_specific_fields": {"b": [1]}}
        for message, expected in [
            (gateway_state, gateway_state),
            ({"content": "a", "provider_specific_fields": {"refusal": None}}, {"content": "a"}),
            (FULL_MESSAGE, FULL_MESSAGE | {"audio": {"id": "au"}}),
            ({"content": None, **dropped}, {"content": ""}),
            ({"content": "", "tool_calls": [make_call(index=0)]}, {"tool_calls": [make_call()]}),
            (empty_reasoning, empty_reasoning),
            ({"content": {"a": 1}}, {"content": '{"a": 1}'}),
            ({"thinking_blocks": [SIGNED_BLOCK]}, {"content": "", "thinking_blocks": [SIGNED_BLOCK]}),
            (
                {"content": "a", "function_call": {"name": "f"}},
                {"content": "a", "function_call": {"name": "f", "arguments": "{}"}},
            ),
        ]:
            with self.subTest(message):
                completion = parse_document({"choices": [{"message": message}]})
                self.assertEqual(completion.message, {"role": "assistant"} | expected)

    def test_nonstandard_arguments_are_decoded(self):
        for arguments, expected in [("", {}), (" null", {}), (None, {}), ({"a": 1}, {"a": 1})]:
            with self.subTest(arguments):
                [call] = parse_document(make_completion(tool_calls=[make_call("f", arguments)])).tool_calls
                self.assertEqual(call.arguments, expected)

    def test_placeholder_and_repetition_are_removed(self):
        for fragments in [
            ["{}", '{"a"', ': "}{"}'],
            ["{ }\n", '{"a": "}{"}'],
            ['{"a": ', '"}{"}', '{"a":"}{"}'],
            ["{}", '{"a": "}{"}', '{"a": "}{"}'],
        ]:
            with self.subTest(fragments):
                [call] = merge_chunks(*map(make_call_chunk, fragments)).tool_calls
                self.assertEqual(json.loads(call.arguments_json), {"a": "}{"})

    def test_invalid_arguments_raise_output_error(self):
        for arguments, reason in [
            *((arguments, "length") for arguments in ("", "{}", "null", None, '{}{"a":')),
            *((arguments, "stop") for arguments in ('{"a":', "[1]", '{"a": 1}{"a": 2}', "{}null", "[" * 200_000)),
        ]:
            with self.subTest(f"{arguments!r:.20}"):
                [call] = parse_document(make_completion("", reason, tool_calls=[make_call("f", arguments)])).tool_calls
                with self.assertRaisesRegex(OutputError, "arguments of f"):
                    _ = call.arguments

    def test_call_ids_are_unique(self):
        calls = [make_call(id=id) for id in ("", None, "c1", "c1", 7)]
        completion = parse_document(make_completion(tool_calls=calls))
        call_ids = [call.id for call in completion.tool_calls]
        self.assertEqual(len(set(call_ids)), 5)
        self.assertEqual(call_ids[2], "c1")
        self.assertEqual([call["id"] for call in completion.choices[0].message["tool_calls"]], call_ids)

    def test_reasoning_is_read_from_one_field(self):
        parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}, {"type": "text", "text": "Hello"}]
        details = [{"type": "reasoning.summary", "summary": "Hm"}, {"type": "reasoning.encrypted", "data": "x"}]
        for fields in (
            {"reasoning": "Hm", "reasoning_content": "Hm"},
            {"content": parts},
            {"reasoning_details": details},
        ):
            with self.subTest(fields):
                completion = parse_document(make_completion(**fields))
                self.assertEqual(completion.text, "Hello")
                self.assertEqual(completion.reasoning, "Hm")

    def test_json_is_found_after_think_tag_or_in_code_block(self):
        value = '{"a": "``` <think>\n"}'
        for text in (
            f" {value}",
            f"```json\r\n{value}\r\n```",
            'Here: ```{"a": "``` <think>\\n"}``` Done.',
            f"<think>```json\n1\n```</think>\n{value}",
            f"<reasoning>```json\n1\n```</reasoning>{value}",
            f"</reasoning>1</think>2</reasoning>{value}",
            f"Hm.</think>So:\n````JSON\n{value}\n````",
            f'```\n2" x 4\n```\n7\n```json\n{value}\n```\nAgain:\n```\n{value}\n```',
            f"```json\n{value}",
        ):
            with self.subTest(text):
                self.assertEqual(parse_document(make_completion(text)).json(), {"a": "``` <think>\n"})

    def test_json_ignores_think_tag_in_string(self):
        self.assertEqual(parse_document(make_completion('["</think>1"]')).json(), ["</think>1"])

    def test_json_rejects_ambiguous_or_unfinished_text(self):
        for document, pattern in [
            (make_completion("NaN"), "not JSON"),
            (make_completion("```\n1\n```\n```\n2\n```"), "not JSON"),
            (make_completion("<think>```json\n1\n```"), "not JSON"),
            (make_completion("<reasoning>```json\n1\n```"), "not JSON"),
            (make_completion("<think>```json\n1\n```</think>No."), "not JSON"),
            (make_completion('```json\n1\n```Better:```json\n{"a', "length"), "'length'"),
            (make_completion(None, refusal="No."), "refused: No."),
        ]:
            with self.subTest(document):
                completion = parse_document(document)
                with self.assertRaisesRegex(OutputError, pattern) as caught:
                    completion.json()
                self.assertIs(caught.exception.partial, completion)

    def test_history_arguments_are_preserved_or_normalized(self):
        for arguments, reason, expected in [
            ('{ "é" :1.50 }', "length", '{ "é" :1.50 }'),
            ('{"a": "\n"}', "stop", '{"a":"\\n"}'),
            (json.dumps('{"a": 1}'), "stop", '{"a":1}'),
            ('{}{"a b": "\n", "n": 1.123456789012345678}', "stop", '{"a b":"\\n","n":1.123456789012345678}'),
            (" ", "stop", "{}"),
            (r'{"a": "\ud83d\ude00"}', "stop", r'{"a": "\ud83d\ude00"}'),
            (r'{"a": "caf\udce9"}', "stop", '{"a":"caf\udce9"}'),
            ("", "abort", '{"invalid_json":""}'),
            ('{"a": NaN}', "stop", '{"invalid_json":"{\\"a\\": NaN}"}'),
        ]:
            with self.subTest(arguments):
                call = make_call("f", arguments)
                document = make_completion("", reason, tool_calls=[call], function_call=call["function"])
                message = parse_document(document).message
                self.assertEqual(message["tool_calls"], [make_call("f", expected)])
                self.assertEqual(message["function_call"]["arguments"], expected)

    def test_random_arguments_become_json_object(self):
        rng = random.Random(6)
        for _ in range(1000):
            value = generate_json(rng)
            text = rng.choice([json.dumps(value), json.dumps(json.dumps(value)), json.dumps(value).replace("x", "\n")])
            call = make_call("f", rng.choice([value, text, text[: rng.randrange(len(text))], text + text]))
            completion = parse_document(make_completion("", rng.choice(["stop", "length"]), tool_calls=[call]))
            arguments = json.loads(completion.message["tool_calls"][0]["function"]["arguments"])
            self.assertIsInstance(arguments, dict)
            if "invalid_json" in arguments:
                self.assertRaises(OutputError, getattr, completion.tool_calls[0], "arguments")
            else:
                self.assertEqual(completion.tool_calls[0].arguments, arguments)

    def test_random_mutation_is_readable_or_raises_chat_error(self):
        def mutate_json(value):
            if rng.random() < 0.03:
                return generate_json(rng)
            if isinstance(value, dict):
                return {key: mutate_json(item) for key, item in value.items() if rng.random() > 0.02}
            return [mutate_json(item) for item in value] if isinstance(value, list) else value

        rng = random.Random(2)
        outcomes = set()
        for _ in range(400):
            sse_body = encode_events(*map(mutate_json, generate_chunks(rng)), "[DONE]")
            body = rng.choice([mutate_json(FULL_COMPLETION), sse_body])
            try:
                self.assert_readable(self.get_completion(encode_response(body)))
                outcomes.add("completion")
            except ChatError as error:
                if error.partial:
                    self.assert_readable(error.partial)
                outcomes.add("error")
        self.assertEqual(outcomes, {"completion", "error"})


# --- Retries


class RetryTest(TestCase):
    def setUp(self):
        self.client = self.enterContext(Client(self.server.url))
        self.delays = []
        self.enterContext(mock.patch("time.sleep", self.delays.append))

    def test_transient_failures_are_retried(self):
        for step in [
            *(encode_response({}, status) for status in (408, 409, 429, 500, 503)),
            send_and_close(encode_headers(502, content_length=9)),
            encode_response({}, 400, x_should_retry="true"),
        ]:
            with self.subTest(step):
                self.assertEqual(self.get_completion(step, step).text, "Hi")

    def test_retry_is_logged(self):
        with self.assertLogs("chatreq", "INFO") as logs:
            self.assertEqual(self.get_completion(send_and_close(b"")).text, "Hi")
        self.assertIn("retry 1 of 2", logs.output[0])

    def test_permanent_failures_are_not_retried(self):
        for name, step in {
            "client error": encode_response({}, 400),
            "header override": encode_response({}, 500, x_should_retry="false"),
            "quota": encode_response({"error": {"code": "insufficient_quota"}}, 429, x_should_retry="true"),
            "long delay": encode_response({}, 429, retry_after=121),
            "error with status 200": encode_response({"error": {"code": 500}}),
            "truncated status line": send_and_close(b"HTTP/1."),
            "truncated body": send_and_close(CHUNKED_HEADERS),
        }.items():
            with self.subTest(name):
                self.get_completion()  # The failure then occurs on a reused connection.
                self.server.requests.clear()
                with self.assertRaises(ChatError):
                    self.get_completion(step)
                self.assertEqual(len(self.server.requests), 1)
                self.assertEqual(self.delays, [])

    def test_billing_error_is_not_retried(self):
        codes = ["insufficient_quota", "billing_not_active", "credit_balance_exhausted", "project_spend_limit_exceeded"]
        for key, code in itertools.product(["type", "code"], codes):
            with self.subTest(key=key, code=code), self.assertRaisesRegex(APIError, "429"):
                self.get_completion(encode_response({"error": {key: code}}, 429))
        self.assertEqual(self.delays, [])

    def test_billing_term_in_message_is_retried(self):
        response = encode_response({"error": {"message": "slow down; this is not insufficient_quota"}}, 429)
        self.assertEqual(self.get_completion(response).text, "Hi")

    def test_backoff_doubles_up_to_8_seconds(self):
        with socket.socket() as unused_socket:
            unused_socket.bind(("127.0.0.1", 0))
            client = Client(f"http://127.0.0.1:{unused_socket.getsockname()[1]}", retries=6)
            with self.assertRaisesRegex(TransportError, "refused") as caught:
                client.complete(PARAMS)
        self.assertIsInstance(caught.exception.__cause__, ConnectionRefusedError)
        self.assertEqual([2 ** math.ceil(math.log2(delay)) for delay in self.delays], [0.5, 1, 2, 4, 8, 8])

    def test_headers_set_delay(self):
        for headers, minimum, maximum in [
            ({"retry_after": 7}, 7, 7),
            ({"retry_after": 7, "retry_after_ms": 250}, 0.25, 0.25),
            ({"retry_after": email.utils.formatdate(time.time() + 60, usegmt=True)}, 40, 60),
            ({"retry_after": time.asctime(time.gmtime(time.time() + 60))}, 40, 60),
            ({"retry_after": email.utils.formatdate(time.time() - 60, usegmt=True)}, 0.3, 0.5),
            *(({"retry_after": text}, 0.3, 0.5) for text in ("soon", "nan", "-1", "0")),
        ]:
            with self.subTest(headers):
                self.get_completion(encode_response({}, 429, **headers))
                self.assertGreaterEqual(self.delays[-1], minimum)
                self.assertLessEqual(self.delays[-1], maximum)

    def test_body_sets_delay(self):
        self.get_completion(encode_response([{"error": {"details": [{"retryDelay": "2.5s"}]}}], 429))
        self.assertEqual(self.delays, [2.5])

    def test_stale_connection_is_replaced_outside_retries(self):
        client = Client(self.server.url, retries=0)
        close_after_response = send_and_close(encode_response(make_completion()))
        for _ in range(3):
            self.assertEqual(self.get_completion(close_after_response, client=client).text, "Hello")
        self.get_completion(client=client)
        with self.assertRaises(TransportError):
            self.get_completion(send_and_close(b""), send_and_close(b""), client=client)
        self.assertEqual(len(self.server.requests), 6)
        self.assertEqual(self.delays, [])

    def test_each_attempt_resends_at_most_once(self):
        self.get_completion()
        self.server.requests.clear()
        disconnect = send_and_close(b"")
        steps = [disconnect, encode_response({}, 503), disconnect, disconnect, disconnect, make_completion()]
        with self.assertRaises(TransportError):
            self.get_completion(*steps)
        self.assertEqual(len(self.server.requests), 5)
        self.assertEqual(len(self.delays), 2)

    def test_no_resend_after_late_disconnect(self):
        def disconnect_late(handler):
            threading.Event().wait(0.2)
            handler.close_connection = True

        self.enterContext(mock.patch.object(chatreq, "_RESEND_WINDOW", 0.01))
        self.get_completion()
        for name in ("reused connection", "new connection"):
            with self.subTest(name), self.assertRaises(TransportError):
                self.get_completion(disconnect_late)
        self.assertEqual(len(self.server.requests), 3)
        self.assertEqual(self.delays, [])


# --- Redaction


class RedactionTest(TestCase):
    def test_invalid_key_is_not_quoted(self):
        for error_type, settings in [
            (ValueError, {"api_key": "s3cret\nx"}),
            (ValueError, {"api_key": "s3cret’"}),
            (ValueError, {"headers": {"api-key": "s3cret\rx"}}),
            (TypeError, {"api_key": b"s3cret"}),
        ]:
            with self.subTest(settings):
                with self.assertRaisesRegex(error_type, "key") as caught:
                    Client(**settings)
                self.assertNotIn("s3cret", str(caught.exception))

    def test_value_error_does_not_quote_credential(self):
        for function, value in [
            (lambda headers: Client(headers=headers), {f"Authorization: Bearer {API_KEY}": "1"}),
            (attach, f"https://example.invalid/a.pdf?sig={API_KEY}"),
            (functools.partial(chatreq._apply_option, PARAMS), f"api_key:{API_KEY}"),
        ]:
            with self.subTest(value):
                with self.assertRaises(ValueError) as caught:
                    function(value)
                self.assertNotIn("s3cret", str(caught.exception))

    def test_type_error_does_not_quote_credential(self):
        for function, value in [
            (PARAMS.query_params, [("key", API_KEY)]),
            (PARAMS.query_params, f"key={API_KEY}"),
            (PARAMS.query_params, {"key": [API_KEY]}),
            (PARAMS.extra_body, [("api_key", API_KEY)]),
            (PARAMS.extra_body, {"api_key": API_KEY.encode()}),
            (ChatParameters, {"extra_body": {"api_key": API_KEY}}),
            (ChatParameters.from_json, json.dumps([{"api_key": API_KEY}])),
            (self.client.complete, {"query_params": {"key": API_KEY}}),
            (Client, f"http://localhost?key={API_KEY}".encode()),
            (lambda headers: Client(headers=headers), [("api-key", API_KEY)]),
        ]:
            with self.subTest(value):
                with self.assertRaisesRegex(TypeError, "must be") as caught:
                    function(value)
                self.assertNotIn("s3cret", str(caught.exception))

    def test_echoed_key_is_absent_from_diagnostics(self):
        error_body = json.dumps({"error": {"message": "x" * 380 + f" {API_KEY}"}}).encode()
        steps = {
            "at excerpt limit": encode_response(error_body, 401),
            "JSON-escaped": encode_response(error_body.replace(b"/", b"\\/").replace(b"+", b"\\u002B")),
            "URL-encoded": encode_response({"error": "bad sk-t0p%2fs3cret%2Bvalue"}, 401),
            "status line": send_and_close(f"{API_KEY}\r\n".encode()),
            "HTTP chunk size": send_and_close(CHUNKED_HEADERS + f"{API_KEY}\r\n".encode()),
            "error event": encode_stream(make_chunk("a"), error_body.decode()),
            "error in choice": encode_stream(make_chunk("a"), {"choices": [{"error": API_KEY}]}),
            "last event": encode_response(encode_events(make_chunk("a"), {"message": API_KEY})),
            "object key": encode_response({"error": {API_KEY: "bad"}}, 401),
        }
        url = self.server.url
        clients = {
            "api_key": Client(url, API_KEY),
            "api_key with prefix": Client(url, f"Bearer {API_KEY}"),
            "api-key header": Client(url, headers={"api-key": API_KEY}),
            "Authorization header": Client(url, headers={"Authorization": f"Token {API_KEY}"}),
            "cookie": Client(url, headers={"Cookie": f"id={API_KEY}; theme=dark"}),
            "code parameter": Client(f"{url}?code=sk-t0p/s3cret%2Bvalue"),
            "key parameter": Client(f"{url}?key=sk-t0p/s3cret%2Bvalue"),
            "signed query": Client(f"{url}?sig={API_KEY}"),
        }
        for client_name, step_name in itertools.product(clients, steps):
            with self.subTest(client=client_name, step=step_name), self.assertLogs("chatreq", "DEBUG") as logs:
                with self.assertRaises(ChatError) as caught:
                    self.get_completion(steps[step_name], client=clients[client_name])
                self.assertNotIn("s3cret", repr(clients[client_name]))
                self.assertNotIn("s3cret", str([record.getMessage() for record in logs.records]))
                self.assertNotIn("s3cret", str(traceback.format_exception(caught.exception)))
                self.assertNotIn(b"s3cret", pickle.dumps(caught.exception))

    def test_key_in_redirect_target_is_redacted(self):
        with self.assertRaisesRegex(APIError, r"redirect to /\*\*\*"):
            self.get_completion(
                encode_response(b"", 302, location=f"/{API_KEY}"), client=Client(self.server.url, API_KEY)
            )

    def test_query_credential_is_redacted_in_repr(self):
        params = PARAMS.query_params({"key": API_KEY, "v": "1"})
        for value in (params, params.build()):
            with self.subTest(type(value)):
                self.assertIn("{'key': '***', 'v': '1'}", repr(value))

    def test_extra_body_credential_is_sent_but_redacted(self):
        for extra_body in [
            {"api_key": API_KEY},
            {"sources": [{"auth": {"key": API_KEY}}]},
            {"apiKeys": [API_KEY]},
            {"authentication": {"connection_string": f"mongodb://me:{API_KEY}@db;Password={API_KEY}"}},
            {"connectionString": f"Endpoint=db;AccountKey={API_KEY}"},
        ]:
            with self.subTest(extra_body):
                params = PARAMS.extra_body(extra_body)
                with self.assertLogs("chatreq", "DEBUG") as logs:
                    with self.assertRaisesRegex(APIError, r"bad \*\*\*") as caught:
                        self.get_completion({"error": f"bad {API_KEY}"}, params=params)
                for value in (params, params.build(), logs.output, pickle.dumps(caught.exception)):
                    self.assertNotIn("s3cret", repr(value))
                self.assertIn(API_KEY, json.dumps(self.server.requests[-1].body))

    def test_short_key_is_redacted_at_word_boundaries(self):
        response = encode_stream(make_chunk("Shakespeare on ollama"), {"error": "bad key ollama for ollamas"})
        with self.assertRaisesRegex(APIError, r"key \*\*\* for ollamas") as caught:
            self.get_completion(response, client=Client(self.server.url, "ollama"))
        self.assertEqual(caught.exception.partial.text, "Shakespeare on ollama")

    def test_redaction_keeps_error_body_valid(self):
        with self.assertRaises(APIError) as caught:
            document = {"error": {"message": "bad key:\nnull", "param": None}}
            self.get_completion(encode_response(document, 401), client=Client(self.server.url, "null"))
        self.assertEqual(caught.exception.body, {"error": {"message": "bad key:\n***", "param": None}})

    def test_partial_and_headers_are_not_redacted(self):
        chunk = make_chunk("Is there anything else?", tool_calls=[make_call(arguments='{"a": "anything"}')])
        response = encode_response(encode_events(chunk, {"error": "bad key anything"}), x_echo="anything")
        with self.assertRaisesRegex(APIError, r"bad key \*\*\*") as caught:
            self.get_completion(response, client=Client(self.server.url, "anything"))
        self.assertEqual(caught.exception.partial.text, "Is there anything else?")
        self.assertEqual(caught.exception.partial.tool_calls[0].arguments, {"a": "anything"})
        self.assertEqual(caught.exception.headers["x-echo"], "anything")

    def test_only_long_cookie_values_are_credentials(self):
        client = Client(self.server.url, headers={"Cookie": 'sessionid="s3cret-value=="; preferences=30'}, retries=0)
        response = encode_response({"error": "sessionid s3cret-value preferences 30"}, 429, retry_after=30)
        with self.assertRaisesRegex(APIError, r"sessionid \*\*\* preferences 30") as caught:
            self.get_completion(response, client=client)
        self.assertEqual(caught.exception.headers["Retry-After"], "30")

    def test_non_ascii_credential_is_redacted_in_log(self):
        with self.assertLogs("chatreq", "DEBUG") as logs:
            self.get_completion(params=PARAMS.extra_body({"password": 's3cret é😀"\\\nend'}))
        self.assertIn('"password":"***"', logs.output[0])

    def test_random_key_is_redacted_and_text_is_unchanged(self):
        rng = random.Random(7)
        for _ in range(200):
            alphabet = rng.choice([string.ascii_lowercase, string.ascii_letters + string.digits + string.punctuation])
            api_key = "".join(rng.choices(alphabet, k=rng.randrange(5, 40)))
            fragments = rng.choices([api_key, api_key[:3], " ", "é", "\n", "***"], k=rng.randrange(1, 8))
            echo = f"{'x' * rng.randrange(420)} {api_key}"
            ending = rng.choice([{"error": {"message": echo}}, {"detail": echo}, {"other": echo}, echo])
            with self.assertRaises(APIError) as caught:
                response = encode_stream(*map(make_chunk, fragments), ending)
                self.get_completion(response, client=Client(self.server.url, api_key))
            self.assertEqual(caught.exception.partial.text, "".join(fragments))
            self.assertNotIn(api_key, str(caught.exception))
            self.assertNotIn(api_key, str(caught.exception.body))

    def test_other_names_are_not_credentials(self):
        for name in ("author", "passage", "banned_tokens", "x-portkey-provider"):
            with self.subTest(name), self.assertRaisesRegex(APIError, "Shakespeare"):
                params = PARAMS.extra_body({name: "Shakespeare"})
                client = Client(self.server.url, headers={name: "Shakespeare"})
                self.get_completion({"error": "no Shakespeare"}, params=params, client=client)


# --- Error construction


class ErrorTest(TestCase):
    def test_invalid_data_gives_short_printable_error(self):
        documents = [
            *({"choices": choices} for choices in (1, [1], [{"message": 1}])),
            *map(make_completion, (5, ["a"], 0)),
            make_completion(tool_calls=[1]),
            make_completion(tool_calls=[make_call(5)]),
            make_completion() | {"usage": 1},
            *(None, [], {}, "x" * 9999),
        ]
        invalid_utf8 = json.dumps(make_completion("@")).encode().replace(b"@", b"\xff")
        for data in [*(json.dumps(item).encode() for item in documents), b"[" * 200_000, invalid_utf8, b"\xff\x1b[2J"]:
            for body in (data, b"data: %b\n\ndata: [DONE]\n\n" % data):
                with self.subTest(body[:80]):
                    with self.assertRaisesRegex(APIError, "not a completion") as caught:
                        self.get_completion(encode_response(body))
                    self.assertLess(len(str(caught.exception)), 620)
                    self.assertTrue(str(caught.exception).isprintable())

    def test_server_message_is_extracted(self):
        bodies = [
            {"error": {"message": "the cause", "code": 1}},
            {"error": "the cause"},
            {"message": "the cause"},
            {"detail": [{"msg": "the cause"}]},
            [{"error": {"message": "the cause"}}],
            {"error": {"message": "Upstream", "metadata": {"raw": "the cause"}}},
            b"<!DOCTYPE html><meta " + b"x" * 999 + b"><title>the\ncause</title>\xe9",
            b"Denied, the cause",
            encode_events({"error": {"message": "the cause"}}),
        ]
        for body, status in itertools.product(bodies, (200, 400)):
            with self.subTest(body=body, status=status):
                with self.assertRaisesRegex(APIError, "the cause") as caught:
                    self.get_completion(encode_response(body, status, x_id="7"))
                self.assertIn(f"{status} from {self.server.url}/chat/completions", str(caught.exception))
                self.assertEqual(caught.exception.status, status)
                self.assertEqual(caught.exception.headers["X-Id"], "7")

    def test_rejected_field_is_named(self):
        detail = [{"loc": ["body", "top_k"], "msg": "Extra inputs are not permitted"}]
        for body in ({"detail": detail}, {"object": "error", "message": {"detail": detail}}):
            with self.subTest(body), self.assertRaisesRegex(APIError, "top_k: Extra inputs"):
                self.get_completion(encode_response(body, 422))

    def test_incomplete_error_body_is_kept(self):
        start = encode_headers(400, content_length=99) + b"the cause"
        for step in (send_and_close(start), send_and_stall(start)):
            with self.subTest(step), self.assertRaisesRegex(APIError, "HTTP 400.*the cause"):
                self.get_completion(step, client=Client(self.server.url, timeout=0.2))

    def test_error_text_that_resembles_sse_field_is_kept(self):
        with self.assertRaisesRegex(APIError, "why: the cause Ask"):
            self.get_completion(encode_response(b"why: the cause\nAsk", 403))

    def test_stream_error_keeps_preceding_text(self):
        for error_event, pattern in [
            (encode_events({"error": {"message": "died"}}), "died"),
            (encode_events({"choices": [{"error": {"message": "died"}}]}), "died"),
            (encode_events({"x_groq": {"error": "died"}}), "died"),
            (encode_events({"object": "error", "message": "died"}), "died"),
            (encode_events(make_chunk("", "error")), '"error"'),
            (b"event: error\ndata: died\n\n", "died"),
            (b'error: {"message": "died"}\n\n', "died"),
            (b'{\n"error": "died"\n}\n', "died"),
            (b'[{\n  "error": {\n    "code": 503,\n    "message": "died"\n  }\n}]\n\n', "died"),
            (b'data: {"choices": "\xff"}\n\n', "not a completion"),
            (encode_events(make_chunk(refusal=7)), "not a completion"),
            (encode_events(make_chunk(0)), "not a completion"),
            (encode_events({"usage": "n/a"}), "not a completion"),
            (encode_events({"message": "died"}), "died"),
            (encode_events({"detail": "died"}), "died"),
            (encode_events({"errors": [{"text": "died"}]}), "died"),
        ]:
            with self.subTest(error_event):
                body = encode_events(make_chunk("Par")) + error_event + encode_events("[DONE]")
                stream = self.open_stream(encode_chunked_response(body))
                with self.assertRaisesRegex(APIError, pattern) as caught:
                    list(stream)
                self.assertEqual(caught.exception.partial.text, "Par")
                self.assertRaises(ChatError, stream.result)

    def test_unterminated_error_event_is_reported(self):
        for ending in (b"error: out of memory\n", b'{"error": {"message": "out of memory"}}'):
            with self.subTest(ending), self.assertRaisesRegex(APIError, "out of memory"):
                open_memory_stream(encode_events(make_chunk("Par")) + ending).result()

    def test_json_error_keeps_text(self):
        with self.assertRaisesRegex(APIError, "finish reason") as caught:
            parse_document(make_completion("Par", "error"))
        self.assertEqual(caught.exception.partial.text, "Par")

    def test_404_hint_requires_url_without_path(self):
        response = encode_response(b"404 page not found", 404)
        with self.assertRaisesRegex(APIError, "require /v1"):
            self.get_completion(response, client=Client(self.server.url.removesuffix("/v1")))
        with self.assertRaisesRegex(APIError, "not found") as caught:
            self.get_completion(response)
        self.assertNotIn("require", str(caught.exception))

    def test_content_encoding_hint(self):
        body = gzip.compress(json.dumps(make_completion()).encode())
        with self.assertRaisesRegex(APIError, "Content-Encoding 'gzip'"):
            self.get_completion(encode_response(body, content_encoding="gzip"))


# --- URLs and proxies


class UrlTest(TestCase):
    def get_account_headers(self, client):
        self.get_completion(client=client)
        names = ("Authorization", "OpenAI-Organization", "OpenAI-Project")
        return [self.server.requests[-1].headers[name] for name in names]

    def test_base_url_is_normalized(self):
        for suffix, expected_path in {
            "/ \r\n": "/v1/chat/completions",
            "/chat/completions/": "/v1/chat/completions",
            "/a=1,b;c+d": "/v1/a=1,b;c+d/chat/completions",
            "/a é?v=1&v=2&w=#x": "/v1/a%20%C3%A9/chat/completions?v=1&v=2&w=",
        }.items():
            with self.subTest(suffix):
                self.get_completion(client=Client(f"\ufeff {self.server.url}{suffix}"))
                self.assertEqual(self.server.requests[-1].path, expected_path)

    def test_query_is_sent_as_written(self):
        for query, query_params, expected in [
            ("sig=a+b%FF%2f=&flag&&x", None, "sig=a+b%FF%2f=&flag&&x"),
            ("sig=a+b%FF&flag", {"v": "1 2"}, "sig=a+b%FF&flag&v=1%202"),
            ("a+b=1&sig=%7e&a%20b=2", {"a b": "3"}, "sig=%7e&a%20b=3"),
            ("q=é b", None, "q=%C3%A9%20b"),
        ]:
            with self.subTest(query):
                self.get_completion(
                    params=PARAMS.query_params(query_params), client=Client(f"{self.server.url}?{query}")
                )
                self.assertEqual(self.server.requests[-1].path, f"/v1/chat/completions?{expected}")

    def test_default_url(self):
        self.assertIn("http://127.0.0.1:9/v1/", repr(Client()))
        self.set_environment(OPENAI_BASE_URL=" ")
        self.assertIn("https://api.openai.com/v1/", repr(Client()))

    def test_environment_key_is_not_sent_to_other_origin(self):
        self.set_environment(OPENAI_API_KEY=API_KEY, OPENAI_ORG_ID="o", OPENAI_PROJECT_ID="p")
        for base_url in ("", "http://127.0.0.1:9/v1", self.server.url.replace("http", "https"), "nonsense"):
            with self.subTest(base_url):
                self.set_environment(OPENAI_BASE_URL=base_url)
                self.assertEqual(self.get_account_headers(Client(self.server.url)), [None, None, None])
        with self.assertRaisesRegex(APIError, "OPENAI_API_KEY"):
            self.get_completion(encode_response({}, 401), client=Client(self.server.url))

    def test_environment_key_is_default_for_its_origin(self):
        self.set_environment(OPENAI_BASE_URL=self.server.url, OPENAI_API_KEY=f" {API_KEY}\r\n")
        self.set_environment(OPENAI_ORG_ID="o", OPENAI_PROJECT_ID="p")
        for settings, authorization in [
            ({}, f"Bearer {API_KEY}"),
            ({"base_url": self.server.url + "/other", "api_key": "mine"}, "Bearer mine"),
            ({"headers": {"authorization": "Token t"}}, "Token t"),
            ({"api_key": ""}, None),
        ]:
            with self.subTest(settings):
                self.assertEqual(self.get_account_headers(Client(**settings)), [authorization, "o", "p"])

    def test_redirect_is_not_followed(self):
        other_server = self.start_server()
        with self.assertRaisesRegex(APIError, other_server.url):
            self.get_completion(encode_response(b"", 307, location=other_server.url))
        self.assertEqual(other_server.connection_count, 0)


class ProxyTest(TestCase):
    def setUp(self):
        self.proxy = self.start_server()

    def test_invalid_proxy_is_rejected(self):
        for proxy_url in (
            "socks5://me:s3cret@127.0.0.1:9",
            "https://me:s3cret@127.0.0.1:9",
            "http:/me:s3cret@127.0.0.1:9",
            "http://me:s3cret@127.0.0.1:port",
        ):
            with self.subTest(proxy_url):
                self.set_environment(https_proxy=proxy_url)
                with self.assertRaisesRegex(ValueError, "https_proxy") as caught:
                    Client("https://remote.invalid")
                self.assertNotIn("s3cret", str(caught.exception))

    def test_proxy_credentials_are_redacted_while_logging(self):
        def quote_header(handler):
            handler.wfile.write(encode_response({"error": handler.headers["Proxy-Authorization"]}, 407))

        self.proxy.steps = [quote_header]
        self.set_environment(http_proxy=f"me:s3cret@127.0.0.1:{self.proxy.server_port}")
        with self.assertLogs("chatreq", "DEBUG") as logs, self.assertRaisesRegex(APIError, r": \*\*\*$"):
            Client("http://remote.invalid").complete(PARAMS)
        self.assertNotIn("Basic", str(logs.output))

    def test_all_proxy_is_default_for_each_scheme(self):
        self.proxy.tunnel_status = 403
        self.set_environment(ALL_PROXY=self.proxy.url)
        self.assertEqual(Client("http://remote.invalid").complete(PARAMS).text, "Hi")
        self.assertRaises(TransportError, Client("https://remote.invalid").complete, PARAMS)
        self.assertEqual(self.proxy.requests[1].path, "remote.invalid:443")

    def test_socks_proxy_is_rejected_only_if_it_applies(self):
        self.set_environment(ALL_PROXY="socks5h://127.0.0.1:9", http_proxy=self.proxy.url, no_proxy="direct.invalid")
        with self.assertRaisesRegex(ValueError, "ALL_PROXY.*SOCKS"):
            Client("https://remote.invalid")
        self.assertEqual(Client("http://remote.invalid").complete(PARAMS).text, "Hi")
        self.assertEqual(chatreq._find_proxies("https://direct.invalid"), {})

    def test_each_form_of_loopback_has_no_proxy(self):
        self.set_environment(all_proxy=self.proxy.url)
        for host in ("localhost.", "a.LOCALHOST", "127.1", "127.9.9.9", "0.0.0.0", "[::1]", "[::ffff:127.0.0.1]"):
            with self.subTest(host):
                self.assertEqual(chatreq._find_proxies(f"http://{host}:81"), {})
        for host in ("localhost.invalid", "127.0.0.1.invalid"):
            with self.subTest(host):
                self.assertEqual(chatreq._find_proxies(f"http://{host}:81"), {"http": self.proxy.url})

    def test_dropping_client_closes_proxy_connection(self):
        self.addCleanup(gc.enable)
        gc.disable()
        self.set_environment(http_proxy=self.proxy.url)
        self.proxy.steps = [send_and_stall(encode_response(make_completion()))]
        Client("http://remote.invalid").complete(PARAMS)
        self.assertTrue(self.proxy.disconnected.wait(5))

    def test_proxy_is_used_except_for_loopback(self):
        self.set_environment(http_proxy=f"http://me:p%40ss@127.0.0.1:{self.proxy.server_port}/")
        for url in (self.server.url, self.server.url.replace("127.0.0.1", "localhost"), "http://remote.invalid/v1"):
            with Client(url) as client:
                client.complete(PARAMS)
        [request] = self.proxy.requests
        self.assertEqual(request.path, "http://remote.invalid/v1/chat/completions")
        self.assertEqual(base64.b64decode(request.headers["Proxy-Authorization"].split()[1]), b"me:p@ss")

    def test_no_proxy_accepts_names_and_ranges(self):
        self.set_environment(http_proxy=self.proxy.url, no_proxy="direct.invalid, 192.0.2.0/25,2001:db8::/32")
        for authority, host in [
            ("direct.invalid", "direct.invalid"),
            ("192.0.2.7", "192.0.2.7"),
            ("[2001:db8::1]:81", "2001:db8::1"),
        ]:
            with self.subTest(host), self.assertRaisesRegex(AssertionError, f"tried to resolve {host}"):
                Client(f"http://{authority}").complete(PARAMS)
        with Client("http://192.0.2.200") as client:
            self.assertEqual(client.complete(PARAMS).text, "Hi")

    def test_proxy_port_defaults_to_80(self):
        for proxy_url, expected_port in [("http://127.0.0.1", 80), ("127.0.0.1", 80), ("http://127.0.0.1:443", 443)]:
            with self.subTest(proxy_url), mock.patch("socket.create_connection", side_effect=OSError) as connect:
                self.set_environment(https_proxy=proxy_url)
                with self.assertRaises(TransportError):
                    Client("https://remote.invalid", retries=0).complete(PARAMS)
                self.assertEqual(connect.call_args.args[0], ("127.0.0.1", expected_port))

    def test_proxy_407_is_named_and_not_retried(self):
        self.proxy.tunnel_status = 407
        self.proxy.default_step = encode_response(b"", 407)
        self.set_environment(http_proxy=self.proxy.url, https_proxy=self.proxy.url)
        for url in ("http://remote.invalid", "https://remote.invalid"):
            with self.subTest(url), Client(url) as client:
                with self.assertRaisesRegex(ChatError, f"proxy 127.0.0.1:{self.proxy.server_port}"):
                    client.complete(PARAMS)
        self.assertEqual(len(self.proxy.requests), 2)


# --- Connection pool


class ConnectionPoolTest(TestCase):
    def get_idle_socket(self):
        [(connection, _)] = self.client._opener._handler.pool._idle
        return connection.sock

    def test_idle_connection_expires(self):
        self.get_completion()
        with mock.patch("time.monotonic", return_value=time.monotonic() + 3600):
            self.get_completion()
        self.assertEqual(self.server.connection_count, 2)

    def test_close_releases_idle_socket(self):
        stream = self.client.stream(PARAMS)
        stream.result()
        idle_socket = self.get_idle_socket()
        self.client.close()
        self.assertEqual(idle_socket.fileno(), -1)
        self.assertEqual(self.get_completion().text, "Hi")

    def test_closing_finished_stream_keeps_connection(self):
        with self.client.stream(PARAMS) as stream:
            stream.result()
        del stream
        self.get_completion()
        self.assertEqual(self.server.connection_count, 1)

    def test_request_of_any_size_is_complete(self):
        for size in (0, 70_000, 1_000_000):
            with self.subTest(size):
                params = PARAMS.messages([Message.user("x" * size)])
                self.get_completion(make_completion(), params=params)
                self.assertEqual(self.server.requests[-1].body, params.build().to_dict())

    def test_early_rejection_of_upload_is_read(self):
        def reject_and_stop_reading(handler):
            send_and_close(response)(handler)
            test_finished.wait(10)

        response = encode_response({"error": "too large"}, 413)
        test_finished = threading.Event()
        self.addCleanup(test_finished.set)
        self.server.reads_body = False
        client = Client(self.server.url, timeout=0.5)
        params = PARAMS.append(Message.user("x" * 20_000_000))
        for step in (send_and_close(response), reject_and_stop_reading):
            with self.subTest(step.__name__):
                with self.assertRaises(APIError) as caught:
                    self.get_completion(step, params=params, client=client)
                self.assertEqual(caught.exception.status, 413)
                self.assertEqual(len(client._opener._handler.pool._idle), 0)

    def test_connection_is_closed_if_body_continues_after_done(self):
        step = send_and_stall(encode_stream_start(make_chunk("a", "stop"), "[DONE]"))
        self.assertEqual(self.get_completion(step).text, "a")
        self.assertTrue(self.server.disconnected.wait(5))
        self.assertEqual(self.get_completion().text, "Hi")

    def test_invalid_framing_after_done_is_ignored(self):
        step = send_and_close(encode_stream_start(make_chunk("a", "stop"), "[DONE]") + b"-5\r\n")
        self.assertEqual(self.get_completion(step).text, "a")

    def test_readable_idle_connection_is_discarded(self):
        def send_two_responses(handler):
            handler.wfile.write(encode_response(make_completion("first")))
            first_received.wait(5)
            handler.wfile.write(encode_response(make_completion("unsolicited")))

        first_received = threading.Event()
        self.get_completion(send_two_responses)
        first_received.set()
        select.select([self.get_idle_socket()], [], [], 5)
        self.assertEqual(self.get_completion().text, "Hi")
        self.assertEqual(self.server.connection_count, 2)

    def test_1xx_responses_are_skipped(self):
        interim = encode_headers(102) + encode_headers(100) + encode_headers(103, link="</a>")
        completion = self.get_completion(interim + encode_response(make_completion()))
        self.assertEqual(completion.text, "Hello")
        self.assertNotIn("link", completion.headers)
        self.assertEqual(self.get_completion().text, "Hi")
        self.assertEqual(self.server.connection_count, 1)

    def test_tcp_keepalive_is_enabled(self):
        self.get_completion()
        sock = self.get_idle_socket()
        self.assertTrue(sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
        if sys.platform == "linux":
            self.assertEqual(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE), 60)

    def test_tcp_timeout_is_final(self):
        stream = self.open_stream(send_and_stall(CHUNKED_HEADERS))
        cause = TimeoutError(errno.ETIMEDOUT, "Connection timed out")
        with mock.patch("socket.socket.recv_into", side_effect=[cause]), self.assertRaises(TransportError) as caught:
            stream.result()
        self.assertIs(caught.exception.__cause__, cause)

    def test_connect_timeout_is_limited(self):
        with mock.patch("socket.create_connection", side_effect=TimeoutError("timed out")) as create_connection:
            with self.assertRaisesRegex(TransportError, "10 s per address.*timed out"):
                Client(self.server.url, retries=0).complete(PARAMS)
        self.assertEqual(create_connection.call_args.args[1], 10)


class LimitTest(TestCase):
    TIMEOUT = 0.15
    MAX_ELAPSED_TIME = 2

    @contextlib.contextmanager
    def assert_timeout(self):
        start_time = time.monotonic()
        with self.assertRaisesRegex(TransportError, r"timed out \(timeout=0.15\)") as caught:
            yield
        elapsed_time = time.monotonic() - start_time
        self.assertGreater(elapsed_time, self.TIMEOUT / 2)
        self.assertLess(elapsed_time, self.MAX_ELAPSED_TIME)
        self.assertIsInstance(caught.exception.__cause__, TimeoutError)

    def test_padding_does_not_reset_timeout(self):
        keepalives = b": ping\n\n" + encode_events({"type": "ping"}, {"choices": []}, make_chunk("", role="assistant"))
        for name, step in {
            "no response": send_and_stall(),
            "slow headers": send_and_stall(b"HTTP/1.1 200 OK\r\nX: ", b"x"),
            "whitespace": send_and_stall(CHUNKED_HEADERS, encode_http_chunk(b" \n")),
            "slow JSON": send_and_stall(encode_headers() + b'{"a": "', b"x"),
            "keepalives": send_and_stall(encode_stream_start(make_chunk("a")), encode_http_chunk(keepalives)),
        }.items():
            with self.subTest(name):
                self.server.requests.clear()
                self.server.disconnected.clear()
                with self.assert_timeout():
                    self.get_completion(step, client=Client(self.server.url, timeout=self.TIMEOUT))
                self.assertTrue(self.server.disconnected.wait(5))
                self.assertEqual(len(self.server.requests), 1)

    def test_empty_chunks_do_not_reset_timeout(self):
        empty_call = {"index": 0, "function": {"arguments": ""}}
        empty_events = encode_events({"choices": []}, make_chunk(""), make_chunk(tool_calls=[empty_call]))
        for interval in (0.01, 0):
            with self.subTest(interval=interval), self.assert_timeout():
                step = send_and_stall(CHUNKED_HEADERS, encode_http_chunk(empty_events), interval)
                list(self.open_stream(step, Client(self.server.url, timeout=self.TIMEOUT)).chunks())

    def test_timeout_excludes_progress_and_caller_time(self):
        def send_slowly(handler):
            handler.wfile.write(CHUNKED_HEADERS)
            for event in (make_chunk("a"), {"choices": []}, make_chunk("b"), make_chunk("c", "stop"), "[DONE]"):
                event_requested.acquire(timeout=5)
                clock.return_value += 4
                handler.wfile.write(encode_http_chunk(encode_events(event)))
            handler.wfile.write(encode_http_chunk(b""))  # The clock is frozen, so a wait for this would never end.

        event_requested = threading.Semaphore(0)
        with mock.patch("time.monotonic", return_value=0) as clock:
            stream = self.open_stream(send_slowly)
            chunks = stream.chunks()
            for _ in range(4):
                clock.return_value += 100
                event_requested.release()
                next(chunks)
            event_requested.release()
            self.assertEqual(stream.result().text, "abc")

    @unittest.skipUnless(sys.platform == "linux", "requires a memory limit")
    def test_response_size_is_limited_in_bounded_memory(self):
        mebibyte = b"x" * (1 << 20)
        self.server.steps = [
            send_and_stall(encode_headers() + b'{"a": "', mebibyte, interval=0),
            send_and_stall(encode_headers(500), mebibyte, interval=0),
            send_and_stall(CHUNKED_HEADERS + encode_http_chunk(b"data: "), encode_http_chunk(mebibyte), interval=0),
            send_and_stall(encode_headers(), (b"data: " + b"x" * 500 + b"\n") * 4096, interval=0),
            send_and_stall(encode_headers(content_length=1 << 40)),
        ]
        code = """if True:
            import resource
            from chatreq import *
            resource.setrlimit(resource.RLIMIT_AS, (1_500_000_000, 1_500_000_000))
            for _ in range(5):
                try:
                    Client().complete(ChatParameters("m", [Message.user("a")]))
                except TransportError as error:
                    print("256 MiB" in str(error))
        """
        self.assert_output(run_python("-c", code, OPENAI_BASE_URL=self.server.url), "True\n" * 5)


class ConcurrencyTest(TestCase):
    def test_each_thread_receives_its_own_response(self):
        prompts = [f"prompt {number}" for number in range(320)]
        stream_flags = itertools.cycle([False, True])
        with concurrent.futures.ThreadPoolExecutor(32) as executor:
            completions = list(executor.map(functools.partial(send_prompt, self.client), prompts, stream_flags))
        self.assertEqual([completion.text for completion in completions], prompts)
        self.assertLessEqual(self.server.connection_count, 32)

    @unittest.skipUnless(hasattr(os, "fork"), "requires fork()")
    def test_forked_child_does_not_use_parent_connections(self):
        code = """if True:
            import os, sys
            from chatreq import *

            def make_params(text):
                return ChatParameters("m", [Message.user(text)])

            client = Client(retries=0)
            open_stream = client.stream(make_params("open " * 100_000))
            client.complete(make_params("idle"))
            for letter in "abc":
                if not os.fork():
                    prompts = [letter * length for length in range(1, 30)]
                    sys.exit([client.complete(make_params(prompt)).text for prompt in prompts] != prompts)
            print([os.wait()[1] for _ in "abc"])
            print(client.complete(make_params("parent")).text, len(open_stream.result().text))
        """
        self.assert_output(run_python("-c", code, OPENAI_BASE_URL=self.server.url), "[0, 0, 0]\nparent 500000\n")
        self.assertEqual(self.server.connection_count, 5)

    def test_client_completion_and_error_cross_processes(self):
        self.get_completion()
        self.server.steps = [encode_stream(make_chunk("Par"), {"error": "died"})]
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            with self.assertRaisesRegex(APIError, "died") as caught:
                pool.apply(send_prompt, (self.client, "a"))
            self.assertEqual(pool.apply(send_prompt, (self.client, "b", True)).text, "b")
        self.assertEqual(caught.exception.status, 200)
        self.assertEqual(caught.exception.body, {"error": "died"})
        self.assertEqual(caught.exception.partial.text, "Par")


@unittest.skipUnless(shutil.which("openssl"), "requires openssl to create a certificate")
class TlsTestCase(TestCase):
    def setUp(self):
        directory = self.create_directory()
        self.certificate_path = str(directory / "certificate.pem")
        key_path = str(directory / "key.pem")
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
        command += " -addext subjectAltName=IP:127.0.0.1,DNS:remote.invalid"
        subprocess.run(
            [*command.split(), "-keyout", key_path, "-out", self.certificate_path], capture_output=True, check=True
        )
        self.server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.server_context.load_cert_chain(self.certificate_path, key_path)
        self.client_context = ssl.create_default_context(cafile=self.certificate_path)
        self.server = self.start_server(self.server_context)


class TlsTest(TlsTestCase):
    def test_calls_share_connection_and_context(self):
        self.set_environment(SSL_CERT_FILE=self.certificate_path)
        with mock.patch("ssl.create_default_context", wraps=ssl.create_default_context) as create_context:
            for stream in [False, True] * 4:
                self.assertEqual(send_prompt(self.client, "a", stream).text, "a")
            self.assertEqual(self.server.connection_count, 1)
            self.assertEqual(self.get_completion(send_and_close(encode_response(make_completion()))).text, "Hello")
            self.assertEqual(self.get_completion().text, "Hi")
        self.assertEqual(self.server.connection_count, 2)
        self.assertEqual(create_context.call_count, 1)
        self.assertEqual(copy_by_pickle(self.client).complete(PARAMS).text, "Hi")

    def test_invalid_certificate_is_not_retried(self):
        with self.assertRaisesRegex(TransportError, "SSL_CERT_FILE.*strict X.509.*ssl_context"):
            Client(self.server.url).complete(PARAMS)
        with self.assertRaisesRegex(TransportError, "certificate"):
            Client(self.server.url.replace("127.0.0.1", "localhost"), ssl_context=self.client_context).complete(PARAMS)
        self.assertEqual(self.server.connection_count, 2)
        self.assertEqual(self.server.requests, [])

    def test_tls_alert_is_not_retried(self):
        def reject_handshake():
            with listener.accept()[0] as sock, sock.dup() as open_sock:  # The duplicate postpones a TCP reset.
                with contextlib.suppress(ssl.SSLError):
                    self.server_context.wrap_socket(sock, server_side=True)
                with contextlib.suppress(OSError):
                    while open_sock.recv(9999):
                        pass

        self.server_context.verify_mode = ssl.CERT_REQUIRED
        listener = self.enterContext(socket.create_server(("127.0.0.1", 0)))
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        # With TLS 1.3, the alert for a missing client certificate arrives after the request was sent.
        for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
            with self.subTest(version), mock.patch("time.sleep") as sleep:
                self.server_context.maximum_version = version
                threading.Thread(target=reject_handshake, daemon=True).start()
                with self.assertRaisesRegex(TransportError, "rejected the TLS handshake"):
                    Client(url, ssl_context=self.client_context, timeout=2).complete(PARAMS)
                sleep.assert_not_called()

    def test_alpn_offers_http_1_1(self):
        self.server_context.set_alpn_protocols(["h2", "http/1.1"])
        self.set_environment(SSL_CERT_FILE=self.certificate_path)
        completion = self.get_completion(
            lambda handler: send_message(handler, {"content": handler.request.selected_alpn_protocol()})
        )
        self.assertEqual(completion.text, "http/1.1")

    def test_early_rejection_of_upload_is_read(self):
        self.server.reads_body = False
        step = send_and_close(encode_response({"error": "too large"}, 413))
        client = Client(self.server.url, ssl_context=self.client_context, retries=0)
        with self.assertRaisesRegex(APIError, "413.*too large"):
            self.get_completion(step, params=PARAMS.append(Message.user("x" * 20_000_000)), client=client)

    def test_rejected_upload_does_not_duplicate_next_request(self):
        def send_echo_late(handler):
            time.sleep(0.05)  # A stale OpenSSL error fails only a read that has to wait.
            send_echo(handler)

        self.server.default_step = send_echo_late
        client = Client(self.server.url, ssl_context=self.client_context, retries=0)
        for stream in [client.stream(PARAMS), client.stream(PARAMS)]:  # This leaves two idle connections.
            stream.result()
        self.server.reads_body = False
        self.server.steps = [send_and_close(encode_response({}, 413))]
        self.assertRaises(APIError, send_prompt, client, "x" * 20_000_000)
        self.server.reads_body = True
        self.assertEqual(self.get_completion(client=client).text, "Hi")
        self.assertEqual(len(self.server.requests), 3)
        self.assertEqual(self.server.connection_count, 2)

    @unittest.skipUnless(hasattr(os, "fork"), "requires fork()")
    def test_forked_child_creates_its_own_context(self):
        code = """if True:
            import os, ssl
            from unittest import mock
            from chatreq import *

            params = ChatParameters("m", [Message.user("Hi")])
            client = Client()
            with mock.patch("ssl.create_default_context", wraps=ssl.create_default_context) as create_context:
                client.complete(params)
                if os.fork():
                    os.wait()
                print(client.complete(params).text, create_context.call_count)
        """
        process = run_python("-c", code, OPENAI_BASE_URL=self.server.url, SSL_CERT_FILE=self.certificate_path)
        self.assert_output(process, "Hi 2\nHi 1\n")

    def test_tunnel_separates_api_key_from_proxy_credentials(self):
        proxy = self.start_server()
        proxy.tunnel_ssl_context = self.server_context
        proxy.steps = [send_and_close(encode_response({}, 503, retry_after_ms=1))]
        self.set_environment(https_proxy=f"me:pw@127.0.0.1:{proxy.server_port}")
        with Client("https://remote.invalid/v1", API_KEY, ssl_context=self.client_context) as client:
            self.assertEqual(send_prompt(client, "a").text, "a")
            self.assertEqual(send_prompt(client, "bb", stream=True).text, "bb")
        connect = "remote.invalid:443"
        post = "/v1/chat/completions"
        self.assertEqual([request.path for request in proxy.requests], [connect, post, connect, post, post])
        for request in proxy.requests:
            self.assertEqual(request.headers["Authorization"], f"Bearer {API_KEY}" if request.path == post else None)
            self.assertEqual(request.headers["Proxy-Authorization"], None if request.path == post else "Basic bWU6cHc=")

    def test_plaintext_port_is_not_retried(self):
        def send_plaintext():
            with listener.accept()[0] as sock:
                sock.recv(9999)
                sock.sendall(encode_response(b"", 400))

        listener = self.enterContext(socket.create_server(("127.0.0.1", 0)))
        threading.Thread(target=send_plaintext, daemon=True).start()
        with self.assertRaisesRegex(TransportError, "try http://"):
            Client(f"https://127.0.0.1:{listener.getsockname()[1]}", timeout=2).complete(PARAMS)


class LoadTest(TlsTestCase):
    """Each prompt is "FAULT NUMBER". CHATREQ_LOAD_CALLS sets the number of calls, for a longer run."""

    FAULTS = ["none"] * 4 + ["cancel_early", "cancel", "close", "close_late", "drop", "reset", "upload"]
    LARGE_PROMPT = "x" * (4 << 20)

    def respond_with_fault(self, handler):
        if int(handler.headers["Content-Length"]) > len(self.LARGE_PROMPT):
            send_and_close(encode_response({}, 413))(handler)
            return
        handler.read_body()
        prompt = handler.body["messages"][0]["content"]
        fault, _ = prompt.split()
        start = encode_stream_start(make_chunk(prompt))
        if fault == "cancel_early":
            self.cancel_events[prompt].set()
            send_and_stall()(handler)
        elif fault in ("cancel", "close", "drop"):
            send_and_stall(start)(handler)
        elif fault == "reset":
            send_and_close(start)(handler)
            self.chunk_events[prompt].wait(20)
            handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        else:
            handler.wfile.write(start)
            time.sleep(0.005)
            ending = encode_events(make_chunk("!", "stop"), "[DONE]")
            handler.wfile.write(encode_http_chunk(ending) + encode_http_chunk(b""))

    def run_call(self, prompt, delay):
        """Return the text, or the error's type."""
        fault, _ = prompt.split()
        params = ChatParameters("m", [Message.user(self.LARGE_PROMPT if fault == "upload" else prompt)])
        try:
            stream = self.client.stream(params, cancel=self.cancel_events[prompt])
            self.assertEqual(next(iter(stream)), prompt)
            self.chunk_events[prompt].set()
            if fault == "drop":
                return prompt
            if fault in ("close", "close_late"):
                threading.Timer(delay, stream.close).start()
            if fault == "cancel":
                threading.Timer(delay, self.cancel_events[prompt].set).start()
            return stream.result().text
        except ChatError as error:
            return type(error)

    def test_random_faults_affect_only_their_own_calls(self):
        rng = random.Random(8)
        call_count = int(os.environ.get("CHATREQ_LOAD_CALLS", 200))
        prompts = [f"{rng.choice(self.FAULTS)} {number}" for number in range(call_count)]
        delays = [rng.uniform(0, 0.02) for _ in prompts]
        self.cancel_events = {prompt: threading.Event() for prompt in prompts}
        self.chunk_events = {prompt: threading.Event() for prompt in prompts}
        self.server.reads_body = False
        self.server.default_step = self.respond_with_fault
        self.client = self.enterContext(Client(self.server.url, ssl_context=self.client_context, timeout=20, retries=0))
        with concurrent.futures.ThreadPoolExecutor(24) as executor:
            outcomes = list(executor.map(self.run_call, prompts, delays))
        for prompt, outcome in zip(prompts, outcomes, strict=True):
            fault, _ = prompt.split()
            outcomes_by_fault = {
                "none": [f"{prompt}!"],
                "close_late": [f"{prompt}!", TransportError],  # It races with the end of the response.
                "drop": [prompt],
                "upload": [APIError],
            }
            self.assertIn(outcome, outcomes_by_fault.get(fault, [TransportError]), prompt)
        received_prompts = [request.body["messages"][0]["content"] for request in self.server.requests]
        self.assertCountEqual(received_prompts, [prompt for prompt in prompts if not prompt.startswith("upload")])


# --- Attachments


def make_image_part(subtype):
    return {"type": "image_url", "image_url": {"url": f"data:image/{subtype};base64,AP8="}}


def make_audio_part(audio_format):
    return {"type": "input_audio", "input_audio": {"data": "AP8=", "format": audio_format}}


class AttachmentTest(TestCase):
    def test_extension_is_case_insensitive(self):
        pdf_file = {"filename": "my cafe.PDF", "file_data": "data:application/pdf;base64,AP8="}
        for name, expected in {
            "a.png": make_image_part("png"),
            "é b.JPG": make_image_part("jpeg"),
            "a.jpeg": make_image_part("jpeg"),
            "a.WebP": make_image_part("webp"),
            "a.wav": make_audio_part("wav"),
            "a.MP3": make_audio_part("mp3"),
            "my cafe.PDF": {"type": "file", "file": pdf_file},
        }.items():
            with self.subTest(name):
                self.assertEqual(attach(self.write_file(name, b"\0\xff")), expected)

    def test_media_type_takes_precedence(self):
        self.assertEqual(attach(b"\0\xff", " Image/PNG"), make_image_part("png"))
        self.assertEqual(attach(b"\0\xff", "audio/mpeg"), make_audio_part("mp3"))
        self.assertEqual(attach(b"%PDF-", "text/plain"), {"type": "text", "text": "%PDF-"})

    def test_file_signature_takes_precedence_over_extension(self):
        for data, expected in {
            b"\x89PNG\r\n": "image/png",
            b"\xff\xd8\xff\xe0": "image/jpeg",
            b"GIF89a": "image/gif",
            b"RIFF\n\0\0\0WEBP": "image/webp",
            b"RIFF\0\0\0\0WAVE": "'wav'",
            b"%PDF-1.7": "application/pdf",
        }.items():
            for source in (data, self.write_file("photo.jpg", data), self.write_file("photo", data)):
                with self.subTest(data=data, source=source):
                    self.assertIn(expected, str(attach(source)))

    def test_bom_and_line_endings_are_normalized(self):
        for data in (b"caf\xc3\xa9\nb\n", b"\xef\xbb\xbfcaf\xc3\xa9\r\nb\r\n", b"caf\xc3\xa9\rb\r"):
            with self.subTest(data):
                part = attach(str(self.write_file("README", data)))
                self.assertEqual(part, {"type": "text", "text": '<file name="README">\ncafé\nb\n</file>'})

    def test_relative_path_is_file_name(self):
        directory = self.write_file("a.py", b"x = 1").parent
        with contextlib.chdir(directory.parent):
            part = attach(f"{directory.name}/a.py")
        self.assertEqual(part["text"], f'<file name="{directory.name}/a.py">\nx = 1\n</file>')

    def test_url_is_not_fetched(self):
        url = "https://example.invalid/a.png?x=1"
        self.assertEqual(attach(f" {url}\n"), {"type": "image_url", "image_url": {"url": url}})

    def test_invalid_file_is_named(self):
        for name, data, pattern in [
            ("a.zip", b"PK\3\4\0", "supported types"),
            ("latin.txt", b"caf\xe9", "save it as UTF-8"),
            ("wide.txt", "ab".encode("utf-16-le"), "save it as UTF-8"),
            ("wide.txt", "ab".encode("utf-16"), "save it as UTF-8"),
            ("empty.png", b"", "is empty"),
        ]:
            with self.subTest(data), self.assertRaisesRegex(ValueError, f"{name}.*{pattern}"):
                attach(self.write_file(name, data))

    def test_invalid_utf8_error_has_byte_offset(self):
        for data, offset in [(b"a" * 1234 + b"\xe9 b", 1234), (b"\xef\xbb\xbf\xc3\xa9\r\n\xff", 7), (b"\xef\xbb", 0)]:
            with self.subTest(offset), self.assertRaisesRegex(ValueError, f"invalid UTF-8 at byte offset {offset};"):
                attach(data, "text/plain")

    def test_invalid_source_is_rejected(self):
        for args, pattern in [
            ([self.create_directory() / "missing.png"], "missing.png"),
            ([b"OggS", "audio/ogg"], "audio/ogg"),
            ([b"abc"], "media_type"),
            (["https://example.invalid/a.pdf"], "a.pdf"),
        ]:
            with self.subTest(args), self.assertRaisesRegex(ValueError, pattern):
                attach(*args)
        with self.assertRaises(TypeError):
            attach(0)

    def test_size_is_limited(self):
        limit = 2 << 20
        self.enterContext(mock.patch.object(chatreq, "_MAX_INPUT_SIZE", limit))
        self.assertEqual(len(attach(b"x" * limit, "text/plain")["text"]), limit)
        with self.assertRaisesRegex(ValueError, "large.png exceeds the limit of 2 MiB"):
            attach(self.write_file("large.png", bytes(limit + 1)))


# --- Offline client


class OfflineClientTest(TestCase):
    def test_replies_are_returned_in_order(self):
        client = self.enterContext(OfflineClient("a  b", {"tool_calls": [make_call()]}, APIError("busy", 429)))
        self.assertEqual(list(client.stream(PARAMS)), ["a", " ", " b"])
        self.assertEqual(client.complete(PARAMS.seed(1)).tool_calls[0].arguments, {"a": 1, "b": 2})
        with self.assertRaisesRegex(APIError, "busy") as caught:
            client.complete(PARAMS)
        self.assertEqual(caught.exception.status, 429)
        with self.assertRaisesRegex(ChatError, "no replies left"):
            client.complete(PARAMS)
        self.assertEqual(client.requests[:2], [PARAMS.stream(True).build().to_dict(), PARAMS.seed(1).build().to_dict()])

    def test_complete_response_is_replayed(self):
        document = make_completion("A her", "length") | {"usage": USAGE}
        for recorded in (parse_document(FULL_COMPLETION), parse_document(document)):
            for stream in (False, True):
                with self.subTest(recorded, stream=stream):
                    self.assertEqual(OfflineClient(recorded.raw).complete(PARAMS.stream(stream)), recorded)
        self.assertEqual(list(OfflineClient(document).stream(PARAMS)), ["A her"])

    def test_error_response_is_replayed(self):
        with self.assertRaisesRegex(APIError, "overloaded"):
            OfflineClient({"error": {"message": "overloaded"}}).complete(PARAMS)

    def test_prompt_is_echoed_without_replies(self):
        self.assertEqual(copy_by_pickle(OfflineClient()).complete(PARAMS).text, "(offline echo) Hi")

    def test_list_is_rejected_as_reply(self):
        with self.assertRaisesRegex(TypeError, "each reply must be a str"):
            OfflineClient(["a", "b"]).complete(PARAMS)


# --- JSON Schema


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


@dataclasses.dataclass
class Item:
    name: Annotated[str, "What it is"]
    price: float
    size: Size


@dataclasses.dataclass
class Order:
    items: "list[Item]"  # noqa: UP037
    count: int
    gift: Item | None
    code: Literal[1, "x"] | list[bool] = "x"

    def __post_init__(self):
        if self.count < 0:
            raise ValueError("count is negative")


@dataclasses.dataclass
class Tree:
    children: list[Tree]


class Point(TypedDict, total=False):
    """A position on the map."""

    x: int
    near: Item | None


type Unit = Literal["celsius", "fahrenheit"]
type Units = list[Unit] | None
type Nested = int | list[Nested]
type Unresolved = Unknown  # noqa: F821
UserId = NewType("UserId", int)

ITEM = {"name": "tea", "price": 2, "size": "small"}
ORDER = {"items": [ITEM], "count": 1, "gift": None, "code": 1}


def parse_value(value, cls=Order):
    return parse(OfflineClient(json.dumps(value)).complete(PARAMS), cls)


def make_wrapper_class(annotation, *default):
    return dataclasses.make_dataclass("Wrapper", [("value", annotation, *default)])


def parse_field(annotation, json_text, *default):
    completion = OfflineClient(f'{{"value": {json_text}}}').complete(PARAMS)
    return parse(completion, make_wrapper_class(annotation, *default)).value


def get_field_schema(annotation):
    return as_format(make_wrapper_class(annotation))["json_schema"]["schema"]["properties"]["value"]


def make_strict_schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


class SchemaTest(TestCase):
    def test_schema_is_strict(self):
        item = make_strict_schema(
            name={"type": "string", "description": "What it is"},
            price={"type": "number"},
            size={"type": "string", "enum": ["small", "large"]},
        )
        literals = [{"type": "integer", "enum": [1]}, {"type": "string", "enum": ["x"]}]
        codes = [{"anyOf": literals}, {"type": "array", "items": {"type": "boolean"}}]
        schema = make_strict_schema(
            items={"type": "array", "items": item},
            count={"type": "integer"},
            gift={"anyOf": [item, {"type": "null"}]},
            code={"anyOf": codes},
        )
        expected = {"type": "json_schema", "json_schema": {"name": "Order", "strict": True, "schema": schema}}
        self.assertEqual(as_format(Order), expected)

    def test_parse_returns_instance(self):
        order = parse_value({"items": [ITEM], "count": 3.0, "gift": ITEM})
        item = Item("tea", 2.0, Size.SMALL)
        self.assertEqual(repr(order), repr(Order([item], 3, item)))

    def test_error_has_path_of_invalid_value(self):
        for change, expected in [
            ({"items": [ITEM, ITEM | {"price": True}]}, "items[1].price"),
            ({"items": [ITEM | {"price": 10**400}]}, "items[0].price"),
            (
                {"items": [ITEM | {"size": ["small"]}]},
                "items[0].size must match {'type': 'string', 'enum': ['small', 'large']}",
            ),
            ({"items": [{"name": "tea"}]}, "items[0].price is missing"),
            ({"items": "tea"}, "items must"),
            ({"gift": ITEM | {"name": 1}}, "gift.name"),
            ({"count": 1.5}, "count must match {'type': 'integer'}, got 1.5"),
            ({"count": "one"}, "count"),
            ({"count": -1}, "count is negative"),
            ({"code": True}, "code"),
            ({"other": 1}, "other"),
        ]:
            with self.subTest(expected):
                with self.assertRaisesRegex(OutputError, re.escape(expected)) as caught:
                    parse_value(ORDER | change)
                self.assertIsNotNone(caught.exception.partial)
        with self.assertRaisesRegex(OutputError, "Order must match"):
            parse_value([])

    def test_unsupported_annotation_names_field_and_remedy(self):
        for annotation, pattern in [
            (dict[str, int], r"dict\[str, int\].*only a tool parameter"),
            (dict, "dict.*only a tool parameter"),
            (Any, "Any.*union"),
            (list, "list.*item type"),
            (set[int], r"set\[int\].*use list"),
            (tuple[int, str], r"tuple\[int, str\].*tuple\[T, \.\.\.\]"),
            (list[bytes], "bytes.*by hand"),
            (Literal[b"x"], "JSON, got b'x'"),
            (enum.Enum("Day", {"FIRST": date(2027, 1, 1)}), "JSON, got datetime.date"),
            (Nested, "recursive annotation Nested"),
            (Annotated[int, range(10)], "Literal.*__post_init__.*range"),
            ("Unknown", "Unknown"),
            (Unresolved, "Unknown"),
            ([int], "int"),
        ]:
            with self.subTest(annotation), self.assertRaisesRegex(TypeError, f"value.*{pattern}"):
                get_field_schema(annotation)

    def test_common_annotations_are_decoded(self):
        identifier = uuid.UUID(int=7)
        for annotation, value, expected in [
            (Unit, "celsius", "celsius"),
            (Units, ["celsius"], ["celsius"]),
            (UserId, 3, 3),
            (pathlib.Path, "a/b", pathlib.Path("a/b")),
            (uuid.UUID, str(identifier), identifier),
            (Sequence[int], [1], [1]),
            (typing.Sequence[None], [None], [None]),
            (tuple[tuple[float, ...], ...], [[1]], ((1.0,),)),
        ]:
            with self.subTest(annotation):
                self.assertEqual(repr(parse_field(annotation, json.dumps(value))), repr(expected))

    def test_alias_has_schema_of_underlying_type(self):
        self.assertEqual(get_field_schema(Unit), {"type": "string", "enum": ["celsius", "fahrenheit"]})
        self.assertEqual(get_field_schema(UserId), {"type": "integer"})

    def test_format_keyword(self):
        for annotation, expected in [(date, "date"), (uuid.UUID, "uuid"), (datetime, None), (pathlib.Path, None)]:
            with self.subTest(annotation):
                self.assertEqual(get_field_schema(annotation).get("format"), expected)

    def test_pattern_keyword(self):
        for annotation, valid_texts, invalid_texts in [
            (Decimal, ["1200.50", "-3", "0.00"], ["$1,200.50", "1,200", "", "1.", "NaN", "5 euros"]),
            (
                datetime,
                ["2027-03-05T09:30", "2027-03-05T09:30:00", "2027-12-31T23:59:59.5Z", "2027-03-05T09:30:00-05:00"],
                ["March 5 at 9:30", "2027-03-05", "2027-13-05T09:30:00", "2027-03-05T24:30:00", "2027-03-05T09:30 AM"],
            ),
        ]:
            pattern = get_field_schema(annotation)["pattern"]
            for text in valid_texts:
                with self.subTest(text):
                    self.assertRegex(text, pattern)
                    self.assertIsInstance(parse_field(annotation, json.dumps(text)), annotation)
            for text in invalid_texts:
                with self.subTest(text):
                    self.assertNotRegex(text, pattern)

    def test_enum_has_one_type_per_branch(self):
        expected = {"anyOf": [{"type": "string", "enum": ["a", "b"]}, {"type": "null", "enum": [None]}]}
        self.assertEqual(get_field_schema(Literal["a", None, "b"]), expected)
        self.assertIsNone(parse_field(Literal["a", None], "null"))

    def test_field_doc_is_description(self):
        cls = make_wrapper_class(Annotated[int, "At least 1."], dataclasses.field(doc="The number of legs."))
        schema = as_format(cls)["json_schema"]["schema"]["properties"]["value"]
        self.assertEqual(schema["description"], "The number of legs.\nAt least 1.")
        self.assertEqual(get_field_schema(int), {"type": "integer"})

    def test_recursive_class_is_rejected(self):
        with self.assertRaisesRegex(TypeError, "Tree.children.*recursive"):
            as_format(Tree)

    def test_top_level_must_be_record_class(self):
        for value in (dict, Item("tea", 2, Size.SMALL)):
            with self.subTest(value), self.assertRaisesRegex(TypeError, "must be a dataclass"):
                as_format(value)

    def test_string_annotation_is_resolved(self):
        self.assertIsNone(parse_field("int | None", "null"))
        self.assertEqual(parse_field("int | None", "1"), 1)

    def test_scalars_are_decoded_exactly(self):
        one_hour_ahead = timezone(timedelta(hours=1))
        for annotation, json_text, expected in [
            (date, '"2027-01-05"', date(2027, 1, 5)),
            (datetime, '"2027-01-05T10:00:00Z"', datetime(2027, 1, 5, 10, tzinfo=UTC)),
            (datetime, '"2027-01-05t10:00:00z"', datetime(2027, 1, 5, 10, tzinfo=UTC)),
            (datetime, '"2027-01-05 10:00:00.5+01:00"', datetime(2027, 1, 5, 10, 0, 0, 500000, one_hour_ahead)),
            (Decimal, '"19.90"', Decimal("19.90")),
            (Decimal, "19.99", Decimal("19.99")),
            (Decimal, "12345678901234567.89", Decimal("12345678901234567.89")),
            (Literal[0.1, 2], "0.1", 0.1),
            (date | str, '"2027-01-05"', date(2027, 1, 5)),
        ]:
            with self.subTest(json_text):
                self.assertEqual(repr(parse_field(annotation, json_text)), repr(expected))

    def test_invalid_scalars_are_rejected(self):
        for annotation, json_text in [
            (date, '"5 Jan"'),
            (date, "20270105"),
            (datetime, '"2027-01-05+05:00"'),
            (Decimal, '"NaN"'),
            (uuid.UUID, '"seven"'),
            (pathlib.Path, "7"),
            (Unit, '"kelvin"'),
            (Decimal, "true"),
            (float, "1e999"),
        ]:
            with self.subTest(json_text), self.assertRaisesRegex(OutputError, "Wrapper.value must match"):
                parse_field(annotation, json_text)

    def test_typed_dict_schema_is_strict(self):
        schema = as_format(Point)["json_schema"]["schema"]
        self.assertEqual(schema["required"], ["x", "near"])
        self.assertEqual(schema["description"], "A position on the map.")

    def test_typed_dict_is_decoded_to_dict(self):
        class Total(TypedDict):
            y: int

        self.assertEqual(parse_value({"x": None, "near": ITEM}, Point), {"near": Item("tea", 2, Size.SMALL)})
        with self.assertRaisesRegex(OutputError, "Total.y is missing"):
            parse_value({}, Total)

    def test_descriptions_are_joined(self):
        schema = get_field_schema(Annotated[date, "When it is due"])
        self.assertRegex(schema["description"], "When it is due\n.*YYYY-MM-DD")

    def test_strings_and_null_are_coerced(self):
        for annotation, json_text, expected in [
            (int, '"3"', 3),
            (list[bool], r'"[true, \"false\"]"', [True, False]),
            (float | None, '"null"', None),
            (int, "null", 5),
            (int | None, "null", None),
            (str, '"3"', "3"),
            (int | str, '"3"', "3"),
            (list[int] | list[str], '["3"]', ["3"]),
        ]:
            with self.subTest(annotation=annotation, json_text=json_text):
                self.assertEqual(parse_field(annotation, json_text, 5), expected)

    def test_other_values_are_not_coerced(self):
        for annotation, json_text in [(int, r'"\"3\""'), (int, '"3.5"'), (str, "3"), (int, "null"), (bool, '"1"')]:
            with self.subTest(json_text), self.assertRaisesRegex(OutputError, "Wrapper.value"):
                parse_field(annotation, json_text)

    def test_cached_schema_cannot_be_modified(self):
        json_schema = as_format(Item)["json_schema"]
        json_schema["strict"] = False
        self.assertRaises(TypeError, json_schema["schema"].clear)
        self.assertRaises(TypeError, json_schema["schema"]["properties"]["name"].clear)
        self.assertTrue(as_format(Item)["json_schema"]["strict"])


@dataclasses.dataclass
class Rename:
    id: int
    title: str = ""


@dataclasses.dataclass
class Show:
    id: int


type OptionalFloat = float | None

# Each scalar annotation, with values that satisfy its schema. Many strings resemble those of another annotation.
SCALAR_SAMPLES = {
    str: ["a", "7", "1e5", "null", "20270102", "2027-01-02 10:00", "0" * 32, "[1]"],
    int: [0, 7, 2**53 + 1],
    float: [0.5, 3, 2.0],
    bool: [True, False],
    None: [None],
    Decimal: ["7", "-19.90"],
    date: ["2027-01-02"],
    datetime: ["2027-01-02T00:00:00", "2027-01-02T10:30:00+01:00"],
    uuid.UUID: [str(uuid.UUID(int=7))],
    pathlib.Path: ["a"],
    Size: ["small"],
    Literal["a", 7, None]: ["a", 7, None],
}


def generate_annotation(rng, depth):
    """Return a random annotation, and a JSON value that satisfies its strict schema."""
    form = rng.choice(["scalar", "scalar", "array", "record", "union"] if depth else ["scalar"])
    if form == "scalar":
        annotation = rng.choice(list(SCALAR_SAMPLES))
        return annotation, rng.choice(SCALAR_SAMPLES[annotation])
    if form == "union":
        return generate_union(rng, depth - 1)
    annotation, value = generate_annotation(rng, depth - 1)
    if form == "array":
        return rng.choice([list[annotation], tuple[annotation, ...]]), [value] * rng.randrange(3)
    if rng.random() < 0.5:
        return dataclasses.make_dataclass("Short", [("a", annotation)]), {"a": value}
    return dataclasses.make_dataclass("Long", [("a", annotation), ("b", str, "")]), {"a": value, "b": "x"}


def generate_union(rng, depth):
    annotations, values = zip(*(generate_annotation(rng, depth) for _ in range(rng.randrange(2, 5))), strict=True)
    return typing.Union[annotations], rng.choice(values)  # noqa: UP007


def encode_typed_value(value):
    """Return the JSON that a decoded value stands for: the only value that satisfies its branch without loss."""
    if dataclasses.is_dataclass(value):
        return {name: encode_typed_value(item) for name, item in vars(value).items()}
    if isinstance(value, (list, tuple)):
        return [encode_typed_value(item) for item in value]
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, (Decimal, uuid.UUID, pathlib.Path)):
        return str(value)
    return value.value if isinstance(value, enum.Enum) else value


class UnionTest(TestCase):
    def test_branch_is_selected_by_its_schema(self):
        for annotation, json_text, expected in [
            (Rename | Show, '{"id": 7}', Show(7)),
            (Show | Rename, '{"id": 7, "title": "a"}', Rename(7, "a")),
            (Rename | Show, r'"{\"id\": 7}"', Show(7)),
            (datetime | date, '"2027-01-02"', date(2027, 1, 2)),
            (date | datetime, '"2027-01-02T00:00:00"', datetime(2027, 1, 2)),
            (date | str, '"20270102"', "20270102"),
            (uuid.UUID | str, f'"{"0" * 32}"', "0" * 32),
            (Decimal | str, '"1_000"', "1_000"),
            (Decimal | str, '"007"', "007"),
            (Decimal | float, "3", 3.0),
            (float | int, "3", 3),
            (float | int, '"3"', 3),
            (float | int, "3.0", 3.0),
            (OptionalFloat | UserId, "3", 3),
            (list[float] | list[int], "[9007199254740993]", [9007199254740993]),
        ]:
            with self.subTest(annotation, json_text=json_text):
                self.assertEqual(repr(parse_field(annotation, json_text)), repr(expected))

    def test_defaults_and_coercions_apply_if_no_schema_is_satisfied(self):
        for annotation, json_text, expected in [
            (Rename | None, '{"id": 7}', Rename(7)),
            (Show | Rename, '{"id": "7", "title": null}', Rename(7)),
            (Decimal | None, "19.90", Decimal("19.90")),
            (datetime | None, '"2027-01-02 10:00"', datetime(2027, 1, 2, 10)),
        ]:
            with self.subTest(annotation, json_text=json_text):
                self.assertEqual(repr(parse_field(annotation, json_text)), repr(expected))

    def test_random_union_loses_nothing(self):
        rng = random.Random(9)
        for _ in range(1000):
            annotation, value = generate_union(rng, depth=2)
            with self.subTest(annotation, value=value):
                encoded = encode_typed_value(parse_field(annotation, json.dumps(value)))
                self.assertEqual(encoded, value)
                self.assertEqual(type(encoded) is bool, type(value) is bool)


# --- Tools


def get_tool_result(function, arguments_json="{}"):
    """Return what the model is told after one call of `function`."""
    call = ToolCall("c1", as_tool(function)["function"]["name"], arguments_json)
    return call_tool(call, [function])["content"]


def serialize_result(result):
    return get_tool_result(lambda: result)


def make_echo_tool(annotation):
    def echo_value(value: annotation):
        return repr(value)

    return echo_value


class ToolTestCase(TestCase):
    def setUp(self):
        self.calls = []

    def add(self, a: int, b: int = 0):
        """Add two numbers."""
        self.calls.append({"a": a, "b": b})
        return a + b


class ToolTest(ToolTestCase):
    def test_definition_comes_from_signature(self):
        properties = {"a": {"type": "integer"}, "b": {"type": "integer"}}
        schema = {"type": "object", "properties": properties, "required": ["a"], "additionalProperties": False}
        declaration = {"name": "add", "description": "Add two numbers.", "parameters": schema}
        self.assertEqual(as_tool(self.add), {"type": "function", "function": declaration})

    def test_unsupported_function_is_rejected(self):
        def add_all(*numbers: int): ...
        async def fetch_page(): ...

        for function, pattern in [(lambda untyped: 0, "untyped"), (add_all, "numbers"), (fetch_page, "async")]:
            with self.subTest(pattern), self.assertRaisesRegex(TypeError, pattern):
                as_tool(function)

    def test_empty_required_list_is_omitted(self):
        def get_time(zone: str = "") -> Unknown: ...  # noqa: F821

        self.assertNotIn("required", as_tool(get_time)["function"]["parameters"])

    def test_nested_default_is_optional(self):
        class Options(TypedDict):
            mode: str
            count: NotRequired[int]

        def apply_edit(orders: list[Order], options: Options): ...

        properties = as_tool(apply_edit)["function"]["parameters"]["properties"]
        self.assertEqual(properties["orders"]["items"]["required"], ["items", "count", "gift"])
        self.assertEqual(properties["options"]["required"], ["mode"])
        self.assertIn("code", as_format(Order)["json_schema"]["schema"]["required"])

    def test_qualifiers_count_in_string_annotations(self):
        base_class = TypedDict("Base", {"a": "int", "b": "NotRequired[int]", "c": "Annotated[NotRequired[int], 'C']"})  # noqa: UP013

        class Filter(base_class, total=False):
            d: "int"  # noqa: UP037
            e: "typing.ReadOnly[typing.Required[int]]"  # noqa: UP037

        function = make_echo_tool(Filter)
        self.assertEqual(as_tool(function)["function"]["parameters"]["properties"]["value"]["required"], ["a", "e"])
        self.assertEqual(get_tool_result(function, '{"value": {"a": 1, "e": 2}}'), "{'a': 1, 'e': 2}")
        self.assertEqual(get_tool_result(function, '{"value": {"a": 1}}'), "Error: value.e is missing")

    def test_field_object_as_default_is_rejected(self):
        class FieldInfo:  # As in pydantic.
            default = 1
            default_factory = None

        def order_items(count: int = dataclasses.field(default=1)): ...

        with self.assertRaisesRegex(TypeError, "order_items.count has a Field object"):
            as_tool(order_items)
        with self.assertRaisesRegex(TypeError, "Wrapper.value has a FieldInfo object"):
            as_format(make_wrapper_class(int, FieldInfo()))

    def test_open_annotations_are_decoded(self):
        for annotation, json_text, expected_schema, expected in [
            (dict[str, Decimal | None], '{"a": null}', None, {"a": None}),
            (dict[str, float], '{"a": 1}', {"type": "object", "additionalProperties": {"type": "number"}}, {"a": 1.0}),
            (dict, '{"a": [1.5, "2", 3]}', {"type": "object", "additionalProperties": {}}, {"a": [1.5, "2", 3]}),
            (typing.Dict, '"{}"', {"type": "object", "additionalProperties": {}}, {}),  # noqa: UP006
            (Any, '"1.5"', {}, "1.5"),
            (list[Any], "[1.5, null]", {"type": "array", "items": {}}, [1.5, None]),
        ]:
            with self.subTest(annotation):
                function = make_echo_tool(annotation)
                self.assertEqual(get_tool_result(function, f'{{"value": {json_text}}}'), repr(expected))
                if expected_schema is not None:
                    self.assertEqual(
                        as_tool(function)["function"]["parameters"]["properties"]["value"], expected_schema
                    )

    def test_invalid_dict_value_is_named(self):
        self.assertIn("value['b'] must match", get_tool_result(make_echo_tool(dict[str, int]), '{"value": {"b": "x"}}'))

    def test_unsupported_parameter_is_named(self):
        for annotation in (dict[int, str], Annotated[int, "A count", range(10)], Annotated[int, range(10)] | None):
            with self.subTest(annotation), self.assertRaisesRegex(TypeError, "echo_value.value"):
                as_tool(make_echo_tool(annotation))

    def test_function_is_not_cached(self):
        function = make_echo_tool(int)
        reference = weakref.ref(function)
        run_tools(OfflineClient({"tool_calls": [make_call("echo_value", '{"value": 1}')]}, "Done"), PARAMS, [function])
        function.__doc__ = "Changed."
        self.assertEqual(as_tool(function)["function"]["description"], "Changed.")
        del function
        self.assertIsNone(reference())

    def test_partial_arguments_are_hidden_from_model(self):
        def read_file(store: Unknown, name: str, root: set):  # noqa: F821
            """Read a file."""
            return f"{store} {root}/{name}"

        def wrap_function(function):
            return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

        named_partial = functools.update_wrapper(functools.partial(read_file, "db", root="safe"), read_file)
        for name, function in {
            "plain": functools.partial(read_file, "db", root="safe"),
            "named": named_partial,
            "nested": functools.partial(functools.partial(wrap_function(read_file), "db"), root="safe"),
            "decorated": wrap_function(named_partial),
        }.items():
            with self.subTest(name):
                declaration = as_tool(function)["function"]
                self.assertEqual(declaration["name"], "read_file")
                self.assertEqual(declaration["description"], "Read a file.")
                self.assertEqual(list(declaration["parameters"]["properties"]), ["name"])
                self.assertEqual(get_tool_result(function, '{"name": "a"}'), "db safe/a")
                self.assertIn("root is not", get_tool_result(function, '{"name": "a", "root": "/"}'))

    def test_large_fraction_is_not_integer(self):
        self.assertIn("a must match", get_tool_result(self.add, '{"a": 9007199254740992.5}'))
        self.assertEqual(self.calls, [])

    def test_decimal_argument_keeps_digits(self):
        def record_payment(amount: Decimal, day: date):
            return {day: amount}

        result = get_tool_result(record_payment, '{"amount": 19.90, "day": "2027-01-05"}')
        self.assertEqual(result, '{"2027-01-05": "19.90"}')

    def test_dataclass_argument_and_result(self):
        def resize_item(item: Item):
            return {"item": copy.replace(item, size=Size.LARGE), "path": pathlib.PurePosixPath("/é")}

        result = get_tool_result(resize_item, json.dumps({"item": ITEM}))
        self.assertEqual(json.loads(result), {"item": ITEM | {"size": "large"}, "path": "/é"})

    def test_result_is_serialized_without_loss(self):
        for result, expected in [
            ([None, True, 1, 0.5, ("a",), {"b"}], [None, True, 1, 0.5, ["a"], ["b"]]),
            ({Size.SMALL: enum.Enum("Day", {"FIRST": date(2027, 1, 1)}).FIRST}, {"small": "2027-01-01"}),
            (
                [datetime(2027, 1, 5, 10), datetime.min.time(), timedelta(hours=1)],
                ["2027-01-05 10:00:00", "00:00:00", "1:00:00"],
            ),
            ([Decimal("1.10"), Fraction(1, 3)], ["1.10", "1/3"]),
            (uuid.UUID(int=7), "00000000-0000-0000-0000-000000000007"),
            ({"type": "file", "file": "a.txt"}, {"type": "file", "file": "a.txt"}),
            ({"file": {"file_data": "a"}}, {"file": {"file_data": "a"}}),
            ({"type": "hat", "image_url": {"url": "a"}}, {"type": "hat", "image_url": {"url": "a"}}),
        ]:
            with self.subTest(result):
                self.assertEqual(json.loads(serialize_result(result)), expected)

    def test_other_result_type_is_named(self):
        connection = self.enterContext(contextlib.closing(sqlite3.connect(":memory:")))
        connection.row_factory = sqlite3.Row
        for result, type_name in [
            (connection.execute("select 1").fetchall(), "Row"),
            (Item("tea", 1j, Size.SMALL), "complex"),
            ({object(): 1}, "object"),
            ({1: "a", "1": "b"}, "dict"),
            (Item, "type"),
        ]:
            with self.subTest(type_name), self.assertRaisesRegex(TypeError, f"of type {type_name} "):
                serialize_result(result)

    def test_generator_result_is_list(self):
        self.assertEqual(serialize_result(number for number in (1, 2)), "[1, 2]")

    def test_text_attachment_result_is_text(self):
        self.assertEqual(serialize_result(attach(b"notes", "text/plain")), "notes")

    def test_binary_or_async_result_is_rejected(self):
        coroutine = asyncio.sleep(0)
        self.addCleanup(coroutine.close)
        media_parts = [attach(b"x", media_type) for media_type in ("image/png", "audio/wav", "application/pdf")]
        for result in (b"x", {"a": [b"x"]}, coroutine, media_parts, *media_parts):
            with self.subTest(result), self.assertRaisesRegex(TypeError, "tool result"):
                serialize_result(result)


class ToolLoopTest(ToolTestCase):
    def test_invalid_loop_arguments_are_rejected(self):
        with self.assertRaisesRegex(TypeError, "a list"):
            run_tools(self.client, PARAMS, self.add)
        with self.assertRaisesRegex(ValueError, "duplicate tool name 'add'"):
            run_tools(self.client, PARAMS, [self.add, self.add])
        with self.assertRaisesRegex(ValueError, "max_rounds"):
            run_tools(self.client, PARAMS, [self.add], max_rounds=0)
        with self.assertRaisesRegex(TypeError, "catch must be a tuple"):
            run_tools(self.client, PARAMS, [self.add], catch=[KeyError])
        for max_rounds in ("3", 1.5, True):
            with self.subTest(max_rounds), self.assertRaisesRegex(TypeError, "max_rounds must be an integer"):
                run_tools(self.client, PARAMS, [self.add], max_rounds=max_rounds)

    def test_tool_choice_forces_only_first_round(self):
        texts = []
        for on_text, expected_stream in [(None, None), (texts.append, True)]:
            with self.subTest(stream=expected_stream):
                self.server.steps = [
                    functools.partial(send_message, message={"content": None, "tool_calls": [make_call()]})
                ]
                reply, params = run_tools(self.client, PARAMS.tool_choice("required"), [self.add], on_text=on_text)
                first, second = self.server.requests[-2:]
                self.assertEqual(first.body["tool_choice"], "required")
                self.assertNotIn("tool_choice", second.body)
                self.assertEqual(first.body["tools"], [as_tool(self.add)])
                self.assertEqual(first.body.get("stream"), expected_stream)
                self.assertEqual(params.history[2:], [Message.tool("c1", "3"), reply.message])
        self.assertEqual(texts, ["3"])

    def test_allowed_tools_restriction_is_kept(self):
        tool_choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": []}}
        for params in (PARAMS.tool_choice(tool_choice), PARAMS.extra_body({"tool_choice": tool_choice})):
            with self.subTest(params):
                client = OfflineClient({"tool_calls": [make_call()]}, "Done")
                run_tools(client, params, [self.add])
                self.assertEqual(client.requests[1]["tool_choice"]["allowed_tools"], {"mode": "auto", "tools": []})

    def test_other_tool_types_are_kept(self):
        other_tools = [{"type": "web_search"}]
        for params in (PARAMS.tools(other_tools), PARAMS.extra_body({"tools": other_tools})):
            with self.subTest(params):
                client = OfflineClient("Done")
                run_tools(client, params, [self.add])
                self.assertEqual(client.requests[0]["tools"], [*other_tools, as_tool(self.add)])

    def test_removed_function_is_not_offered(self):
        client = OfflineClient("a", "b", "c")
        _, params = run_tools(client, PARAMS, [self.add, make_echo_tool(int)])
        run_tools(client, params, [self.add])
        run_tools(client, params, [])
        self.assertEqual(client.requests[1]["tools"], [as_tool(self.add)])
        self.assertNotIn("tools", client.requests[2])

    def test_skipped_calls_get_not_run_result(self):
        call_message = {"role": "assistant", "tool_calls": [make_call(), make_call(id="c2")]}
        round_messages = [call_message, Message.tool("c1", "3"), Message.user("Stop.")]
        client = OfflineClient("Stopped.")
        run_tools(client, PARAMS.append(*round_messages, *round_messages), [self.add])
        expected = [
            call_message,
            Message.tool("c1", "3"),
            Message.tool("c2", "Error: this call was not run"),
            Message.user("Stop."),
        ]
        self.assertEqual(client.requests[0]["messages"][1:], expected * 2)
        self.assertEqual(self.calls, [])

    def test_function_with_unserializable_result_runs_once(self):
        def charge_card():
            self.calls.append("charge")
            return b"%PDF"

        client = OfflineClient({"tool_calls": [make_call("charge_card", "{}")]}, "Done")
        with self.assertRaisesRegex(TypeError, "bytes") as caught:
            run_tools(client, PARAMS, [charge_card], catch=(Exception,))
        run_tools(client, caught.exception.params, [charge_card])
        self.assertEqual(self.calls, ["charge"])
        self.assertIn("the function ran", client.requests[1]["messages"][-1]["content"])

    def test_tool_finish_reason_without_call_is_not_appended(self):
        for reason in ("tool_calls", "TOOL_CALL", "tool_use"):
            with self.subTest(reason):
                self.server.steps = [make_completion("Let me look that up.", reason, tool_calls=[])]
                with self.assertRaisesRegex(OutputError, reason) as caught:
                    run_tools(self.client, PARAMS, [self.add])
                self.assertEqual(caught.exception.params.history, PARAMS.history)

    def test_invalid_call_becomes_result(self):
        for call, expected in [
            (make_call("exec"), "no tool named 'exec'"),
            (make_call(arguments="{"), "JSON"),
            (make_call(arguments='{"a": true}'), "a must match"),
            (make_call(arguments='{"a": 1, "c": 1}'), "c is not a known field"),
        ]:
            with self.subTest(expected):
                _, params = run_tools(OfflineClient({"tool_calls": [call]}, "Sorry"), PARAMS, [self.add])
                self.assertIn(expected, params.history[2]["content"])
                self.assertEqual(self.calls, [])

    def test_pending_calls_need_unique_ids(self):
        for calls in ([make_call(), make_call()], [make_call(id="")], [make_call(id=7)]):
            with self.subTest(calls), self.assertRaisesRegex(TypeError, "unique id"):
                run_tools(self.client, PARAMS.append({"role": "assistant", "tool_calls": calls}), [self.add])
        self.assertEqual(self.calls, [])
        self.assertEqual(self.server.requests, [])

    def test_max_rounds(self):
        self.server.default_step = make_completion(None, tool_calls=[make_call()])
        with self.assertRaisesRegex(OutputError, "max_rounds") as caught:
            run_tools(self.client, PARAMS, [self.add], max_rounds=3)
        error = copy_by_pickle(caught.exception)
        self.assertEqual(len(self.server.requests), 3)
        self.assertEqual(len(error.params.history), 7)
        self.assertEqual(error.partial.tool_calls[0].name, "add")

    def test_exception_keeps_its_own_params_attribute(self):
        def run_query():
            error = LookupError("no row")
            error.params = [7]
            raise error

        with self.assertRaisesRegex(LookupError, "no row") as caught:
            run_tools(OfflineClient({"tool_calls": [make_call("run_query", "")]}), PARAMS, [run_query])
        self.assertEqual(caught.exception.params, [7])

    def test_nested_loop_error_has_outer_conversation(self):
        def run_subagent():
            run_tools(OfflineClient(KeyError("inner")), ChatParameters("inner", PARAMS.history), [])

        with self.assertRaises(KeyError) as caught:
            run_tools(OfflineClient({"tool_calls": [make_call("run_subagent", "{}")]}), PARAMS, [run_subagent])
        self.assertEqual(caught.exception.params.build().model, "m")

    def test_resuming_does_not_repeat_finished_calls(self):
        def calculate_ratio():
            return 1 / divisors.pop()

        divisors = [1, 0]
        functions = [self.add, calculate_ratio]
        calls = [make_call(), make_call("calculate_ratio", "{}", "c2")]
        client = OfflineClient({"tool_calls": calls}, TransportError("down"), "Done")
        with self.assertRaises(ZeroDivisionError) as first:
            run_tools(client, PARAMS, functions)
        with self.assertRaisesRegex(TransportError, "down") as second:
            run_tools(client, first.exception.params, functions)
        reply, params = run_tools(client, second.exception.params, functions)
        self.assertEqual(reply.text, "Done")
        self.assertEqual(self.calls, [{"a": 1, "b": 2}])
        self.assertEqual(divisors, [])
        self.assertEqual(len(params.history), 5)
        self.assertEqual(len(client.requests[-1]["tools"]), 2)

    def test_truncated_call_never_runs_even_after_saving(self):
        def delete_logs(days: int = 0, invalid_json: str = ""):
            self.calls.append(days)

        for arguments in ('{"days": 3', "", "{}"):
            with self.subTest(arguments):
                reply = parse_document(
                    make_completion(None, "length", tool_calls=[make_call("delete_logs", arguments)])
                )
                self.assertIn("not a complete JSON object", call_tool(reply.tool_calls[0], [delete_logs])["content"])
                loaded = ChatParameters.from_json(PARAMS.append(reply.message).to_json())
                reply, _ = run_tools(self.client, loaded, [delete_logs])
                self.assertIn("not a complete JSON object", reply.text)
                self.assertEqual(self.calls, [])

    def test_empty_truncated_completion_is_not_appended(self):
        self.server.steps = [
            make_completion(None, tool_calls=[make_call()]),
            make_completion("\n", "length", reasoning="Hm"),
        ]
        with self.assertRaisesRegex(OutputError, "'length'") as caught:
            run_tools(self.client, PARAMS, [self.add])
        self.assertEqual(caught.exception.params.history[-1], Message.tool("c1", "3"))
        self.assertEqual(caught.exception.partial.reasoning, "Hm")

    def test_reasoning_alone_is_not_an_answer(self):
        for fields, params in itertools.product(
            [{"reasoning_content": "I should call add."}, {"thinking_blocks": [SIGNED_BLOCK]}],
            [PARAMS, PARAMS.response_format({"type": "json_object"})],
        ):
            with self.subTest(fields, params=params):
                with self.assertRaisesRegex(OutputError, "no tool call or final text") as caught:
                    run_tools(OfflineClient({"content": " ", **fields}, "{}"), params, [self.add])
                self.assertEqual(caught.exception.params.history, PARAMS.history)

    def test_refusal_with_reasoning_ends_loop(self):
        reply, _ = run_tools(OfflineClient({"refusal": "No.", "reasoning": "Hm"}), PARAMS, [self.add])
        self.assertEqual(reply.refusal, "No.")

    def test_json_format_is_sent_only_after_last_call(self):
        response_format = as_format(Show)
        for params in (
            PARAMS.response_format(response_format),
            PARAMS.extra_body({"response_format": response_format}),
        ):
            with self.subTest(params):
                client = OfflineClient({"content": "Adding.", "tool_calls": [make_call()]}, "It is 3.", '{"id":3}')
                texts = []
                replies = []
                reply, params = run_tools(
                    client, params, [self.add], max_rounds=2, on_text=texts.append, on_reply=replies.append
                )
                self.assertEqual(parse(reply, Show), Show(3))
                self.assertNotIn("response_format", client.requests[0])
                self.assertEqual(client.requests[2], client.requests[1] | {"response_format": response_format})
                self.assertEqual(texts, ['{"id":3}'])
                self.assertEqual([reply.text for reply in replies], ["Adding.", "It is 3.", '{"id":3}'])
                self.assertEqual([message["content"] for message in params.history], ["Hi", "Adding.", "3", '{"id":3}'])
                self.assertEqual(params.build().to_dict()["response_format"], response_format)

    def test_call_in_formatted_request_continues_loop(self):
        client = OfflineClient("Hm.", {"tool_calls": [make_call()]}, "It is 3.", "3")
        reply, _ = run_tools(client, PARAMS.response_format({"type": "json_object"}), [self.add])
        self.assertEqual(reply.json(), 3)
        self.assertEqual(["response_format" in request for request in client.requests], [False, True, False, True])

    def test_other_formats_need_no_further_request(self):
        for format_type, functions in [("text", [self.add]), ("json_object", [])]:
            with self.subTest(format_type):
                client = OfflineClient("3")
                run_tools(client, PARAMS.response_format({"type": format_type}), functions)
                self.assertEqual(client.requests[0]["response_format"], {"type": format_type})

    def test_generated_name_is_sanitized(self):
        for name, expected in [("functions.add", "functions_add"), ("é" * 70, "_" * 64), ("", "_")]:
            message = {"role": "assistant", "tool_calls": [make_call(name)]}
            for client, params in [(OfflineClient(message, "a"), PARAMS), (OfflineClient("a"), PARAMS.append(message))]:
                with self.subTest(name, params=params):
                    run_tools(client, params, [self.add])
                    _, call_message, result_message = client.requests[-1]["messages"]
                    self.assertEqual(call_message["tool_calls"], [make_call(expected)])
                    self.assertIn(f"no tool named '{expected}'", result_message["content"])

    def test_sanitized_name_is_reported_and_looked_up(self):
        client = OfflineClient({"tool_calls": [make_call("<lambda>", "{}")]}, "a")
        replies = []
        _, params = run_tools(client, PARAMS, [lambda: 7], on_reply=replies.append)
        self.assertEqual(replies[0].tool_calls[0].name, "_lambda_")
        self.assertEqual(params.history[2], Message.tool("c1", "7"))

    def test_function_whose_iterator_raises_runs_once(self):
        def charge_card():
            self.calls.append("charge")
            return map(int, ["1", "x"])

        message = {"tool_calls": [make_call("charge_card", "{}")]}
        with self.assertRaises(ValueError) as caught:
            run_tools(OfflineClient(message), PARAMS, [charge_card])
        run_tools(OfflineClient("Done"), caught.exception.params, [charge_card])
        self.assertEqual(self.calls, ["charge"])
        _, params = run_tools(OfflineClient(message, "Done"), PARAMS, [charge_card], catch=(ValueError,))
        self.assertStartsWith(params.history[2]["content"], "Error: ValueError")

    def test_on_reply_precedes_calls(self):
        client = OfflineClient({"tool_calls": [make_call()]}, "Done")
        run_tools(client, PARAMS, [self.add], on_reply=lambda reply: self.calls.append(reply.finish_reason))
        self.assertEqual(self.calls, ["tool_calls", {"a": 1, "b": 2}, "stop"])

    def test_only_caught_exceptions_become_result(self):
        def find_row():
            raise KeyError("no row")

        self.server.steps = [make_completion(None, tool_calls=[make_call("find_row", "")])] * 2
        with self.assertRaisesRegex(KeyError, "no row"):
            run_tools(self.client, PARAMS, [find_row], catch=(OSError,))
        reply, _ = run_tools(self.client, PARAMS, [find_row], catch=(LookupError,))
        self.assertEqual(reply.text, "Error: KeyError: 'no row'")


# --- Command line


class CommandTestCase(TestCase):
    def setUp(self):
        self.set_environment(OPENAI_BASE_URL=self.server.url, OPENAI_MODEL="m")

    def run_main(self, *args, stdin=b""):
        stdout = io.StringIO()
        stderr = io.StringIO()
        with mock.patch.multiple(sys, stdin=io.TextIOWrapper(io.BytesIO(stdin)), stdout=stdout, stderr=stderr):
            status = chatreq.main(list(args))
        return subprocess.CompletedProcess(args, status, stdout.getvalue(), stderr.getvalue())

    def assert_notice(self, process, expected_status, expected_stdout, expected_notice):
        self.assertIn(expected_notice, process.stderr)
        self.assertEqual(process.stderr.count("\n"), 1)
        self.assertEqual(process.stdout, expected_stdout)
        self.assertEqual(process.returncode, expected_status)


class CommandLineTest(CommandTestCase):
    def test_piped_text_is_appended_to_prompt(self):
        self.assert_output(self.run_main("Sum", "up", stdin="\ufeffé\r\nb\r\n".encode()), "Sum up\n\né\nb\n")
        self.assertTrue(self.server.requests[0].body["stream"])

    def test_dry_run_prints_body_without_sending(self):
        path = self.write_file("a.txt", b"notes")
        options = ["-o", "seed=1", "-o", "stop=a=b", "-o", "top_k=[2]", "-s", "Be brief", "-a", str(path)]
        process = self.run_main("Hi", *options, "--dry-run", "you")
        messages = [Message.system("Be brief"), Message.user("Hi you", attach(path))]
        expected = {"model": "m", "messages": messages, "seed": 1, "stop": "a=b", "top_k": [2], "stream": True}
        self.assertEqual(json.loads(process.stdout), expected)
        self.assertEqual(self.server.requests, [])

    def test_json_prints_complete_response(self):
        self.server.steps = [FULL_COMPLETION]
        self.assertEqual(json.loads(self.run_main("--json", "Hi").stdout), FULL_COMPLETION)

    def test_option_can_disable_streaming(self):
        self.assert_output(self.run_main("-o", "stream=false", "Hi"), "Hi\n")
        self.assertIs(self.server.requests[0].body["stream"], False)

    def test_usage_error_exits_with_2(self):
        for args, stdin, notice in [
            ([], b"", "prompt"),
            (["-o", "model=null", "Hi"], b"", "-m"),
            (["--timeout", "0", "Hi"], b"", "timeout"),
            (["--timeout", "soon", "Hi"], b"", "soon"),
            (["--unknown"], b"", "--unknown"),
            (["-o", "seed", "Hi"], b"", "FIELD=VALUE"),
            (["-o", "top_p=7", "Hi"], b"", "top_p"),
            (["-o", "max_token=3", "Hi"], b"", "did you mean max_tokens?"),
            (["-o", "SEED=null", "Hi"], b"", "-o extra_body="),
            (["-o", "logprobs=True", "Hi"], b"", "JSON, such as true"),
            (["-a", "missing.png"], b"", "missing.png"),
            (["Hi"], b"\xe9", "UTF-8"),
        ]:
            with self.subTest(args):
                self.assert_notice(self.run_main(*args, stdin=stdin), 2, "", notice)

    def test_exit_status_and_notice_for_response(self):
        token_limit = ["-o", "max_tokens=1"]
        for options, step, status, stdout, notice in [
            (["--timeout", "0.1"], send_and_stall(), 1, "", "timed out"),
            ([], encode_response({"error": "two\nlines"}, 400), 1, "", "two lines"),
            ([], make_completion(None, refusal="No."), 1, "", "No."),
            ([], send_and_close(encode_stream_start(make_chunk("Par"))), 1, "Par\n", "connection closed"),
            ([], make_completion("Par", "length"), 1, "Par\n", "truncated"),
            (token_limit, make_completion("Par", "length"), 0, "Par\n", "truncated"),
            (token_limit, make_completion("Par", "abort"), 1, "Par\n", "abort"),
            (token_limit, make_completion("", "length"), 1, "", "truncated"),
            ([], make_completion("", reasoning_content="Hm"), 1, "", "no text"),
            ([], make_completion("\n"), 1, "\n", "no text"),
            ([], make_completion(None, tool_calls=[make_call()]), 0, "", "--json"),
            ([], make_completion("a", tool_calls=[make_call()]), 0, "a\n", "--json"),
            ([], make_completion("a", function_call={"name": "f"}), 0, "a\n", "--json"),
            ([], make_completion("a", images=[{"type": "image_url"}]), 0, "a\n", "--json"),
        ]:
            with self.subTest(options=options, step=step):
                self.server.steps = [step]
                self.assert_notice(self.run_main(*options, "Hi"), status, stdout, notice)

    def test_offline_needs_no_model(self):
        self.assert_output(run_python("-I", MODULE_PATH, "--offline", "Hi", OPENAI_MODEL=""), "(offline echo) Hi\n")
        self.assertEqual(self.server.requests, [])

    def test_verbose_logs_request_and_events(self):
        process = run_python("-I", MODULE_PATH, "-v", "Hi")
        self.assertRegex(
            process.stderr, r'^> POST .*"content":"Hi".*\n< HTTP 200\n(< data: \{.*\n)+< data: \[DONE\]\n$'
        )

    def test_redirected_output_is_utf8(self):
        self.server.steps = [make_completion("é日\ud800")]
        self.assert_output(run_python(MODULE_PATH, "Hi", PYTHONIOENCODING="cp1252"), "é日\\ud800\n")

    def test_partly_read_stdin_file_is_not_consumed(self):
        path = self.write_file("lines", b"one\ntwo\n")
        for offset, expected_prompt, expected_offset, has_notice in [
            (0, "Hi\n\none\ntwo", 8, False),
            (4, "Hi", 4, True),
            (8, "Hi", 8, False),
        ]:
            with self.subTest(offset), open(path, "rb", buffering=0) as stdin:
                stdin.seek(offset)
                _, stderr = self.start_python(MODULE_PATH, "Hi", stdin=stdin).communicate()
                self.assertEqual(self.server.requests[-1].body["messages"][0]["content"], expected_prompt)
                self.assertEqual(stdin.tell(), expected_offset)
                self.assertEqual(b"cat | chatreq" in stderr, has_notice)

    def test_windows_ctrl_d_ends_chat(self):
        for lines in (["\x04"], ['"""', "a", "\x04"]):
            with self.subTest(lines), mock.patch("builtins.input", side_effect=lines):
                self.assertRaises(EOFError, chatreq._read_typed_prompt)

    def test_idle_stdin_prints_notice(self):
        code = "import chatreq; chatreq._STDIN_NOTICE_DELAY = 0.01; chatreq.main(['Hi'])"
        process = self.start_python("-c", code, stdin=subprocess.PIPE, cwd=MODULE_PATH.parent)
        self.assertIn(b"waiting for standard input", process.stderr.readline())
        stdout, _ = process.communicate(b"late")
        self.assertEqual(stdout.split(), [b"Hi", b"late"])

    @unittest.skipIf(os.name == "nt", "requires signals")
    def test_ctrl_c_keeps_printed_text(self):
        self.server.steps = [send_and_stall(encode_stream_start(make_chunk("Par")))]
        process = self.start_python("-I", MODULE_PATH, "Hi")
        self.assertEqual(process.stdout.read(3), b"Par")
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.stdout.read(), b"\n")
        self.assertEqual(process.stderr.read(), b"chatreq: interrupted\n")
        self.assertEqual(process.wait(), 130)

    def test_closed_pipe_prints_no_error(self):
        self.server.steps = [send_and_stall(CHUNKED_HEADERS, encode_http_chunk(encode_events(make_chunk("line\n"))))]
        process = self.start_python("-I", MODULE_PATH, "Hi")
        process.stdout.readline()
        process.stdout.close()
        self.assertEqual(process.stderr.read(), b"")
        self.assertEqual(process.wait(), 0)


class ConversationFileTest(CommandTestCase):
    def setUp(self):
        super().setUp()
        self.path = self.create_directory() / "chat.json"

    def run_turn(self, *args):
        return self.run_main("-c", str(self.path), *args)

    def test_model_and_fields_are_saved(self):
        self.run_turn("-m", "saved", "-o", "seed=1", "-o", "top_k=2", "-s", "Old", "a")
        self.run_turn("-s", "New", "-o", "min_p=0", "b")
        self.run_turn("--dry-run", "c")
        expected = ChatParameters("saved", [Message.system("New")]).seed(1).extra_body({"top_k": 2, "min_p": 0})
        for text in "ab":
            expected = expected.append(Message.user(text), Message.assistant(text))
        self.assertEqual(ChatParameters.from_json(self.path.read_bytes()), expected)
        self.assertEqual(os.listdir(self.path.parent), ["chat.json"])

    def test_null_unsets_saved_field(self):
        self.run_turn("-o", "seed=1", "-o", "top_k=2", "-o", 'extra_body={"max_token": 3, "min_p": null}', "a")
        self.run_turn("-o", "seed=null", "-o", "top_k=null", "-o", "max_token=null", "b")
        self.assertEqual(self.server.requests[1].body.keys(), {"model", "messages", "stream", "min_p"})
        self.assertEqual(ChatParameters.from_json(self.path.read_bytes()).build().extra_body, {"min_p": None})

    def test_turn_is_saved_after_pipe_is_closed(self):
        self.server.default_step = encode_stream(*[make_chunk("line\n" * 200)] * 300, make_chunk("", "stop"))
        for options in ([], ["--json"]):
            with self.subTest(options):
                self.path.unlink(missing_ok=True)
                process = self.start_python(MODULE_PATH, "-c", self.path, *options, "Hi")
                process.stdout.readline()
                process.stdout.close()
                self.assertEqual(process.stderr.read(), b"")
                self.assertEqual(process.wait(), 0)
                saved_message = ChatParameters.from_json(self.path.read_bytes()).history[-1]
                self.assertEqual(len(saved_message["content"]), 300_000)

    def test_offline_placeholder_model_is_not_saved(self):
        with mock.patch.dict(os.environ, OPENAI_MODEL=""):
            self.run_turn("--offline", "a")
        self.run_turn("b")
        [request] = self.server.requests
        self.assertEqual(request.body["model"], "m")
        self.assertEqual(len(request.body["messages"]), 3)

    def test_failed_turn_leaves_file_unchanged(self):
        self.run_turn("a")
        content = self.path.read_bytes()
        for step in [
            encode_response({}, 400),
            make_completion("Par", "abort"),
            make_completion(None, refusal="No."),
            make_completion("", reasoning="Hm"),
            send_and_close(CHUNKED_HEADERS),
        ]:
            with self.subTest(step):
                self.server.steps = [step]
                self.assertEqual(self.run_turn("b").returncode, 1)
                self.assertEqual(self.path.read_bytes(), content)

    def test_concurrent_change_is_not_overwritten(self):
        def write_file_and_echo(handler):
            self.path.write_text("other")
            send_echo(handler)

        self.server.steps = [write_file_and_echo]
        self.assert_notice(self.run_turn("a"), 1, "a\n", "changed by another process")
        self.assertEqual(self.path.read_text(), "other")
        self.assertEqual(os.listdir(self.path.parent), ["chat.json"])

    def test_stale_lock_is_reported_before_request(self):
        self.path.with_name("chat.json.lock").touch()
        self.assert_notice(self.run_turn("a"), 1, "", "chat.json.lock exists")
        self.assertEqual(self.server.requests, [])

    def test_held_lock_prevents_saving(self):
        def lock_and_echo(handler):
            lock_path.write_text("other")
            send_echo(handler)

        lock_path = self.path.with_name("chat.json.lock")
        self.server.steps = [lock_and_echo]
        self.assert_notice(self.run_turn("a"), 1, "a\n", "chat.json.lock")
        self.assertEqual(lock_path.read_text(), "other")
        self.assertFalse(self.path.exists())

    def test_failed_sync_leaves_file_unchanged(self):
        self.run_turn("a")
        content = self.path.read_bytes()
        with mock.patch("os.fsync", side_effect=OSError("disk full")):
            self.assert_notice(self.run_turn("b"), 1, "b\n", "disk full")
        self.assertEqual(self.path.read_bytes(), content)
        self.assertEqual(os.listdir(self.path.parent), ["chat.json"])

    def test_concurrent_commands_save_exactly_one_turn(self):
        def wait_and_echo(handler):
            barrier.wait(20)
            send_echo(handler)

        barrier = threading.Barrier(2)
        self.server.default_step = wait_and_echo
        self.path.write_text(PARAMS.append(Message.assistant("x" * 3_000_000)).to_json())
        processes = [self.start_python(MODULE_PATH, "-c", self.path, "a") for _ in range(2)]
        self.assertEqual(sorted(process.wait(30) for process in processes), [0, 1])
        self.assertEqual(len(ChatParameters.from_json(self.path.read_bytes()).history), 4)

    def test_file_without_conversation_is_rejected(self):
        for text in ("notes", "[]", '{"model": "resnet"}', '{"messages": ["a"]}', PARAMS.to_json()[:-1]):
            with self.subTest(text):
                self.path.write_text(text)
                self.assert_notice(self.run_turn("a"), 2, "", "no conversation")
                self.assertEqual(self.path.read_text(), text)
                self.assertEqual(self.server.requests, [])

    def test_unwritable_path_is_rejected(self):
        for path in (self.path.parent, self.path.parent / "missing" / "chat.json"):
            with self.subTest(path):
                self.assert_notice(self.run_main("-c", str(path), "a"), 2, "", "regular file")
                self.assertEqual(self.server.requests, [])

    def test_unwritable_directory_is_reported_before_request(self):
        self.path.write_text(PARAMS.to_json())
        with mock.patch("os.access", return_value=False):
            self.assert_notice(self.run_turn("a"), 2, "", "writable directory")
        self.assertEqual(self.server.requests, [])

    def test_skipped_call_gets_result(self):
        self.server.steps = [make_completion(None, tool_calls=[make_call()])]
        self.run_turn("a")
        self.run_turn("b")
        roles = [message["role"] for message in self.server.requests[-1].body["messages"]]
        self.assertEqual(roles, ["user", "assistant", "tool", "user"])

    @unittest.skipIf(os.name == "nt", "requires Unix permissions")
    def test_new_file_has_mode_600(self):
        self.run_turn("a")
        self.assertEqual(stat.S_IMODE(self.path.stat().st_mode), 0o600)

    @unittest.skipIf(os.name == "nt", "requires Unix permissions")
    def test_existing_file_keeps_mode_and_symlink(self):
        self.run_turn("a")
        self.path.chmod(0o640)
        link = self.path.with_name("link")
        link.symlink_to(self.path)
        self.run_main("-c", str(link), "b")
        self.assertTrue(link.is_symlink())
        self.assertEqual(stat.S_IMODE(self.path.stat().st_mode), 0o640)
        self.assertEqual(len(json.loads(self.path.read_text())["messages"]), 4)


@unittest.skipUnless(hasattr(os, "openpty"), "requires pseudo-terminals")
class TerminalTest(CommandTestCase):
    def start_in_terminal(self, *args, terminal_type="dumb", **options):
        self.controller_fd, terminal_fd = os.openpty()
        self.addCleanup(os.close, self.controller_fd)
        self.set_environment(TERM=terminal_type)
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal_fd)
        self.process = self.start_python(MODULE_PATH, *args, **streams | options)
        self.addCleanup(self.process.kill)
        os.close(terminal_fd)

    def send_keys(self, keys, until):
        """Type `keys`, and wait until the new output matches the regex `until`."""
        os.write(self.controller_fd, keys)
        output = b""
        while not re.search(until, output):
            readable_fds, _, _ = select.select([self.controller_fd], [], [], 20)
            self.assertTrue(readable_fds, output)
            output += os.read(self.controller_fd, 9999)

    def test_chat_loses_only_failed_turns(self):
        path = self.create_directory() / "chat.json"
        self.server.steps = [
            make_completion("One."),
            encode_response({"error": "no"}, 400),
            send_and_stall(encode_stream_start(make_chunk("Par"))),
        ]
        self.start_in_terminal("-c", path)
        self.send_keys(b"", until=b"> ")
        self.send_keys(b"a\n", until=rb"One\.\s+> ")
        self.send_keys(b" \n", until=b"> ")
        self.send_keys(b"b\n", until=rb"HTTP 400.*\s+> ")
        self.send_keys(b"c\n", until=b"Par")
        self.process.send_signal(signal.SIGINT)
        self.send_keys(b"", until=rb"interrupted\s+> ")
        self.send_keys(b"d\n", until=rb"d\s+d\s+> ")
        self.send_keys(b"\4", until=b"")
        self.assertEqual(self.process.wait(20), 0)
        contents = [message["content"] for message in json.loads(path.read_text())["messages"]]
        self.assertEqual(contents, ["a", "One.", "d", "d"])

    def test_chat_exits_with_1_if_turn_cannot_be_saved(self):
        path = self.create_directory() / "chat.json"
        self.start_in_terminal("-c", path)
        self.send_keys(b"", until=b"> ")
        path.write_text("other")
        self.send_keys(b"a\n", until=b"changed by another process")
        self.assertEqual(self.process.wait(20), 1)

    def test_chat_accepts_lines_between_triple_quotes(self):
        self.server.steps = [make_completion("Done.")]
        self.start_in_terminal()
        self.send_keys(b"", until=rb'""".*Ctrl-D.*\s+> ')
        self.send_keys(b'"""\n  def f():\n\n    """\n""" \n', until=rb"Done\.")
        [request] = self.server.requests
        self.assertEqual(request.body["messages"], [Message.user('  def f():\n\n    """')])

    def test_paste_is_one_prompt(self):
        if run_python("-c", "import readline; print(readline.backend)").stdout != "readline\n":
            self.skipTest("requires GNU readline")
        self.server.steps = [make_completion("Done.")]
        self.start_in_terminal(terminal_type="xterm")
        self.send_keys(b"", until=rb"(?s)\x1b\[\?2004h.*> ")  # This sequence enables bracketed paste.
        self.send_keys(b"\x1b[200~  if a:\r\tb\r\x1b[201~\r", until=rb"Done\.")
        [request] = self.server.requests
        self.assertEqual(request.body["messages"], [Message.user("  if a:\n\tb")])

    def test_reasoning_and_retries_are_shown_only_on_terminal(self):
        stream = encode_stream(make_chunk(reasoning="Hm"), make_chunk("Yes", "stop"))
        self.server.steps = [encode_response({}, 503, retry_after_ms=1), stream] * 2
        self.start_in_terminal("Hi", stdout=subprocess.PIPE)
        self.send_keys(b"", until=rb"retry 1 of 2.*\s+Hm\r\n")
        self.assertEqual(self.process.stdout.read(), b"Yes\n")
        self.assert_output(run_python(MODULE_PATH, "Hi"), "Yes\n")


# --- README

SAMPLE_MESSAGES = {
    "Name a bird.": {"content": "A heron."},
    "Another?": {"content": "A wren."},
    "Tell a long story.": {"content": "Once upon a time"},
    "Name the bird, and rate its rarity from 1 to 3, as JSON.": {"content": '{"name": "heron", "rarity": 1}'},
    "What is the weather in Oslo?": {"content": None, "tool_calls": [make_call("get_weather", '{"city": "Oslo"}')]},
    "Sunny in Oslo": {"content": "It is sunny in Oslo."},
    "Spell 0.": {"content": "zero"},
    "Spell 1.": {"content": "one"},
}


def send_sample_message(handler):
    prompt, _, _ = handler.body["messages"][-1]["content"].partition("\n")
    if re.fullmatch(r"Spell 5[0-4]\d\.", prompt):
        handler.wfile.write(encode_response({"error": "no"}, 400))
    else:
        send_message(handler, SAMPLE_MESSAGES.get(prompt, {"content": "?"}))


class ReadmeTestCase(TestCase):
    def setUp(self):
        self.readme = MODULE_PATH.with_name("README.md").read_text("utf-8")
        self.examples = self.find_code_blocks("python")
        self.preamble = self.examples[0].rpartition("print(")[0]
        self.directory = self.create_directory()
        for name in ("chatreq.py", "LICENSE"):
            shutil.copy(MODULE_PATH.with_name(name), self.directory)

    def find_code_blocks(self, language):
        return re.findall(rf"(?s)```{language}\n(.*?)```", self.readme)

    def pop_example(self, keyword):
        [code] = [code for code in self.examples if keyword in code]
        self.examples.remove(code)
        return code

    def write_script(self, code):
        path = self.directory / "example.py"
        path.write_text(self.preamble + code, "utf-8")
        return path

    def run_example(self, code, **options):
        return run_python(self.write_script(code), stdin="y\n", cwd=self.directory, **options)


class ReadmeTest(ReadmeTestCase):
    def setUp(self):
        super().setUp()
        self.server.default_step = send_sample_message
        self.set_environment(OPENAI_BASE_URL=self.server.url, OPENAI_MODEL="smollm2")

    def run_shell(self, script):
        script = script.replace("python3 .ci/local_model.py ", "")  # The scripted server takes its place.
        script = script.replace("python3", shlex.quote(sys.executable))
        command = ["bash", "-e", "-o", "pipefail", "-c", script]
        return subprocess.run(command, input="Hi", capture_output=True, text=True, cwd=self.directory, timeout=60)

    def read_answered_ids(self):
        lines = (self.directory / "answers.jsonl").read_text().splitlines()
        return sorted(json.loads(line)["id"] for line in lines if line)

    def test_examples_print_expected_output(self):
        for keyword, expected_output in {
            "base = ": "A heron.\n",
            "urlopen": "A heron.\n(stop)\n",
            "Another?": "A heron. False 12\nA wren.\n",
            "RequestBody": "A heron.\n",
            "long story": "Cancelled after: Once\n",
            "OfflineClient": "A dodo.\nbusy None 2\n",
            "as_format": "Bird(name='heron', rarity=1)\n",
            "run_tools": 'It is sunny in Oslo.\nRun get_weather with {"city": "Oslo"}? [y/n] It is sunny in Oslo.\n',
            "asyncio": "A heron.\nA heron.\n",
        }.items():
            with self.subTest(keyword):
                code = self.pop_example(keyword)
                self.assert_output(self.run_example(code), expected_output)
                for documented_line in re.findall(r"(?m)^ *print\(.*  # (.*)", code):
                    self.assertIn(documented_line, expected_output.splitlines())
        for keyword in ("distributed", "answers.jsonl"):  # These have their own tests.
            self.pop_example(keyword)
        self.assertEqual(self.examples, [])

    def test_lesson_client_needs_no_chatreq(self):
        self.assert_output(run_python("-I", "-c", self.pop_example("urlopen")), "A heron.\n(stop)\n")

    @unittest.skipUnless(shutil.which("bash"), "requires bash")
    def test_shell_examples(self):
        (self.directory / "test_example.py").write_text("import unittest\nclass T(unittest.TestCase):\n def test(_): 0")
        expected_outputs = ["A heron.\n", "?\n?\n"]
        for script, expected_output in zip(self.find_code_blocks("sh"), expected_outputs, strict=True):
            with self.subTest(script):
                process = self.run_shell(script)
                self.assertEqual(process.returncode, 0, process.stderr)
                self.assertEqual(process.stdout, expected_output)

    @unittest.skipUnless(shutil.which("bash"), "requires bash")
    def test_lesson_transcript(self):
        [transcript] = self.find_code_blocks("console")
        lines = transcript.splitlines()
        process = self.run_shell("\n".join(line[2:] for line in lines if line.startswith("$ ")) + " </dev/null")
        patterns = [re.escape(line).replace(r"\.\.\.", ".*") for line in lines if not line.startswith("$ ")]
        self.assertRegex(process.stderr.replace('": ', '":'), "(?s)" + ".*".join(patterns))

    def test_batch_sends_only_unanswered_prompts(self):
        rejected_ids = range(500, 550)
        lines = [json.dumps({"id": number, "text": "?"}) for number in range(500)]
        (self.directory / "answers.jsonl").write_text("\n".join([*lines, "", '{"id": 700, "te']))
        process = self.run_example(self.pop_example("answers.jsonl"))
        self.assertEndsWith(process.stderr, "\n50 prompts have no answer\n")
        self.assertEqual(process.returncode, 1)
        self.assertEqual(self.read_answered_ids(), [number for number in range(1000) if number not in rejected_ids])
        self.assertEqual(len(self.server.requests), 500)

    def test_batch_stops_if_every_prompt_fails(self):
        code = self.pop_example("answers.jsonl")
        for status, error in [(401, "bad key"), (400, "unknown field"), (429, {"code": "insufficient_quota"})]:
            with self.subTest(status):
                self.server.requests.clear()
                self.server.default_step = encode_response({"error": error}, status)
                process = self.run_example(code)
                self.assertEndsWith(process.stderr, "\n1000 prompts have no answer\n")
                self.assertEqual(process.returncode, 1)
                self.assertLess(len(self.server.requests), 100)

    def test_killed_batch_loses_only_calls_in_flight(self):
        def send_first_100(handler):
            if len(self.server.requests) < 100:
                send_echo(handler)
            else:
                stalled.set()
                send_and_stall()(handler)

        stalled = threading.Event()
        self.server.default_step = send_first_100
        code = self.pop_example("answers.jsonl")
        process = self.start_python(self.write_script(code), cwd=self.directory)
        self.assertTrue(stalled.wait(60))
        process.kill()
        process.wait()
        self.server.default_step = send_echo
        self.assert_output(self.run_example(code), "")
        self.assertEqual(self.read_answered_ids(), list(range(1000)))
        self.assertLessEqual(len(self.server.requests), 1000 + 16)

    def test_batch_continues_past_slow_request(self):
        def send_first_response_last(handler):
            if next(request_indexes) == 0:
                results.append(last_request_received.wait(30))
            elif len(self.server.requests) == 1000:
                last_request_received.set()
            send_echo(handler)

        request_indexes = itertools.count()
        last_request_received = threading.Event()
        results = []
        self.server.default_step = send_first_response_last
        self.assert_output(self.run_example(self.pop_example("answers.jsonl")), "")
        self.assertEqual(results, [True])

    @unittest.skipIf(os.name == "nt", "requires signals")
    def test_interrupted_batch_saves_answers_in_progress(self):
        def send_after_interrupts(handler):
            received.release()
            interrupted.wait(30)
            send_echo(handler)

        received = threading.Semaphore(0)
        interrupted = threading.Event()
        self.addCleanup(interrupted.set)
        self.server.default_step = send_after_interrupts
        process = self.start_python(self.write_script(self.pop_example("answers.jsonl")), cwd=self.directory)
        for _ in range(16):
            self.assertTrue(received.acquire(timeout=30))
        for _ in range(2):
            process.send_signal(signal.SIGINT)
            self.assertIn(b"Saving the answers in progress", process.stderr.readline())
        interrupted.set()
        self.assertEqual(process.stderr.read(), b"984 prompts have no answer\n")
        self.assertEqual(process.wait(), 1)
        self.assertEqual(len(self.read_answered_ids()), 16)

    def test_cancelled_task_disconnects_at_any_stage(self):
        def wait_for_disconnect(handler):
            received.release()
            is_opening = handler.body["messages"][0]["content"] == "opening"
            send_and_stall(b"" if is_opening else encode_stream_start(make_chunk("a")))(handler)
            disconnected.release()

        async def read_stream(params):
            return [text async for text in namespace["stream_async"](params)]

        async def start_and_cancel():
            asyncio.get_running_loop().set_default_executor(concurrent.futures.ThreadPoolExecutor(64))
            tasks = []
            for function in (read_stream, namespace["complete_async"]):
                tasks += [asyncio.create_task(function(PARAMS.messages([Message.user(text)]))) for text in prompts]
            for _ in tasks:
                await asyncio.to_thread(received.acquire, timeout=10)
            for task in tasks:
                task.cancel()
            return await asyncio.gather(*tasks, return_exceptions=True)

        received = threading.Semaphore(0)
        disconnected = threading.Semaphore(0)
        prompts = ["opening", "streaming"] * 10
        self.server.default_step = wait_for_disconnect
        namespace = {}
        exec(self.preamble + self.pop_example("asyncio").partition("\nasyncio.run")[0], namespace)
        start_time = time.monotonic()
        results = asyncio.run(start_and_cancel())
        self.assertEqual({type(result) for result in results}, {asyncio.CancelledError})
        for _ in results:
            self.assertTrue(disconnected.acquire(timeout=10))
        self.assertLess(time.monotonic() - start_time, 10)

    @unittest.skipUnless(importlib.util.find_spec("distributed"), "requires Dask")
    def test_dask_recipe_opens_one_connection_per_thread(self):
        process = self.run_example(self.pop_example("distributed"), uses_site_packages=True)
        self.assertEqual(process.stdout, "['zero', 'one']\n", process.stderr)
        self.assertEqual(process.returncode, 0)
        self.assertEqual(len(self.server.requests), 300)
        self.assertLessEqual(self.server.connection_count, 16)

    def test_table_lists_every_client_option(self):
        for name in inspect.signature(Client).parameters:
            with self.subTest(name):
                self.assertIn(f"\n| `{name}` |", self.readme)


# --- Live server


@unittest.skipUnless(os.environ.get("CHATREQ_LIVE_URL"), "requires CHATREQ_LIVE_URL and CHATREQ_LIVE_MODEL")
class LiveTest(ReadmeTestCase):
    def setUp(self):
        super().setUp()
        self.url = os.environ["CHATREQ_LIVE_URL"]
        self.model = os.environ["CHATREQ_LIVE_MODEL"]
        self.api_key = os.environ.get("CHATREQ_LIVE_KEY", "")
        self.missing_features = os.environ.get("CHATREQ_LIVE_LACKS", "").split()
        self.client = self.enterContext(Client(self.url, self.api_key, timeout=120))
        self.cities = []

    def make_params(self, prompt, max_tokens=30):
        return ChatParameters(self.model, [Message.user(prompt)]).temperature(0).max_tokens(max_tokens)

    def make_tool_params(self):
        """Return a prompt that requires a tool, after one example round. Without that, a small model calls none."""
        return self.make_params("What is the weather in Rome?", max_tokens=80).append(
            {"role": "assistant", "tool_calls": [make_call("weather", '{"city": "Rome"}')]},
            Message.tool("c1", "Rainy in Rome"),
            Message.assistant("It is rainy in Rome."),
            Message.user("What is the weather in Oslo?"),
        )

    def weather(self, city: str):
        """Get the weather in a city."""
        self.cities.append(city)
        return f"Sunny in {city}"

    def test_vendored_copy_runs_as_command(self):
        directory = self.write_file("chatreq.py", MODULE_PATH.read_bytes()).parent
        self.set_environment(OPENAI_BASE_URL=self.url, OPENAI_API_KEY=self.api_key)
        options = ["-m", self.model, "--base-url", self.url, "-o", "temperature=0", "-o", "max_tokens=30"]
        process = run_python("-I", "chatreq.py", *options, "What is the capital of France?", cwd=directory)
        self.assertEqual(process.returncode, 0)
        self.assertIn("Paris", process.stdout)

    def test_readme_examples(self):
        self.set_environment(OPENAI_BASE_URL=self.url, OPENAI_API_KEY=self.api_key, OPENAI_MODEL=self.model)
        for keyword, pattern in {
            "long story": "^Cancelled after: .",
            "as_format": r"^Bird\(name=.+, rarity=[123]\)",
            "run_tools": r"(?is)sunny.*Run get_weather with .*Oslo.*sunny",
        }.items():
            with self.subTest(keyword):
                process = self.run_example(self.pop_example(keyword))
                self.assertEqual(process.stderr, "")
                self.assertRegex(process.stdout, pattern)

    def test_json_and_sse_text_are_equal(self):
        params = self.make_params("What is the capital of France?", max_tokens=7)
        self.assertEqual("".join(self.client.stream(params)), self.client.complete(params).text)

    def test_choices_have_logprobs_and_usage(self):
        choice_count = 1 if "n" in self.missing_features else 2
        params = self.make_params("Name a bird.", max_tokens=5).n(choice_count).logprobs(True)
        for stream in (False, True):
            with self.subTest(stream=stream):
                completion = self.client.complete(params.stream(stream).stream_options({"include_usage": True}))
                self.assertEqual(len(completion.choices), choice_count)
                self.assertGreater(completion.usage["total_tokens"], 0)
                for choice in completion.choices:
                    self.assertEqual("".join(entry["token"] for entry in choice.logprobs), choice.text)

    def test_tool_loop(self):
        for on_text in (None, len):
            with self.subTest(on_text):
                reply, _ = run_tools(self.client, self.make_tool_params(), [self.weather], on_text=on_text)
                self.assertIn("sunny", reply.text.lower())
        self.assertEqual(self.cities, ["Oslo", "Oslo"])

    def test_conversation_continues_after_truncated_call(self):
        params = self.make_tool_params().tools([as_tool(self.weather)])
        replies = [self.client.complete(params.max_tokens(limit)) for limit in range(16, 26, 3)]
        truncated_call = make_call("weather", '{"city": "Os', "c2")
        replies.append(parse_document(make_completion(None, "length", tool_calls=[truncated_call])))
        self.assertTrue(replies[0].cut_short)
        for reply in replies:
            with self.subTest(reply):
                results = [call_tool(call, [self.weather]) for call in reply.tool_calls]
                resumed = params.append(reply.message, *results, Message.user("Thank you.")).max_tokens(3)
                self.assertTrue(self.client.complete(resumed).finish_reason)
        self.assertLessEqual(set(self.cities), {"Oslo"})

    def test_nested_dataclass(self):
        cup_class = dataclasses.make_dataclass("Cup", [("drink", Literal["tea", "coffee"]), ("size", Size)])
        tray_class = dataclasses.make_dataclass("Tray", [("cups", list[cup_class]), ("paid", bool)])
        params = self.make_params("As JSON: an order of one small tea, paid.", max_tokens=200)
        tray = parse(self.client.complete(params.response_format(as_format(tray_class))), tray_class)
        self.assertIsInstance(tray.cups[0].size, Size)

    def test_date_field(self):
        event_class = dataclasses.make_dataclass("Event", [("day", date)])
        params = self.make_params("As JSON: the party is on 5 March 2027.", max_tokens=80).response_format(
            as_format(event_class)
        )
        for seed in range(20):
            with self.subTest(seed=seed):
                event = parse(self.client.complete(params.temperature(0.7).seed(seed)), event_class)
                self.assertIsInstance(event.day, date)

    def test_tool_loop_with_typed_reply(self):
        report_class = dataclasses.make_dataclass("Report", [("weather", Literal["rainy", "sunny"])])
        params = self.make_tool_params().response_format(as_format(report_class))
        reply, params = run_tools(self.client, params, [self.weather])
        self.assertEqual(self.cities, ["Oslo"])
        self.assertEqual(params.history[-2]["content"], "Sunny in Oslo")
        self.assertEqual(parse(reply, report_class), report_class("sunny"))

    def test_decimal_field(self):
        invoice_class = dataclasses.make_dataclass("Invoice", [("amount", Decimal)])
        params = self.make_params("As JSON: the amount of the invoice is $19.99.", max_tokens=80)
        invoice = parse(self.client.complete(params.response_format(as_format(invoice_class))), invoice_class)
        self.assertEqual(invoice.amount, Decimal("19.99"))

    def test_datetime_field(self):
        event_class = dataclasses.make_dataclass("Event", [("start", datetime)])
        params = self.make_params("As JSON: the party starts on 2027-03-05 at 19:30.", max_tokens=80)
        event = parse(self.client.complete(params.response_format(as_format(event_class))), event_class)
        self.assertEqual(event.start.replace(tzinfo=None), datetime(2027, 3, 5, 19, 30))

    def test_lone_surrogate_is_accepted(self):
        reply = parse_document(make_completion(None, tool_calls=[make_call("weather", r'{"city": "caf\udce9"}')]))
        params = self.make_params("Open caf\udce9.txt", max_tokens=3).append(reply.message, Message.tool("c1", ""))
        self.assertTrue(self.client.complete(params).finish_reason)

    def test_tool_with_path_and_dict_parameters(self):
        def save_file(path: pathlib.Path, tags: dict[str, str]):
            """Save a file."""
            calls.append({"path": path, "tags": tags})
            return "Saved."

        calls = []
        example_call = make_call("save_file", '{"path": "rome.txt", "tags": {"city": "Rome"}}')
        params = self.make_params("Save rome.txt with the city Rome.", max_tokens=80).append(
            {"role": "assistant", "tool_calls": [example_call]},
            Message.tool("c1", "Saved."),
            Message.assistant("I saved rome.txt."),
            Message.user("Save oslo.txt with the city Oslo."),
        )
        reply = self.client.complete(params.tools([as_tool(save_file)]))
        self.assertEqual(call_tool(reply.tool_calls[0], [save_file])["content"], "Saved.")
        self.assertEqual(calls, [{"path": pathlib.Path("oslo.txt"), "tags": {"city": "Oslo"}}])

    def test_text_attachment(self):
        message = Message.user("Answer this.", attach(b"What is the capital of France?", "text/plain"))
        self.assertIn("Paris", self.client.complete(self.make_params("").messages([message])).text)

    def test_long_prompt_gives_server_message(self):
        if "refusal" in self.missing_features:
            self.skipTest("this server truncates a long prompt instead of rejecting it")
        with self.assertRaisesRegex(APIError, "context"):
            self.client.complete(self.make_params("bird " * 300_000))
