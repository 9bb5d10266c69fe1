import json

from tests.support.waiting import until

SSE = {"accept": "text/event-stream"}


async def test_ndjson_is_the_default_for_a_stream(web, sample):
    response = await (await web(sample)).get("/sample/count?to=1")
    assert response.headers["content-type"] == "application/x-ndjson"
    assert response.text == '{"event":"chunk","data":0}\n{"event":"result","data":null}\n'


async def test_server_sent_events(web, sample):
    response = await (await web(sample)).get("/sample/count?to=1", headers=SSE)
    assert (response.headers["content-type"], response.headers["x-accel-buffering"]) == (
        "text/event-stream",
        "no",
    )
    assert response.text == (
        'event: chunk\ndata: {"event":"chunk","data":0}\n\nevent: result\ndata: {"event":"result","data":null}\n\n'
    )


async def test_an_error_before_the_first_event_has_its_own_status(web, sample):
    http = await web(sample)
    assert (await http.get("/sample/count?to=0&fail=true", headers=SSE)).status_code == 500
    assert (await http.get("/sample/count?to=many", headers=SSE)).status_code == 400


async def test_heartbeats_keep_a_silent_call_open(web, sample, probe):
    http = await web(sample, heartbeat=0.05)
    async with http.stream("POST", "/sample/wait", headers=SSE) as response:
        lines = response.aiter_lines()
        assert [await anext(lines) for _ in range(3)] == [": heartbeat", "", ": heartbeat"]
        probe.release.set()
        assert 'data: {"event":"result","data":"released"}' in [line async for line in lines]


async def test_an_ndjson_body_as_people_save_it(web, sample):
    http = await web(sample, max_message=100)
    headers = {"content-type": "application/x-ndjson"}
    assert (
        await http.post("/sample/total?start=10", content=b"\xef\xbb\xbf1\r\n\r\n2", headers=headers)
    ).json() == 13
    assert (await http.post("/sample/total", content=b"1\n" * 1000, headers=headers)).json() == 1000
    assert (await http.post("/sample/total", content=b"1" * 101, headers=headers)).status_code == 413
    assert "NDJSON" in (await http.post("/sample/total")).json()["detail"]


async def stalls(probe):
    """Returns once the producer has stopped for want of a reader."""
    counts = []

    def still():
        counts.append(probe.produced)
        return len(counts) > 10 and counts[-1] == counts[-10] > 0

    await until(still)


async def test_a_reader_that_stalls_and_resumes_misses_nothing(web, sample, probe):
    http = await web(sample)
    async with http.stream("POST", "/sample/flood", json={"size": 100_000, "chunks": 400}) as response:
        await stalls(probe)
        assert probe.produced < 400
        frames = [json.loads(line) async for line in response.aiter_lines()]
    assert [frame["data"][0] for frame in frames[:-1]] == list(range(400))


async def test_a_reader_that_stalls_for_good_is_dropped(web, sample, probe):
    http = await web(sample, stall_timeout=0.3)
    # The first chunk alone overfills the socket's buffers, however early the timeout comes.
    async with http.stream("POST", "/sample/flood", json={"size": 12_000_000}):
        await until(lambda: probe.log == ["cleaned up"])
        await until(lambda: not http.server.runtime.services["http"]._state.connections)
