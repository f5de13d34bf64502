"""A running server: its parts, and the order in which they start and stop."""

import asyncio
import atexit
import logging
import secrets
import socket
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, Self

from aiohttp import web

from a2ad.core.addresses import is_wildcard
from a2ad.core.errors import A2AError, SetupError
from a2ad.generated import a2a_pb2 as pb

from . import forks
from .adapters import upstream
from .adapters.configured import open_agents
from .admin.unserved import UnservedTasks
from .api.agent import Agent, say_how_to_serve
from .auth.guard import Guard
from .auth.operators import Operators
from .bindings.addresses import Addresses, listen
from .bindings.card import schemas_left_out
from .bindings.dispatch import Dispatcher
from .bindings.gateway.app import CONSOLE, Gateway
from .bindings.grpc_port import GrpcPort
from .operations import callbacks, calls
from .operations.peers import Peers
from .operations.webhooks.methods import Webhooks
from .runtime.clock import Clock
from .runtime.reporter import Reporter
from .runtime.scheduler import Scheduler, shutting_down
from .runtime.watcher import Watcher
from .settings import Settings
from .store import is_postgres, store_at
from .store.contract import Store
from .tasks import exits
from .tasks.committer import Committer
from .tasks.service import TaskService
from .tasks.sweeper import Sweeper
from .telemetry import host_logs, tracing
from .telemetry.metrics import CONTENT_TYPE, Metrics
from .telemetry.watchdog import Watchdog

# The first segments of the HTTP routes.
_RESERVED_TENANTS = {"tasks", "extendedAgentCard", "healthz", "readyz", "metrics", "openapi.json"}
_LAST_COMMIT_SECONDS = 5

log = logging.getLogger("a2ad")


