"""Uploads and downloads over HTTP."""

import asyncio
import base64
import gzip
import hashlib
import random
from email.message import EmailMessage
from urllib.parse import urlsplit

import httpx2
import pytest

from agentserve import Agent
from tests.support.files_app import bearer, by_name, digest
from tests.support.waiting import until

MIB = 1024 * 1024
LARGE = random.Random(1).randbytes(9 * MIB + 17)


async def pieces(data, size=300_000):
    for start in range(0, len(data), size):
        yield data[start : start + size]


async def fetch(url, **options):
    async with httpx2.AsyncClient(trust_env=False) as stranger:
        return await stranger.get(url, **options)


@pytest.mark.parametrize("data", [b"", b"x", LARGE[: 4 * MIB], LARGE], ids=len)
async def test_a_file_comes_back_whole(site, place, data):
    web = await site(files=place.name, max_message=4096)
    blob = await web.upload(pieces(data), "scan.pdf")
    sha256 = hashlib.sha256(data).hexdigest()
    assert blob | {"id": 0, "url": 0} == {
        "id": 0,
        "name": "scan.pdf",
        "media_type": "application/pdf",
        "size": len(data),
        "sha256": sha256,
        "url": 0,
    }
    assert (await web.get(f"/-/files/{blob['id']}")).content == data
    assert (await fetch(blob["url"])).content == data
    assert (await web.post("/docs/digest", json={"source": {"id": blob["id"]}})).json() == sha256
    assert (await web.delete(f"/-/files/{blob['id']}")).status_code == 204
    assert (place.ids(), (await fetch(blob["url"])).status_code) == (set(), 404)


async def test_ranges(site, place):
    web = await site(files=place.name)
    path, size = f"/-/files/{(await web.upload(LARGE))['id']}", len(LARGE)
    for asked, start, end in [
        ("0-0", 0, 1),
        (f"{4 * MIB - 2}-{8 * MIB + 1}", 4 * MIB - 2, 8 * MIB + 2),
        ("-5", size - 5, size),
        (f"{size - 1}-", size - 1, size),
        (f"7-{size * 2}", 7, size),
    ]:
        response = await web.get(path, headers={"range": f"bytes={asked}"})
        assert (response.status_code, response.content == LARGE[start:end]) == (206, True)
        assert response.headers["content-range"] == f"bytes {start}-{end - 1}/{size}"
    for headers in [
        {"range": "bytes=0-1,5-6"},
        {"range": "bytes=5-1"},
        {"range": "bytes=0-1", "if-range": '"old"'},
    ]:
        assert len((await web.get(path, headers=headers)).content) == size
    beyond = await web.get(path, headers={"range": f"bytes={size}-"})
    assert (beyond.status_code, beyond.headers["content-range"]) == (416, f"bytes */{size}")
    assert (await web.head(path)).headers["content-length"] == str(size)


@pytest.mark.parametrize(
    ("name", "saved_as"),
    [
        ("../../etc/passwd", "__.._etc_passwd"),
        ('a"; x=1\r\nSet-Cookie: a=b', 'a"; x=1__Set-Cookie: a=b'),
        ("Übersicht 五月 100%.html", "Übersicht 五月 100%.html"),
        ("a\\b\0.svg", "a_b_.svg"),
    ],
)
async def test_a_name_is_only_text_and_a_download_is_never_a_page(site, folder_place, name, saved_as):
    web = await site(files=folder_place.name)
    blob = await web.upload(b"<script>1</script>", name, headers={"content-type": "text/html"})
    headers = (await fetch(blob["url"])).headers
    parsed = EmailMessage()
    parsed["content-disposition"] = "attachment; " + headers["content-disposition"].rpartition("; ")[2]
    assert (blob["name"], parsed.get_filename(), "set-cookie" in headers) == (name, saved_as, False)
    assert headers["content-disposition"].startswith("attachment;")
    assert "sandbox" in headers["content-security-policy"] and headers["x-content-type-options"] == "nosniff"
    assert folder_place.ids() == {blob["id"]}


async def test_a_type_that_is_none_is_refused(site):
    web = await site()
    for media_type in ["html", "text/html\r\nx: y", "text/" + "a" * 300]:
        response = await web.post("/-/files", content=b"x", params={"media_type": media_type})
        assert response.status_code == 400 and "is not a media type" in response.text


