"""The workloads of bench.py: the responses that its server sends, and the calls that each client makes.

A request's model selects its response, as "format:size". Each prepare_* function returns the function that is timed.
"""

import base64
import concurrent.futures
import dataclasses
import functools
import http.client
import json
import os
import sys
from collections.abc import Callable, Iterator
from datetime import datetime
from decimal import Decimal
from functools import partial, reduce
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

lazy import f3dx
lazy import lm15
lazy import openai
lazy import pydantic
lazy from lm15.providers.openai_chat import OpenAIChatLM
lazy from lm15.result import materialize_response

lazy import chatreq
lazy from chatreq import ChatParameters, Client, Message, OfflineClient

type Workload = Callable[[], Any]

# --- Responses

TOKENS = ["The", " quick", " heron", ",", " waiting", " by", " the", " river", ".", " Then"]
CHOICE_COUNT = 8  # In the format "choices".
METADATA = {
    "id": "chatcmpl-B9MHDbslfkBeAs8l4bebGdFOJ6PeG",
    "created": 1741570283,
    "model": "gpt-4o-2024-08-06",
    "service_tier": "default",
    "system_fingerprint": "fp_fc9f1d7035",
}
USAGE = {
    "prompt_tokens": 19,
    "completion_tokens": 10,
    "total_tokens": 29,
    "prompt_tokens_details": {"cached_tokens": 0},
}
# With the two that describe the body, these make 20 headers, as hosted services send.
HEADERS = b"HTTP/1.1 200 OK\r\n" + b"".join(b"X-Service-Header-%d: 0123456789abcdef\r\n" % n for n in range(18))
RECORD_FIELDS = dict(name=str, count=int, price=float, in_stock=bool, size=Literal["small", "large"], note=str | None)


def make_record(index: int) -> dict[str, Any]:
    size = "large" if index % 2 else "small"
    note = "Keep it dry" if index % 3 else None
    return dict(
        name=f"Item {index}", count=index, price=index / 4 + 0.99, in_stock=index % 2 == 0, size=size, note=note
    )


def make_call_choice(index: int, arguments: str, is_first: bool) -> dict[str, Any]:
    call = {"index": index, "function": {"arguments": arguments}}
    if is_first:
        call |= {"id": f"call_{index}", "type": "function", "function": {"name": "save_note", "arguments": arguments}}
    return {"delta": {"tool_calls": [call]}}


def make_choice(response_format: str, index: int) -> dict[str, Any]:
    """Return the choice of the chunk at `index` in a stream."""
    token = TOKENS[index % len(TOKENS)]
    match response_format:
        case "arguments":
            return make_call_choice(0, token, is_first=False)
        case "calls":
            return make_call_choice(index, "{}", is_first=True)
        case "logprobs":
            entry = {"token": token, "logprob": -0.31725305, "bytes": list(token.encode())}
            return {"delta": {"content": token}, "logprobs": {"content": [entry | {"top_logprobs": [entry] * 5}]}}
        case "thinking":
            block = {"type": "thinking", "thinking": token, "signature": "c2ln" if index % 100 == 99 else ""}
            return {"delta": {"reasoning_content": token, "thinking_blocks": [block]}}
        case "audio":
            return {"delta": {"audio": {"transcript": token, "data": base64.b64encode(bytes(4801)).decode()}}}
    return {"index": index % CHOICE_COUNT if response_format == "choices" else 0, "delta": {"content": token}}


def generate_choices(response_format: str, size: int) -> Iterator[dict[str, Any]]:
    yield {"delta": {"role": "assistant", "content": "", "refusal": None}}
    if response_format == "arguments":
        yield make_call_choice(0, '{"text":"', is_first=True)
    if response_format == "event":
        yield {"delta": {"content": "x" * size}}
    else:
        yield from (make_choice(response_format, index) for index in range(size))
    if response_format == "arguments":
        yield make_call_choice(0, '"}', is_first=False)
    finish_reason = "tool_calls" if response_format in ("arguments", "calls") else "stop"
    for index in range(CHOICE_COUNT if response_format == "choices" else 1):
        yield {"index": index, "delta": {}, "finish_reason": finish_reason}


