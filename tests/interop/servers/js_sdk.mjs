// The agent of tests/client/sample_agent.py on the official JavaScript SDK. Prints its URL.
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import * as a2a from "@a2a-js/sdk";
import * as sdk from "@a2a-js/sdk/server";
import * as web from "@a2a-js/sdk/server/express";
import { A2AService, grpcService } from "@a2a-js/sdk/server/grpc";
import grpc from "@grpc/grpc-js";
import express from "express";

const contexts = new Map();
const say = (text) => ({ messageId: randomUUID(), role: "ROLE_AGENT", parts: [{ text }] });

function updater(bus, taskId) {
  const ids = { taskId, contextId: contexts.get(taskId) };
  return {
    status(state, text) {
      const status = { state: `TASK_STATE_${state}`, message: text && say(text) };
      bus.publish(sdk.AgentEvent.statusUpdate(a2a.TaskStatusUpdateEvent.fromJSON({ ...ids, status })));
    },
    chunk(name, parts, append = false) {
      const update = { ...ids, append, artifact: { artifactId: name, name, parts } };
      bus.publish(sdk.AgentEvent.artifactUpdate(a2a.TaskArtifactUpdateEvent.fromJSON(update)));
    },
  };
}

const executor = {
  async execute({ taskId, contextId, userMessage, task: existing }, bus) {
    contexts.set(taskId, contextId);
    const message = a2a.Message.toJSON(userMessage);
    const text = message.parts[0].text;
    const skill = message.metadata?.skillId ?? "echo";
    const task = updater(bus, taskId);
    if (skill === "direct") {
      const reply = a2a.Message.fromJSON({ ...say(text.toUpperCase()), contextId });
      return bus.publish(sdk.AgentEvent.message(reply));
    }
    const fresh = { id: taskId, contextId, status: { state: "TASK_STATE_SUBMITTED" }, history: [message] };
    bus.publish(sdk.AgentEvent.task(existing ?? a2a.Task.fromJSON(fresh)));
    task.status("WORKING");
    if (existing) {
      task.chunk("greeting", [{ text: `Hello, ${text}` }]);
    } else if (skill === "greet") {
      task.chunk("preamble", [{ text: "One moment" }]);
      return task.status("INPUT_REQUIRED", "Your name?");
    } else if (skill === "fail") {
      return task.status("FAILED", text);
    } else if (skill === "crash") {
      throw new Error(text);
    } else if (skill === "hang") {
      return sleep(100_000);
    } else if (skill === "count") {
      for (let n = 0; n < Number(text); n++) {
        task.chunk("numbers", [{ text: `${n} ` }], n > 0);
        await sleep(2);
      }
    } else {
      task.chunk("echo", message.parts);
    }
    task.status("COMPLETED");
  },
  async cancelTask(taskId, bus) {
    updater(bus, taskId).status("CANCELED");
  },
};

const app = express();
const http = app.listen(0, "127.0.0.1");
await once(http, "listening");
const url = `http://127.0.0.1:${http.address().port}`;
const rpc = new grpc.Server();
const grpcPort = await new Promise((resolve) =>
  rpc.bindAsync("127.0.0.1:0", grpc.ServerCredentials.createInsecure(), (_, port) => resolve(port)),
);
const places = { GRPC: `127.0.0.1:${grpcPort}`, JSONRPC: `${url}/rpc`, "HTTP+JSON": `${url}/rest` };
const skills = ["echo", "count", "greet", "fail", "crash", "hang", "direct"];
const card = a2a.AgentCard.fromJSON({
  name: "Sample",
  description: "Does small things.",
  version: "1",
  capabilities: { streaming: true, pushNotifications: true },
  skills: skills.map((id) => ({ id, name: id, description: id, tags: [id] })),
  supportedInterfaces: Object.entries(places).map(([protocolBinding, url]) => ({
    url,
    protocolBinding,
    protocolVersion: "1.0",
  })),
});
const requestHandler = new sdk.DefaultRequestHandler(
  card,
  new sdk.InMemoryTaskStore(),
  executor,
  undefined,
  new sdk.InMemoryPushNotificationStore(),
  { send: async () => {} },
);
const options = { requestHandler, userBuilder: web.UserBuilder.noAuthentication };
app.use("/.well-known/agent-card.json", web.agentCardHandler({ agentCardProvider: requestHandler }));
app.use("/rpc", web.jsonRpcHandler(options));
app.use("/rest", web.restHandler(options));
rpc.addService(A2AService, grpcService(options));
console.log(url);