async def test_a_compressed_body_is_stored_plain_and_bounded(site, folder_place):
    web = await site(files=folder_place.name, max_file=MIB)
    coded = {"content-encoding": "gzip"}
    blob = await web.upload(gzip.compress(b"a" * MIB), headers=coded)
    bomb = await web.post("/-/files", content=gzip.compress(b"a" * 9 * MIB), headers=coded)
    assert (blob["size"], bomb.status_code, folder_place.ids()) == (MIB, 413, {blob["id"]})


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("limit", ["max_file", "file_quota"])
async def test_an_upload_beyond_a_limit_leaves_nothing(site, place, limit, declared):
    web = await site(files=place.name, **{limit: 9 * MIB})
    response = await web.post("/-/files", content=LARGE if declared else pieces(LARGE))
    assert (response.status_code, f"({limit})" in response.text, place.ids()) == (413, True, set())
    await web.upload(pieces(LARGE[: 9 * MIB]))  # all of the quota is free again


async def test_quotas_are_for_each_caller_and_hold_under_a_race(site):
    web = await site(file_quota=50, max_files_per_caller=7)
    outcomes = await asyncio.gather(*(web.post("/-/files", content=b"x" * 10) for _ in range(20)))
    stored = [each.json() for each in outcomes if each.status_code == 201]
    assert len(stored) == 5
    await web.upload(b"x" * 50, headers=bearer("bob"))
    await web.delete(f"/-/files/{stored[0]['id']}")
    for _ in range(3):
        await web.upload(b"x")
    assert "(max_files_per_caller)" in (await web.post("/-/files", content=b"")).text


async def test_a_declared_digest_is_checked(site, folder_place):
    web = await site(files=folder_place.name)
    response = await web.post("/-/files", content=b"x", params={"sha256": "0" * 64})
    assert (response.status_code, "SHA-256" in response.text, folder_place.ids()) == (400, True, set())


async def test_an_upload_that_is_cut_off_leaves_nothing(site, place):
    web = await site(files=place.name, file_quota=len(LARGE) + 1)
    address = urlsplit(web.server.addresses.http)
    _, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST /-/files HTTP/1.1\r\nhost: {address.netloc}\r\nauthorization: Bearer alice\r\n"
    writer.write(f"{head}content-length: {len(LARGE) + 1}\r\n\r\n".encode() + LARGE)
    await until(place.ids, "the first bytes to be stored")
    writer.close()
    await until(lambda: not place.ids(), "them to go")

    async def has_its_quota():
        return (await web.post("/-/files", content=LARGE)).status_code == 201

    await until(has_its_quota)


async def test_another_caller_cannot_read_use_or_delete_it(site, place):
    web = await site(files=place.name)
    blob, bob = await web.upload(), bearer("bob")
    path = f"/-/files/{blob['id']}"
    refusals = [
        await web.get(path, headers=bob),
        await web.delete(path, headers=bob),
        await web.post("/docs/digest", json={"source": blob}, headers=bob),
        await web.post("/docs/shout", json={"source": blob["id"]}, headers=bob),
        await web.post("/docs/nested", json={"folder": {"named": {"a": {"id": blob["id"]}}}}, headers=bob),
    ]
    assert [each.status_code for each in refusals] == [404] * 5
    assert refusals[4].json()["errors"][0]["pointer"] == "/folder/named/a"
    assert (await fetch(f"{web.server.addresses.http}{path}")).status_code == 401
    forged = {"value": blob | {"url": None}}
    assert (await web.post("/docs/echo", json=forged, headers=bob)).json()["url"] is None
    assert (await fetch((await web.post("/docs/echo", json=forged)).json()["url"])).content == b"hello"


async def test_one_name_from_two_authenticators_is_two_people(site):
    async def others(credentials):
        return await by_name(type(credentials)({"authorization": credentials.get("x-other", "")}, None, ""))

    web = await site(
        [Agent("docs", skills=[digest], auth=by_name), Agent("other", skills=[digest], auth=others)]
    )
    blob, namesake = await web.upload(), {"authorization": "", "x-other": "Bearer alice"}
    assert (await web.post("/other/digest", json={"source": blob}, headers=namesake)).status_code == 404
    assert (await web.get(f"/-/files/{blob['id']}", headers=namesake)).status_code == 401
    assert (
        await web.post("/other/digest", json={"source": blob}, headers={"x-other": "Bearer al"})
    ).is_success


