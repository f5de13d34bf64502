"""The real HAProxy and nginx, with the configurations in deploy/ moved to loopback ports."""

import asyncio
import re
import shutil
from contextlib import asynccontextmanager, suppress

from tests.support.postgres import need
from tests.support.processes import ROOT
from tests.support.waiting import eventually

# What the main file of a distribution would hold, with every path inside the test's folder.
_NGINX_MAIN = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    {}
}}
"""


class Balancer:
    """`async with balancer.before(first, second):`, then dial it as if it were a server."""

    def __init__(self, name, port, folder, authority):
        self.name = name
        self._program = shutil.which(name) or shutil.which(name, path="/usr/sbin")
        need(self._program, "install HAProxy and nginx (`apt-get install haproxy nginx-light`)")
        self._folder, self._port = folder, port
        self._pem = folder / "tls.pem"
        self._pem.write_text("".join(path.read_text() for path in authority.settings.values()))
        self.grpc_address = f"127.0.0.1:{self._port}"
        self.url = f"https://{self.grpc_address}"
        self.settings = {"public_url": self.url, "public_grpc_url": self.grpc_address}
        file = "haproxy.cfg" if name == "haproxy" else "nginx.conf"
        self.config = (ROOT / "deploy" / file).read_text()

    def _moved_to(self, first, second):
        ours = {
            "127.0.0.1:8000": first.url.removeprefix("http://"),
            "127.0.0.1:8001": second.url.removeprefix("http://"),
            "127.0.0.1:50051": first.grpc_address,
            "127.0.0.1:50052": second.grpc_address,
        }
        config = re.sub(r"[\d.]+:\d+", lambda found: ours[found[0]], self.config)
        config, listeners = re.subn(r"(bind|listen) :?443 ", rf"\1 {self.grpc_address} ", config)
        assert listeners == 1
        return config.replace("/etc/a2ad/tls.pem", str(self._pem))

    @asynccontextmanager
    async def before(self, first, second):
        config, file = self._moved_to(first, second), self._folder / "balancer.conf"
        if self.name == "haproxy":
            arguments = ["-db", "-f", file]
        else:
            config, arguments = _NGINX_MAIN.format(config), ["-p", self._folder, "-c", file]
        file.write_text(config)
        process = await asyncio.create_subprocess_exec(self._program, *arguments)
        try:
            await eventually(lambda: self._listens(process))
            yield
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _listens(self, process):
        assert process.returncode is None, f"{self.name} did not start"
        with suppress(ConnectionRefusedError):
            _, writer = await asyncio.open_connection("127.0.0.1", self._port)
            writer.close()
            return True
        return False