@functools.cache
def encode_response(response_format: str, size: int) -> list[bytes]:
    """Return the writes of a response. Each event is one HTTP chunk and, in the format "drip", one write."""
    if response_format in ("short", "records"):
        content = json.dumps({"items": list(map(make_record, range(size)))}) if size else "".join(TOKENS)
        message = {"role": "assistant", "content": content, "refusal": None, "annotations": []}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
        body = json.dumps(METADATA | {"object": "chat.completion", "choices": [choice], "usage": USAGE}, indent=2)
        return [HEADERS + f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()]
    chunk = METADATA | {"object": "chat.completion.chunk", "usage": None}
    empty_choice = {"index": 0, "delta": {}, "logprobs": None, "finish_reason": None}
    chunks = [chunk | {"choices": [empty_choice | choice]} for choice in generate_choices(response_format, size)]
    chunks.append(chunk | {"choices": [], "usage": USAGE})
    events = [f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks]
    writes = [HEADERS + b"Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"]
    writes += [f"{len(event):x}\r\n{event}\r\n".encode() for event in [*events, "data: [DONE]\n\n", ""]]
    return writes if response_format == "drip" else [b"".join(writes)]


# --- Comparison: the same jobs in each client's own idiom

PROMPT = "Tell me about the birds that live by the river, and what they eat in winter."


class Job(NamedTuple):
    model: str
    repeat_count: int  # 0 means one call in a new process.
    expected_length: int  # Of the text, the arguments or the list of records.
    history_length: int = 0


JOBS = {
    "Cold start and one call": Job("short:0", 0, 43),
    "Short call": Job("short:0", 200, 43),
    "A turn on 500 messages": Job("short:0", 20, 43, history_length=500),
    "Text stream, 4,000 chunks": Job("text:4000", 1, 17_200),
    "The same, one TLS record per chunk": Job("drip:4000", 1, 17_200),
    "Tool argument stream, 4,000 chunks": Job("arguments:4000", 1, 17_200),
    "Typed reply of 20 records": Job("records:20", 50, 20),
    "Typed reply of 2,000 records": Job("records:2000", 5, 2000),
}
# A cold start must not pay for this module's imports, so each has its own script.
COLD_SCRIPTS = {
    "chatreq": """from chatreq import ChatParameters, Client, Message
assert Client().complete(ChatParameters("short:0", [Message.user("Hi")])).text""",
    "openai": """import openai
completions = openai.OpenAI().chat.completions
assert completions.create(model="short:0", messages=[{"role": "user", "content": "Hi"}]).choices""",
    "lm15": """import os
from lm15 import Message, Request
from lm15.providers.openai_chat import OpenAIChatLM
client = OpenAIChatLM(base_url=os.environ["OPENAI_BASE_URL"], api_key="key")
assert client.complete(Request(model="short:0", messages=(Message.user("Hi"),))).text""",
    "f3dx": """import f3dx, os
client = f3dx.OpenAI("key", os.environ["OPENAI_BASE_URL"], http2=False)
assert client.chat_completions_create({"model": "short:0", "messages": [{"role": "user", "content": "Hi"}]})""",
    "floor": """import http.client, json, os
connection = http.client.HTTPSConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
connection.request("POST", "/v1/chat/completions", json.dumps({"model": "short:0"}))
assert json.load(connection.getresponse())["choices"]""",
}
COMMAND_SCRIPTS = {  # Each starts as its installed script does.
    "chatreq": "import chatreq; raise SystemExit(chatreq.main(['-m', 'text:200', 'Hi']))",
    "llm": "import llm.cli; llm.cli.cli(['-m', 'bench', 'Hi'])",
}


def make_history(length: int) -> list[dict[str, str]]:
    return [{"role": "assistant" if n % 2 else "user", "content": f"{n}. {PROMPT * 3}"} for n in range(length)]


def make_params(model: str = "short:0", history_length: int = 1) -> ChatParameters:
    return ChatParameters(model, make_history(history_length))