async def test_an_altered_or_expired_url_is_refused(site, place):
    web = await site(files=place.name)
    blob, other = await web.upload(), await web.upload()
    url = blob["url"]
    for altered in [
        url.replace(blob["id"], other["id"]),
        url.replace("expires=", "expires=9"),
        url[:-1] + ("a" if url[-1] != "a" else "b"),
        url[:-1] + "é",
        url.partition("&")[0],
    ]:
        assert (await fetch(altered)).status_code == 403
    assert (await web.delete(url, headers={"authorization": ""})).status_code == 401
    assert (await fetch(url)).status_code == 200
    web.server.runtime.dispatcher.skip(3602)
    expired = await fetch(url)
    assert (expired.status_code, "expired" in expired.text) == (403, True)


async def test_uploading_needs_admission_to_a_skill_that_takes_files(site):
    def add(a: int) -> int:
        return a

    guarded = await site(
        [Agent("docs", skills=[digest], auth=by_name, scopes=["docs"]), Agent("add", skills=[add])]
    )
    assert (await guarded.post("/-/files", content=b"x", headers={"authorization": ""})).status_code == 401
    assert (await guarded.post("/-/files", content=b"x")).json()["missing_scopes"] == ["docs"]
    without = await site(Agent("add", skills=[add]))
    assert "No skill here takes a Blob" in (await without.post("/-/files", content=b"x")).text


async def test_an_anonymous_file_belongs_to_whoever_has_its_id(site):
    web = await site(Agent("docs", skills=[digest]))
    del web.headers["authorization"]
    blob = await web.upload()
    assert (await web.post("/docs/digest", json={"source": blob})).json() == blob["sha256"]
    assert (await web.delete(f"/-/files/{blob['id']}")).status_code == 204


async def test_blobs_are_filled_in_at_any_depth(site):
    web = await site()
    blob = await web.upload()
    inline = {"data": base64.b64encode(b"inline").decode(), "name": "b.csv"}
    lying = {"id": blob["id"], "size": 1, "name": "other", "url": "http://elsewhere.test/"}
    folder = {"pages": [lying, inline], "named": {"none": None, "bare": blob["id"]}}
    found = (await web.post("/docs/nested", json={"folder": folder})).json()
    assert found["pages"][0] | {"url": 0} == found["named"]["bare"] | {"url": 0} == blob | {"url": 0}
    assert found["pages"][1]["media_type"] == "text/csv"
    assert [(await fetch(page["url"])).content for page in found["pages"]] == [b"hello", b"inline"]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ({"url": "http://elsewhere.test/a.pdf"}, "never fetched"),
        ({}, "`id` of an upload"),
        ({"id": 5}, "`id` of an upload"),
        ({"data": "!"}, "base64"),
        ({"data": "", "name": 5}, "name is text"),
        ("/etc/passwd", "/source: Text is not a file"),
    ],
)
async def test_what_is_no_file_is_refused(site, source, said):
    response = await (await site()).post("/docs/digest", json={"source": source})
    assert (response.status_code, said in response.json()["detail"]) == (400, True), response.text


async def test_inline_files_of_a_refused_or_repeated_call_are_not_kept(site, folder_place):
    web = await site(files=folder_place.name)
    params, key = {"source": {"data": "aGk="}}, {"idempotency-key": "k"}
    assert (await web.post("/docs/shout", json=params | {"more": 1})).status_code == 400
    assert not folder_place.ids()
    first, again = [(await web.post("/docs/shout", json=params, headers=key)).json() for _ in range(2)]
    await web.reached(first, "succeeded")
    assert (again["id"], len(folder_place.ids())) == (first["id"], 2)
    assert (await web.post("/docs/shout", json={"source": {"data": "bm8="}}, headers=key)).status_code == 422


async def test_a_bare_body_for_a_blob_is_told_where_to_go(site):
    response = await (await site()).post(
        "/docs/digest", content=b"PK", headers={"content-type": "application/zip"}
    )
    assert (response.status_code, "POST /-/files" in response.text) == (415, True)


async def test_transfers_are_bounded_by_memory_and_other_calls_go_on(site):
    web = await site(max_memory=16 * MIB, max_message=MIB)
    blob, go_on = await web.upload(), asyncio.Event()

    async def slow():
        yield b"x"
        await go_on.wait()

    uploads = asyncio.gather(*(web.upload(slow()) for _ in range(16)))
    files = web.server.runtime.services["files"].service().repository
    await until(lambda: len(files.uploading) == 16)
    refused = await web.get(blob["url"])
    assert (refused.status_code, "(max_memory)" in refused.text) == (503, True)
    assert (await web.post("/docs/digest", json={"source": blob})).is_success
    go_on.set()
    await uploads
    assert (await web.get(blob["url"])).content == b"hello"
