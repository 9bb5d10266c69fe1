import asyncio
import json
import uuid
from urllib.parse import quote

import httpx2

from tests.support.wires.base import BaseWire

BOT = "@bot:agents.test"


class Wire(BaseWire):
    """Speaks the client-server API itself. `replies` keeps every reply event that was addressed to it."""

    transport = "matrix"
    slow = True
    large_messages = False
    folders = ("behaviour", "draft01")  # each run costs seconds, so not every test that takes a wire

    @classmethod
    def settings(cls, request):
        cls.synapse = request.getfixturevalue("synapse")
        return cls.synapse.settings

    async def connect(self, name="alice", room=None, session=None):
        self.user, self.room = f"@{name}:agents.test", room or self.synapse.room
        self.session, self.replies = session or uuid.uuid4().hex, []
        self._http = httpx2.AsyncClient(
            base_url=f"{self.synapse.url}/_matrix/client/v3",
            headers={"authorization": f"Bearer {self.synapse.tokens[name]}"},
            trust_env=False,
            verify=False,  # there is no TLS, and loading the authorities is slow
            timeout=60,
        )
        self._reading = asyncio.create_task(self._read((await self._sync(1))["next_batch"]))

    async def disconnect(self):
        self._reading.cancel()
        await asyncio.wait([self._reading])
        await self._http.aclose()

    async def send_text(self, text, frame=None):
        await self.post("agentserve.request", {"to": BOT, "session": self.session, "frames": text.decode()})

    async def post(self, kind, content):
        path = f"/rooms/{quote(self.room)}/send/{kind}/{uuid.uuid4().hex}"
        (await self._http.put(path, json=content)).raise_for_status()

    async def _sync(self, limit, **query):
        # The made-up type keeps Synapse from answering with what it cached for an earlier wire.
        timeline = {"types": ["agentserve.reply", uuid.uuid4().hex], "limit": limit}
        wanted = {"room": {"rooms": [self.room], "timeline": timeline, "state": {"types": []}}}
        response = await self._http.get("/sync", params={"filter": json.dumps(wanted), **query})
        return response.raise_for_status().json()

    async def _read(self, since):
        while True:
            synced = await self._sync(100, since=since, timeout=20_000)
            since = synced["next_batch"]
            for room in synced.get("rooms", {}).get("join", {}).values():
                for event in room["timeline"]["events"]:
                    content = event["content"]
                    if (event["sender"], content["to"], content["session"]) == (BOT, self.user, self.session):
                        self.replies.append(content)
                        for line in content["frames"].splitlines():
                            self.deliver(json.loads(line))