def prepare_chatreq(job: Job) -> Workload:
    client = Client()
    base = make_params(job.model, job.history_length)
    item_class = dataclasses.make_dataclass("Item", RECORD_FIELDS.items())
    order_class = dataclasses.make_dataclass("Order", [("items", list[item_class])])

    def send_request() -> Any:
        message = Message.user(PROMPT)
        params = base.append(message) if job.history_length else ChatParameters(job.model, [message])
        if job.model.startswith("short"):
            return client.complete(params).text
        if job.model.startswith("records"):
            reply = client.complete(params.response_format(chatreq.as_format(order_class)))
            return chatreq.parse(reply, order_class).items
        with client.stream(params) as stream:
            return "".join(stream) or stream.result().tool_calls[0].arguments["text"]

    return send_request


def prepare_openai(job: Job) -> Workload:
    """Streams are joined by hand, which is faster than the SDK's stream() helper."""
    completions = openai.OpenAI().chat.completions
    history = make_history(job.history_length)
    order_class = pydantic.create_model("Order", items=list[pydantic.create_model("Item", **RECORD_FIELDS)])

    def send_request() -> Any:
        request = {"model": job.model, "messages": [*history, {"role": "user", "content": PROMPT}]}
        if job.model.startswith("short"):
            return completions.create(**request).choices[0].message.content
        if job.model.startswith("records"):
            return completions.parse(**request, response_format=order_class).choices[0].message.parsed.items
        deltas = [choice.delta for chunk in completions.create(**request, stream=True) for choice in chunk.choices]
        arguments = "".join(delta.tool_calls[0].function.arguments for delta in deltas if delta.tool_calls)
        return "".join(delta.content or "" for delta in deltas) or json.loads(arguments)["text"]

    return send_request


def prepare_lm15(job: Job) -> Workload:
    client = OpenAIChatLM(base_url=os.environ["OPENAI_BASE_URL"], api_key="key")
    history = [getattr(lm15.Message, item["role"])(item["content"]) for item in make_history(job.history_length)]

    def send_request() -> Any:
        request = lm15.Request(model=job.model, messages=(*history, lm15.Message.user(PROMPT)))
        if job.model.startswith("short"):
            return client.complete(request).text
        reply = materialize_response(client.stream(request), request)
        return reply.text or reply.tool_calls[0].input["text"]

    return send_request


def prepare_dict_client(job: Job, create: Callable[[Any], Any], create_stream: Callable[[Any], Any]) -> Workload:
    """Return the workload for a client that returns raw dicts and merges nothing."""
    history = make_history(job.history_length)

    def send_request() -> Any:
        request = {"model": job.model, "messages": [*history, {"role": "user", "content": PROMPT}]}
        if job.model.startswith("short"):
            return create(request)["choices"][0]["message"]["content"]
        deltas = (choice["delta"] for chunk in create_stream(request) for choice in chunk["choices"])
        if job.model.startswith("arguments"):
            calls = (call for delta in deltas for call in delta.get("tool_calls") or ())
            return json.loads("".join(call["function"]["arguments"] for call in calls))["text"]
        return "".join(delta.get("content") or "" for delta in deltas)

    return send_request


def prepare_f3dx(job: Job) -> Workload:
    client = f3dx.OpenAI("key", os.environ["OPENAI_BASE_URL"], http2=False)
    return prepare_dict_client(job, client.chat_completions_create, client.chat_completions_create_stream)


def prepare_floor(job: Job) -> Workload:
    connection = http.client.HTTPSConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])

    def post_request(request: Any) -> http.client.HTTPResponse:
        headers = {"Content-Type": "application/json", "Authorization": "Bearer key"}
        connection.request("POST", "/v1/chat/completions", json.dumps(request).encode(), headers)
        return connection.getresponse()

    def read_chunks(request: Any) -> Iterator[Any]:
        return (json.loads(line[6:]) for line in post_request(request) if line.startswith(b"data: {"))

    return prepare_dict_client(job, lambda request: json.load(post_request(request)), read_chunks)


CLIENTS = dict(
    chatreq=prepare_chatreq, openai=prepare_openai, lm15=prepare_lm15, f3dx=prepare_f3dx, floor=prepare_floor
)
TYPED_CLIENTS = ("chatreq", "openai")

# --- Scaling: each feature of chatreq, at a given size


class Payment(TypedDict):
    amount: Decimal
    time: datetime
    receipts: tuple[Path, ...]
    tags: dict[str, Any]


