"""A scripted OpenAI-compatible server on loopback: Chat Completions and Responses, streamed or not.

The last user message names a script, which is the model's answers in turn. Once those are used up, the model reports
the tools' results. Any other message gets "Heard: " and all that the user has said. So an answer, with its ids, depends
on the request alone.
"""

import contextlib
import json
import re
import select
import threading
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "scripted"  # a real name would bring a warning on the day that it is retired
ID_SUFFIX = ""  # of each call's id
USAGE = {
    "input_tokens": 100,
    "output_tokens": 20,
    "cached_tokens": 30,
    "reasoning_tokens": 5,
}  # of each answer
REPORT = {"city": "Oslo", "degrees": 7}  # the structured output
OUTPUT_TOOLS = ("final_result", "Report")
PRIVATE = "sk-do-not-show"  # in every error, as a provider may quote a key
STORY, STORY_SO_FAR = "Once upon a time.", "Once upon "
WORDS_SO_FAR = 2


@dataclass(frozen=True)
class Answer:
    text: str = ""
    calls: tuple = ()  # (name, arguments)
    reasoning: str = ""
    status: int = 200
    # What a stream does after WORDS_SO_FAR: "hold" until released, "drop" the connection or send an "error".
    midway: str | None = None


def call(name, /, **arguments):
    return name, arguments


_MEETING = (call("meet", name="slow", other="quick"), call("meet", name="quick", other="slow"))
_FORECAST = Answer("Let me look. ", (call("forecast", city="Oslo"),), "Better check first.")
_REFUND = Answer(calls=(call("refund", order="A1"),))
SCRIPTS = {
    "story": [Answer(STORY, midway="hold")],
    "weather": [_FORECAST],
    "meet": [Answer(calls=_MEETING)],
    "meet, then refund": [Answer(calls=_MEETING), _REFUND],
    "refund": [_REFUND],
    "weather, then refund": [_FORECAST, _REFUND],
    "two refunds": [Answer(calls=(call("refund", order="A1"), call("refund", order="B2")))],
    "export": [Answer(calls=(call("export"),))],
    "export, then refund": [Answer(calls=(call("export"),)), _REFUND],
    "plan": [Answer(calls=(call("plan"),))],
    "whoami": [Answer(calls=(call("whoami"),))],
    "whoami_sync": [Answer(calls=(call("whoami_sync"),))],
    "linger": [Answer(calls=(call("meet", name="alone", other="nobody"),))],
    "overloaded": [Answer(status=503)],
    "weather, then overloaded": [_FORECAST, Answer(status=503)],
    "drop": [Answer(STORY, midway="drop")],
    "error": [Answer(STORY, midway="error")],
}


@dataclass
class Request:
    """What the model was sent, in the same terms for both APIs."""

    api: str  # "chat" or "responses"
    body: dict
    system: list = field(default_factory=list)
    said: list = field(default_factory=list)  # by the user
    replies: list = field(default_factory=list)  # the assistant's texts
    images: list = field(default_factory=list)  # their URLs
    calls: dict = field(default_factory=dict)  # id -> (name, arguments)
    results: dict = field(default_factory=dict)  # id -> text
    refusal: str | None = None
    outcome: str | None = None  # "holding", and then "finished", "failed" or "disconnected"

    @property
    def history(self):
        return self.body["messages" if self.api == "chat" else "input"]

    @property
    def turn_results(self):
        """(id, text) of this turn's calls, in the order in which the model made them."""
        return sorted(each for each in self.results.items() if each[0].startswith(f"call_{len(self.said)}_"))

    @property
    def round(self):
        """How many answers the model has given in this turn."""
        return len({id.split("_")[2] for id, _ in self.turn_results})

    def read(self):
        """Raises ValueError for a history that OpenAI refuses."""
        self.system += filter(None, [self.body.get("instructions")])
        items = [{"role": "user", "content": self.history}] if isinstance(self.history, str) else self.history
        for item, following in zip(items, [*items[1:], {"role": "user"}], strict=True):
            kind = item.get("type", "message")
            if kind == "function_call":
                self._called(item["call_id"], item)
            elif kind == "function_call_output":
                self._answered(item["call_id"], item["output"])
            elif kind == "reasoning":
                if (
                    not item.get("id", "").startswith("rs_")
                    or following.get("role", "assistant") != "assistant"
                ):
                    raise ValueError("A reasoning item needs its id, and the item that followed it.")
            elif item["role"] == "tool":
                self._answered(item["tool_call_id"], item["content"])
            else:
                self._read_message(item)
        self._check_answered()
        if len(ids := [item["id"] for item in items if item.get("id")]) != len(set(ids)):
            raise ValueError(f"Duplicate item found among {ids}.")

    def _read_message(self, item):
        role, content = item["role"], item.get("content")
        if self.api == "chat" or role == "user":
            self._check_answered()
        if content is None and not item.get("tool_calls"):
            raise ValueError("A message needs content or tool calls.")
        {"user": self.said, "assistant": self.replies}.get(role, self.system).append(_text_of(content))
        for part in content if isinstance(content, list) else ():
            if image := part.get("image_url"):
                self.images.append(image["url"] if self.api == "chat" else image)
        for each in item.get("tool_calls") or ():
            self._called(each["id"], each["function"])

    def _called(self, id, function):
        self.calls[id] = function["name"], json.loads(function["arguments"] or "{}")

    def _answered(self, id, content):
        if id not in self.calls or id in self.results:
            raise ValueError(f"No tool call found for the output with the id {id}.")
        self.results[id] = _text_of(content)

    def _check_answered(self):
        if unanswered := self.calls.keys() - self.results.keys():
            raise ValueError(f"No tool output found for the calls {sorted(unanswered)}.")


