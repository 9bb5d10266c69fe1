import re


async def test_it_is_off_by_default(web, sample):
    assert (await (await web(sample)).get("/console")).status_code == 404


async def test_its_files_are_its_own_and_under_the_public_prefix(web, sample):
    http = await web(sample, console=True, public_url="https://example.com/ai")
    page = await http.get("/console")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    for url in set(re.findall(r'(?:src|href)="([^#"]+)"', page.text)):
        assert url.startswith("/ai/-/console/")
        assert (await http.get(url.removeprefix("/ai"))).status_code == 200
    assert (await http.get("/-/console/..%2Froutes.py")).status_code == 404