def write_file(name: str, size: int) -> str:
    Path(name).write_text(f"{PROMPT}\r\n" * (size // len(PROMPT)))
    return name


def prepare_attachment(name: str, size: int) -> Workload:
    write_file(name, size)
    return lambda: Client().complete(make_params().append(Message.user("Look.", chatreq.attach(name))))


def prepare_tool_call(size: int) -> Workload:
    def record_payments(payments: list[Payment]) -> object:
        return payments

    payment = {"amount": 19.99, "time": "2027-01-05T10:00:00Z", "receipts": ["a/b"], "tags": {"weight": 1.5}}
    call = chatreq.ToolCall("c", "record_payments", json.dumps({"payments": [payment] * size}))
    return partial(chatreq.call_tool, call, [record_payments])


def prepare_tool_loop(size: int, skipped_count: int = 0) -> Workload:
    def save_note(text: str = "") -> str:
        return PROMPT

    call_message = {
        "role": "assistant",
        "tool_calls": [{"id": "c", "function": {"name": "save_note", "arguments": "{}"}}],
    }
    params = make_params().append(*[call_message, Message.user("No.")] * skipped_count)
    return partial(
        chatreq.run_tools, OfflineClient(*[call_message] * size, "Done."), params, [save_note], max_rounds=size + 1
    )


def prepare_stream(response_format: str, size: int) -> Workload:
    return lambda: Client().stream(make_params(f"{response_format}:{size}")).result()


def prepare_threads(size: int) -> Workload:
    return lambda: list(concurrent.futures.ThreadPoolExecutor(32).map(Client().complete, [make_params()] * size))


def prepare_command(*args: str, stdin_size: int = 0, history_length: int = 1) -> Workload:
    os.dup2(os.open(write_file("stdin.txt", stdin_size), os.O_RDONLY), sys.stdin.fileno())
    Path("chat.json").write_text(make_params(history_length=history_length).to_json())

    def run_command() -> None:
        assert chatreq.main(["-c", "chat.json", "Hi", *args]) == 0

    return run_command


SCALING_JOBS: dict[str, tuple[int, Callable[[int], Workload]]] = {
    "Field methods on 500 messages": (
        1000,
        lambda n: partial(reduce, ChatParameters.seed, range(n), make_params("m", 500)),
    ),
    "Messages appended one by one": (
        500,
        lambda n: partial(reduce, ChatParameters.append, make_history(n), make_params()),
    ),
    "Messages in to_json()": (5000, lambda n: make_params("m", n).to_json),
    "Messages in from_json()": (5000, lambda n: partial(ChatParameters.from_json, make_params("m", n).to_json())),
    "banned_tokens in repr()": (2500, lambda n: make_params().extra_body({"banned_tokens": [PROMPT] * n}).__repr__),
    "Image bytes attached and sent": (2_000_000, partial(prepare_attachment, "a.png")),
    "Text bytes attached and sent": (2_000_000, partial(prepare_attachment, "a.txt")),
    "Records in parse()": (5000, lambda n: prepare_chatreq(Job(f"records:{n}", 1, n))),
    "Records in call_tool()": (2000, prepare_tool_call),
    "Code blocks in json()": (
        5000,
        lambda n: OfflineClient("```\nx\n```" * n + "```1```").complete(make_params()).json,
    ),
    "Rounds of an offline tool loop": (10, prepare_tool_loop),
    "Skipped tool calls": (1000, partial(prepare_tool_loop, 1)),
    **{
        f"Chunks of {response_format}": (1000, partial(prepare_stream, response_format))
        for response_format in ("logprobs", "thinking", "audio", "calls", "arguments", "choices")
    },
    "Bytes in one event": (1_000_000, partial(prepare_stream, "event")),
    "Calls from 32 threads": (320, prepare_threads),
    "Command: chunks printed": (4000, lambda n: prepare_command("-m", f"text:{n}")),
    "Command: chunks with --json": (1000, lambda n: prepare_command("-m", f"logprobs:{n}", "--json")),
    "Command: chunks with -v": (1000, lambda n: prepare_command("-m", f"text:{n}", "-v")),
    "Command: bytes with -a": (2_000_000, lambda n: prepare_command("-a", write_file("a.png", n))),
    "Command: bytes piped": (2_000_000, lambda n: prepare_command(stdin_size=n)),
    "Command: messages with -c": (2000, lambda n: prepare_command(history_length=n)),
}
