import asyncio
import itertools
import json

FINAL = ("result", "accepted", "error")
PATIENCE = 30


class RawCall:
    """One call's events, as frames."""

    def __init__(self, wire, call_id):
        self.wire = wire
        self.id = call_id
        self.queue = asyncio.Queue()

    async def next(self, *, skip=("opened", "credit", "heartbeat")):
        while (frame := await asyncio.wait_for(self.queue.get(), PATIENCE))["event"] in skip:
            pass
        return frame

    async def rest(self):
        frames = [await self.next()]
        while frames[-1]["event"] not in FINAL:
            frames.append(await self.next())
        return frames

    async def last(self):
        return (await self.rest())[-1]

    async def send(self, op, **members):
        await self.wire.send({"id": self.id, "op": op, **members})


class BaseWire:
    """A subclass that carries frames implements `connect`, `send_text` and `disconnect`, and calls `deliver`."""

    transport: str  # what ctx.transport says
    two_way = True  # carries follow-up frames
    raw = True  # sends whatever it is given, and shows every frame

    @classmethod
    def settings(cls, request):
        """Server settings that this transport needs. `request` is pytest's, for fixtures."""
        return {}

    def __init__(self, server):
        self.server = server
        self.strays = RawCall(self, None)  # events whose id is null
        self._calls = {}
        self._ids = itertools.count(1)

    async def connect(self):
        raise NotImplementedError

    async def disconnect(self):
        """Go away abruptly. May be called twice."""
        raise NotImplementedError

    async def send_text(self, text: bytes, frame):
        """`text` is `frame` as JSON, except where a test has put something unreadable in its place."""
        raise NotImplementedError

    async def send(self, frame):
        params = frame.get("params")
        text = json.dumps({**frame, "params": "@PARAMS@"} if isinstance(params, bytes) else frame).encode()
        await self.send_text(
            text.replace(b'"@PARAMS@"', params) if isinstance(params, bytes) else text, frame
        )

    def deliver(self, frame):
        self._calls.get(frame.get("id"), self.strays).queue.put_nowait(frame)

    def expect(self, call_id=None):
        call_id = str(next(self._ids)) if call_id is None else call_id
        self._calls[call_id] = RawCall(self, call_id)
        return self._calls[call_id]

    async def open(
        self, skill=None, params=None, *, agent="sample", meta=None, inputs=None, op=None, **operands
    ):
        """Start a call or an operation. `params` may be bytes, sent as they are. `inputs` is a whole stream."""
        call = self.expect()
        frame = {"id": call.id, "op": op, "agent": agent, "skill": skill, "params": params, "meta": meta}
        await self.send({name: value for name, value in frame.items() if value is not None} | operands)
        if inputs is not None:
            for item in inputs:
                await call.send("input", data=item)
            await call.send("end")
        return call

    async def call(self, skill=None, params=None, **options):
        """The last event."""
        return await (await self.open(skill, params, **options)).last()

    async def result(self, skill=None, params=None, **options):
        frame = await self.call(skill, params, **options)
        assert frame["event"] == "result", frame
        return frame["data"]

    async def problem(self, skill=None, params=None, **options):
        frame = await self.call(skill, params, **options)
        assert frame["event"] == "error", frame
        return frame
