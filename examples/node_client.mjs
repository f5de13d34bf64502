// Calls an agent over gRPC with nothing but the protocol's own definition. No A2A SDK is used.
//
//   npm install @grpc/grpc-js @grpc/proto-loader google-proto-files
//   node examples/node_client.mjs proto/a2a.proto 127.0.0.1:50051 "A text. To summarise." "1"
//
// Arguments after the first message answer the agent's questions, in order.

import { randomUUID } from "node:crypto";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";
import googleProtos from "google-proto-files";

const [proto, address, ...texts] = process.argv.slice(2);
const includeDirs = [".", googleProtos.getProtoPath("..")];
const definition = loader.loadSync(proto, { includeDirs, enums: String });
const { A2AService } = grpc.loadPackageDefinition(definition).lf.a2a.v1;
const agent = new A2AService(address, grpc.credentials.createInsecure());

const headers = new grpc.Metadata();
headers.set("a2a-version", "1.0");
const textOf = (holder) => (holder?.parts ?? []).map((part) => part.text ?? "").join("");

let taskId, status;
for (const text of texts) {
  const message = { messageId: randomUUID(), role: "ROLE_USER", taskId, parts: [{ text }] };
  for await (const event of agent.SendStreamingMessage({ message }, headers)) {
    taskId ??= event.task?.id;
    status = (event.task ?? event.statusUpdate)?.status ?? status;
    process.stdout.write(textOf(event.artifactUpdate?.artifact ?? event.message));
  }
  if (status) console.error(status.state, textOf(status.message));
  if (status?.state !== "TASK_STATE_INPUT_REQUIRED") break;
}
agent.close();
process.exitCode = !status || status.state === "TASK_STATE_COMPLETED" ? 0 : 1;