def _text_of(content):
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else content or ""


class ModelServer:
    """A context manager. A test may add to `scripts`."""

    def __init__(self):
        self.scripts = dict(SCRIPTS)
        self.requests = []
        self.released = threading.Event()

    def __enter__(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.model = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.release()
        self._http.shutdown()
        self._http.server_close()

    def release(self):
        """Let the streams that are held go on, and hold no more."""
        self.released.set()

    def answer(self, request):
        script = self.scripts.get(request.said[-1])
        if script and request.round < len(script):
            return script[request.round]
        body = request.body
        if (body.get("response_format") or body.get("text", {}).get("format") or {}).get(
            "type"
        ) == "json_schema":
            return Answer(json.dumps(REPORT))
        for tool in body.get("tools") or ():
            if (name := tool.get("function", tool).get("name")) in OUTPUT_TOOLS:
                return Answer(calls=((name, REPORT),))
        if script:
            return Answer("Results: " + "; ".join(text for _, text in request.turn_results))
        return Answer("Heard: " + "|".join(request.said))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        api = {"/v1/chat/completions": "chat", "/v1/responses": "responses"}[self.path]
        request = Request(api, json.loads(self.rfile.read(int(self.headers["content-length"]))))
        try:
            request.read()
            answer = self.server.model.answer(request)
        except (ValueError, LookupError) as error:
            request.refusal, answer = repr(error), Answer(status=400)
        self.server.model.requests.append(request)
        with contextlib.suppress(ConnectionError):
            self._reply(request, answer)

    def _reply(self, request, answer):
        stem = f"{len(request.said)}_{request.round}"
        calls = [
            (f"call_{stem}_{n}{ID_SUFFIX}", name, json.dumps(given))
            for n, (name, given) in enumerate(answer.calls)
        ]
        wire = (_Chat if request.api == "chat" else _Responses)(
            replace(answer, calls=calls), stem, request.body
        )
        error = {
            "message": request.refusal or f"Trouble with {PRIVATE}.",
            "type": "server_error",
            "code": None,
        }
        if answer.status != 200:
            request.outcome = "failed"
            return self._send_json(answer.status, {"error": error})
        if not request.body.get("stream"):
            request.outcome = "finished"
            return self._send_json(200, wire.whole())
        self._send_head(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for event in wire.events():
            if event is not _MIDWAY:
                self._send_event(event)
            elif answer.midway == "hold" and not self._hold(request):
                request.outcome = "disconnected"
                return
            elif answer.midway in ("drop", "error"):
                request.outcome = "failed"
                if answer.midway == "error":
                    self._send_event(wire.failure(error))
                    self._send_chunk(b"")
                return
        request.outcome = "finished"
        self._send_chunk(b"")

    def _hold(self, request):
        """False if the client leaves first."""
        request.outcome = "holding"
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        while not self.server.model.released.is_set():
            if poll.poll(10):
                return False
        return True

    def _send_head(self, status, headers):
        self.send_response(status)
        for name, value in {**headers, "connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_json(self, status, value):
        body = json.dumps(value).encode()
        self._send_head(status, {"content-type": "application/json", "content-length": len(body)})
        self.wfile.write(body)

    def _send_event(self, event):
        name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        self._send_chunk(f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())

    def _send_chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


_MIDWAY = object()


def _words(text):
    return re.findall(r"\S+\s*", text)


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _usage(inputs, outputs):
    return {
        f"{inputs}_tokens": USAGE["input_tokens"],
        f"{outputs}_tokens": USAGE["output_tokens"],
        "total_tokens": USAGE["input_tokens"] + USAGE["output_tokens"],
        f"{inputs}_tokens_details": {"cached_tokens": USAGE["cached_tokens"], "cache_write_tokens": 0},
        f"{outputs}_tokens_details": {"reasoning_tokens": USAGE["reasoning_tokens"]},
    }


class _Chat:
    """Reasoning is in `reasoning_content`, as llama.cpp, vLLM and DeepSeek send it."""

    def __init__(self, answer, stem, body):
        self.answer, self.body = answer, body
        self.head = {"id": f"chatcmpl-{stem}", "created": 1_700_000_000, "model": body["model"]}
        self.finish = "tool_calls" if answer.calls else "stop"
        self.calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in answer.calls
        ]

    def whole(self):
        extras = {"tool_calls": self.calls, "reasoning_content": self.answer.reasoning}
        message = {"role": "assistant", "content": self.answer.text or None}
        message |= {name: value for name, value in extras.items() if value}
        choices = [{"index": 0, "message": message, "finish_reason": self.finish}]
        return self.head | {
            "object": "chat.completion",
            "choices": choices,
            "usage": _usage("prompt", "completion"),
        }

    def events(self):
        yield self._chunk({"role": "assistant", "content": "" if self.answer.text else None})
        for word in _words(self.answer.reasoning):
            yield self._chunk({"reasoning_content": word})
        for count, word in enumerate(_words(self.answer.text), 1):
            yield self._chunk({"content": word})
            if count == WORDS_SO_FAR:
                yield _MIDWAY
        for index, each in enumerate(self.calls):
            function = each["function"]
            yield self._chunk(
                {"tool_calls": [each | {"index": index, "function": function | {"arguments": ""}}]}
            )
            for half in _halves(function["arguments"]):
                yield self._chunk({"tool_calls": [{"index": index, "function": {"arguments": half}}]})
        yield self._chunk({}, self.finish)
        if (self.body.get("stream_options") or {}).get("include_usage"):
            yield self._chunk({}) | {"choices": [], "usage": _usage("prompt", "completion")}
        yield "[DONE]"

    def failure(self, error):
        return {"error": error}

    def _chunk(self, delta, finish=None):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return self.head | {"object": "chat.completion.chunk", "choices": choices}


class _Responses:
    def __init__(self, answer, stem, body):
        self.stem, self.body, self.items, self.sent = stem, body, [], 0
        if answer.reasoning:
            summary = [{"type": "summary_text", "text": answer.reasoning}]
            self._add("reasoning", f"rs_{stem}", summary=summary, encrypted_content=f"sealed-{stem}")
        if answer.text:
            content = [{"type": "output_text", "text": answer.text, "annotations": [], "logprobs": []}]
            self._add("message", f"msg_{stem}", role="assistant", status="completed", content=content)
        for id, name, arguments in answer.calls:
            self._add(
                "function_call", f"fc_{id}", call_id=id, name=name, arguments=arguments, status="completed"
            )

    def _add(self, type, id, **members):
        self.items.append({"type": type, "id": id, **members})

    def whole(self):
        return {
            "id": f"resp_{self.stem}",
            "object": "response",
            "created_at": 1_700_000_000,
            "model": self.body["model"],
            "status": "completed",
            "output": self.items,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "text": {"format": {"type": "text"}},
            "usage": _usage("input", "output"),
        }

    def events(self):
        begun = self.whole() | {"status": "in_progress", "output": [], "usage": None}
        yield self._event("created", response=begun)
        yield self._event("in_progress", response=begun)
        for index, item in enumerate(self.items):
            empty, pieces = {
                "reasoning": ({"summary": [], "encrypted_content": None}, self._reasoning),
                "message": ({"content": [], "status": "in_progress"}, self._message),
                "function_call": ({"arguments": "", "status": "in_progress"}, self._arguments),
            }[item["type"]]
            yield self._event("output_item.added", output_index=index, item=item | empty)
            yield from pieces(item, {"item_id": item["id"], "output_index": index})
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event("completed", response=self.whole())

    def failure(self, error):
        return {"type": "error", "sequence_number": self.sent, "error": error}

    def _reasoning(self, item, place):
        [part], place = item["summary"], place | {"summary_index": 0}
        yield self._event("reasoning_summary_part.added", **place, part=part | {"text": ""})
        for word in _words(part["text"]):
            yield self._event("reasoning_summary_text.delta", **place, delta=word)
        yield self._event("reasoning_summary_text.done", **place, text=part["text"])
        yield self._event("reasoning_summary_part.done", **place, part=part)

    def _message(self, item, place):
        [part], place = item["content"], place | {"content_index": 0}
        yield self._event("content_part.added", **place, part=part | {"text": ""})
        for count, word in enumerate(_words(part["text"]), 1):
            yield self._event("output_text.delta", **place, delta=word, logprobs=[])
            if count == WORDS_SO_FAR:
                yield _MIDWAY
        yield self._event("output_text.done", **place, text=part["text"], logprobs=[])
        yield self._event("content_part.done", **place, part=part)

    def _arguments(self, item, place):
        for half in _halves(item["arguments"]):
            yield self._event("function_call_arguments.delta", **place, delta=half)
        yield self._event(
            "function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"]
        )

    def _event(self, kind, **members):
        self.sent += 1
        return {"type": f"response.{kind}", "sequence_number": self.sent - 1, **members}