class Server:
    """Serves agents inside a running event loop: `async with Server(agent, port=8000):`.

    The keywords are those of Settings. Leaving the block drains the server.
    """

    _is_mounted = False

    def __init__(self, *agents: Agent, settings: Settings | None = None, **values: Any) -> None:
        atexit.unregister(say_how_to_serve)
        if settings and values:
            raise TypeError("give a Server either settings or keywords")
        self.settings = settings or Settings.load(**values)
        self._given = agents
        self.agents = _by_tenant(agents) if agents or not self.settings.names_agents else {}
        self.clock = Clock()
        self.console_token = secrets.token_urlsafe()
        """Opens the console of a server without authentication."""
        self.loop_restarts = False
        """Whether its event loop is started again when a skill's SystemExit has stopped it."""
        self._parts = AsyncExitStack()

    @property
    def url(self) -> str:
        """The HTTP port, for a caller on this machine."""
        return self.addresses.local_url

    @property
    def grpc_address(self) -> str | None:
        """None if gRPC is switched off."""
        return self.addresses.local_grpc

    @property
    def console_url(self) -> str | None:
        """With its token, if it needs one. None if the console is not served."""
        if self._operators.why_none:
            return None
        token = self._operators.token
        base = f"{self.settings.public_url or self.url}{self.settings.prefix}/{CONSOLE}/"
        return f"{base}?token={token}" if token else base

    def card(self, tenant: str = "") -> pb.AgentCard:
        return self.dispatcher.card(self.dispatcher.agent(tenant))

    async def start(self) -> None:
        """Raises SetupError, having undone whatever it had done."""
        settings = self.settings
        async with AsyncExitStack() as parts:
            self.agents = _by_tenant(tuple(await open_agents(self._given, settings, parts)))
            store = self.store = store_at(
                settings.store, lease=settings.lease, keys=settings.encryption_keys
            )
            guard = Guard(settings, self.agents, store, is_mounted=self._is_mounted)
            self._operators = operators = Operators(guard, settings, self.console_token)
            if not operators.why_none and len(self.agents) > 1 and CONSOLE in self.agents:
                raise _taken(CONSOLE)
            ports = await parts.enter_async_context(AsyncExitStack())
            self.addresses = self._take_ports(guard, parts, ports)
            metrics_listener = None
            if settings.metrics_port is not None:
                metrics_listener = listen(settings.host, settings.metrics_port, "metrics_port")
                self.metrics_port = parts.enter_context(metrics_listener).getsockname()[1]
                parts.enter_context(forks.withhold_port(self.metrics_port))
            await store.open(serving=True)
            parts.push_async_callback(store.close)
            is_shared = is_postgres(settings.store)
            self._unserved = UnservedTasks(store, self.agents, is_shared=is_shared)
            await self._unserved.refuse_rename()
            await guard.start()
            parts.push_async_callback(guard.close)

            metrics = Metrics(store, self.agents)
            tracing.use_global_provider()
            host_logs.blank_skills_records()
            self._make_task_parts(store, guard, metrics)
            webhooks = Webhooks(self.tasks, guard, metrics, settings)
            self.dispatcher = Dispatcher(
                self.agents,
                settings,
                self.addresses,
                self.tasks,
                self.scheduler,
                guard,
                webhooks,
                metrics,
            )
            self._check_cards()
            gateway = Gateway(self.dispatcher, settings, operators, self.tasks)

            for agent in self.agents.values():
                await parts.enter_async_context(agent.open_resources())
            await parts.enter_async_context(upstream.following_cards(self.agents.values(), store))
            if not self.loop_restarts:
                exits.contain(asyncio.get_running_loop())
            parts.callback(Watchdog().close)
            await self._start_tasks()
            parts.push_async_callback(self.halt)
            await webhooks.start(self.addresses.public()[0])
            parts.push_async_callback(webhooks.close)
            # From here on the ports close first, so that calls can end while the store is open.
            parts.push_async_callback(ports.aclose)
            self.dispatcher.serving = True
            if settings.grpc:
                await self._grpc_port.start(self.dispatcher)
            await self._serve_http(gateway, guard, ports)
            if metrics_listener:
                await self._serve_metrics(metrics_listener, ports)
            self._parts = parts.pop_all()

    def _take_ports(self, guard: Guard, parts: AsyncExitStack, ports: AsyncExitStack) -> Addresses:
        settings = self.settings
        listener = listen(settings.host, settings.port, "port", shared=settings.workers > 1)
        self._listener, port = parts.enter_context(listener), listener.getsockname()[1]
        parts.enter_context(forks.withhold_port(port))
        scheme = "https" if guard.ssl_context else "http"
        return Addresses(settings, scheme, port, self._take_grpc_port(guard, parts, ports))

    def _take_grpc_port(self, guard: Guard, parts: AsyncExitStack, ports: AsyncExitStack) -> int:
        if not self.settings.grpc:
            return 0
        self._grpc_port = grpc_port = GrpcPort(self.settings, guard.grpc_credentials)
        ports.push_async_callback(grpc_port.close)
        parts.enter_context(forks.withhold_port(grpc_port.port))
        return grpc_port.port

    async def _serve_http(self, gateway: Gateway, guard: Guard, ports: AsyncExitStack) -> None:
        await gateway.start(self._listener, guard.ssl_context)
        ports.push_async_callback(gateway.close)

    def reload(self) -> None:
        """Read certificates, keys and access lists again now. A bad file is logged and ignored."""
        self.dispatcher.guard.rotation.reload_all()

    def _make_task_parts(self, store: Store, guard: Guard, metrics: Metrics) -> None:
        agents, settings = self.agents, self.settings
        self._peers = peers = Peers(agents)
        site = callbacks.Site(self._callback_url, guard.can_grant)
        self.committer = committer = Committer(store, metrics.count_commit)
        committer.on_written.append(metrics.count_write)
        self.scheduler = scheduler = Scheduler(
            store,
            committer,
            agents,
            settings,
            partial(calls.Calls, peers, site),
            calls.cleaners(peers),
            self.clock,
            metrics,
        )
        self.tasks = tasks = TaskService(
            store,
            committer,
            scheduler,
            agents,
            settings,
            permit_task=guard.permit_task,
            cancel_waits_for=calls.CANCEL_WAITS_FOR,
        )
        self.watcher = Watcher(store, committer, scheduler, tasks.feeds)
        self.sweeper = Sweeper(store.upkeep, tasks.canceller, list(agents), settings)
        metrics.running.set_function(lambda: scheduler.load)
        metrics.queued.set_function(lambda: scheduler.backlog.room.used)
        metrics.streams.set_function(tasks.feeds.count_streams)

    def _callback_url(self, tenant: str, token: str) -> str:
        if is_wildcard(self.settings.host) and not self.settings.public_url:
            raise RuntimeError(
                f"with --host {self.settings.host} a callback has no address: add --public-url"
            )
        base = self.addresses.public()[0] + self.settings.prefix
        return f"{base}{f'/{tenant}' if len(self.agents) > 1 else ''}/callbacks/{token}"

    async def _start_tasks(self) -> None:
        """Join the store's nodes, and take up whatever was left unfinished."""
        skills = {tenant: list(agent.skills) for tenant, agent in self.agents.items()}
        await self.store.join(
            skills, [self.scheduler.id, *self.scheduler.versions.values()], self.watcher
        )
        await self.scheduler.read_paused()
        reporter = Reporter(self.store, self.scheduler, self.addresses.public()[0])
        parts = (self.committer, self.scheduler, self.watcher, self.sweeper, reporter)
        self._loops = [asyncio.create_task(part.run()) for part in (*parts, self._unserved)]

    async def _drain(self, grace: float) -> None:
        """Refuse new messages, let go of every task, and end the streams that are left."""
        await self.scheduler.drain(grace)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.committer.idle.wait(), _LAST_COMMIT_SECONDS)
        self.tasks.feeds.close(shutting_down())
        await self.tasks.accepted.close(shutting_down())

    async def halt(self) -> None:
        """Stop tasks at once. What has not been drained is left as a crash would leave it."""
        for loop in self._loops:
            loop.cancel()
        await asyncio.gather(*self._loops, return_exceptions=True)
        self.tasks.feeds.close(shutting_down())
        await self.scheduler.close()
        await self._peers.close()

    def _check_cards(self) -> None:
        for agent in self.agents.values():
            try:
                self.dispatcher.card(agent, extended=True)
            except A2AError as error:
                raise SetupError(f"{agent.name} can have no card: {error}") from None
            for skill in agent.skills.values():
                for side in schemas_left_out(skill):
                    log.warning(
                        "The card leaves out the %s schema of skill %r: it is nested too deep, "
                        "or has a number that is not finite",
                        side,
                        skill.id,
                    )

    async def _serve_metrics(self, listener: socket.socket, ports: AsyncExitStack) -> None:
        async def scrape(request: web.Request) -> web.Response:
            body = await self.dispatcher.render_metrics()
            return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

        app = web.Application()
        app.router.add_get("/metrics", scrape)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        ports.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener).start()

    async def stop(self, grace: float | None = None) -> None:
        """Turn readiness off, hand durable tasks over, and give the rest `grace` seconds."""
        async with self._parts:
            if self.dispatcher.serving:
                self.dispatcher.serving = False
                await asyncio.sleep(self.settings.drain_delay)
                await self._drain(self.settings.grace if grace is None else grace)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()


def _by_tenant(agents: tuple[Agent, ...]) -> dict[str, Agent]:
    if not agents:
        raise SetupError("a server needs at least one agent")
    by_tenant: dict[str, Agent] = {}
    for agent in agents:
        if not agent.skills:
            raise SetupError(f"{agent.name} has no skill: mark a function with @agent.skill")
        taken = agent.tenant in by_tenant
        if taken or (len(agents) > 1 and agent.tenant in _RESERVED_TENANTS):
            raise _taken(agent.tenant)
        by_tenant[agent.tenant] = agent
    return by_tenant


def _taken(tenant: str) -> SetupError:
    return SetupError(f"the tenant {tenant!r} is taken: set Agent(..., tenant=...)")
