"""Metrics, traces and logs, from a real process."""

import json
import logging
import signal
from pathlib import Path

import aiohttp
import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from a2ad import Agent
from a2ad.service.telemetry.logs import TextFormatter
from tests.support.wire import send_request

AGENT = Path(__file__).with_name("mortal_agent.py")
TRACE, PARENT = "ab" * 16, "cd" * 8


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    async def Export(self, request, context):
        for resource in request.resource_spans:
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


async def test_a_stream_of_chunks_is_two_spans_of_the_callers_trace(
    spawn, dial, binding, tmp_path, stack
):
    collector, endpoint = Collector(), grpc.aio.server()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, endpoint)
    port = endpoint.add_insecure_port("127.0.0.1:0")
    await endpoint.start()
    stack.push_async_callback(endpoint.stop, 0)
    (tmp_path / "release").touch()
    server = await spawn(AGENT, env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"})
    wire = await dial(server, binding, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})

    events = [e async for e in wire.events("SendStreamingMessage", send_request(skill="durable"))]
    await server.kill(signal.SIGTERM)

    assert len(events) > 100
    call, skill = sorted(collector.spans, key=lambda span: span.name)
    assert (call.trace_id.hex(), call.parent_span_id.hex()) == (TRACE, PARENT)
    assert (skill.name, skill.trace_id, skill.parent_span_id) == (
        "skill durable",
        call.trace_id,
        call.span_id,
    )


async def test_json_logs_name_the_task_and_the_skill_that_blocks(spawn, dial):
    server = await spawn(AGENT, "--log-format=json")
    task = await (await dial(server)).send("line\nbreak", skill="blocker")
    await server.kill(signal.SIGTERM)

    lines = {line["logger"]: line for line in map(json.loads, server.log.splitlines())}
    assert "skill 'blocker' has blocked the event loop" in lines["a2ad.watchdog"]["message"]
    assert "time.sleep" in lines["a2ad.watchdog"]["message"]
    assert lines["a2ad.skill"]["task_id"] == task.id
    assert lines["a2ad.skill"]["exception"].endswith("ValueError: line\nbreak")


def test_text_logs_keep_a_callers_text_inert():
    record = logging.makeLogRecord({"msg": "a\x1b[2J\r\n2027-01-01 INFO forged"})
    assert TextFormatter().format(record).endswith("a\\x1b[2J\\r\n  2027-01-01 INFO forged")


async def test_metrics_count_calls_tasks_and_commits(serve, dial):
    agent = Agent("Counted", "Does nothing.")
    agent.skill(lambda run: None, id="nothing")
    server = await serve(agent, metrics_port=0)
    await (await dial(server)).send()

    async with aiohttp.request("GET", f"http://127.0.0.1:{server.metrics_port}/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    samples = {
        (sample.name, *sorted(sample.labels.values())): sample.value
        for family in families
        for sample in family.samples
    }

    assert samples["a2ad_call_seconds_count", "GRPC", "OK", "SendMessage"] == 1
    assert samples["a2ad_tasks", "COMPLETED", "counted"] == 1
    assert samples["a2ad_writes_total",] == 2
    assert samples["a2ad_queued_tasks",] == 0
