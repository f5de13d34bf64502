"""A real PgBouncer in transaction mode, in front of a throwaway PostgreSQL."""

import shutil
import subprocess
from contextlib import contextmanager

from tests.support.ports import held_port
from tests.support.postgres import USER, need, private_folder, unprivileged


@contextmanager
def pgbouncer(postgres, url):
    """Yields the URL that reaches the database at `url` through the pooler."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    need(program, "install PgBouncer (`apt-get install pgbouncer`, `brew install pgbouncer`)")
    with held_port() as port, _running(program, port, postgres):
        yield postgres.url(url.rpartition("/")[2], port)


@contextmanager
def _running(program, port, postgres):
    folder = private_folder()
    (folder / "users").write_text(f'"{USER}" "{postgres.password}"\n')
    (folder / "pgbouncer.ini").write_text(
        f"""
        [databases]
        * = host=127.0.0.1 port={postgres.port}
        [pgbouncer]
        listen_addr = 127.0.0.1
        listen_port = {port}
        unix_socket_dir =
        auth_type = plain
        auth_file = users
        pool_mode = transaction
        default_pool_size = 4
        server_round_robin = 1
        log_connections = 0
        log_disconnections = 0
        """.replace("    ", "")
    )
    command = unprivileged(program, "pgbouncer.ini")
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("process up" in line for line in process.stderr), "PgBouncer did not start"
            yield
        finally:
            process.kill()
            shutil.rmtree(folder)
