import contextlib
import socket
import subprocess
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from agentserve.descriptors.addresses import Addresses
from tests.support.processes import ROOT
from tests.support.waiting import until


@pytest.fixture
def proxy(tmp_path):
    """deploy/nginx.conf in a real nginx, with only its addresses changed. `start` takes the servers."""
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as claims:
        claimed = [claims.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        web, rpc = (f"127.0.0.1:{claim.getsockname()[1]}" for claim in claimed)

        async def start(*servers):
            def upstream(name):
                return "; server ".join(urlsplit(getattr(one.addresses, name)).netloc for one in servers)

            site = (ROOT / "deploy/nginx.conf").read_text()
            for theirs, ours in {
                "agent:8443": upstream("http"),
                "agent:50051": upstream("grpc"),
                "listen 8080": f"listen {web}",
                "listen 8081": f"listen {rpc}",
            }.items():
                site = site.replace(theirs, ours)
            kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
            own = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
            own += "access_log off; add_header x-replica $upstream_addr always;"
            whole = f"daemon off; master_process off; pid pid; events {{}} http {{ {own} {site} }}"
            (tmp_path / "nginx.conf").write_text(whole)
            claims.close()
            command = ["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
            await until((tmp_path / "pid").exists)

        yield SimpleNamespace(addresses=Addresses(f"http://{web}/ai", f"grpc://{rpc}"), ca=None, start=start)
