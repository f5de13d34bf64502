// The official JavaScript SDK, 1.x, with the example agent: `sdk_1.mjs URL BINDING TEXT`.
import { randomUUID } from "node:crypto";
import { SendMessageRequest, TaskState } from "@a2a-js/sdk";
import { ClientFactory, JsonRpcTransportFactory, RestTransportFactory } from "@a2a-js/sdk/client";
import { GrpcTransportFactory } from "@a2a-js/sdk/client/grpc";

const [url, binding, text] = process.argv.slice(2);
const tenant = ""; // Required by the SDK's types. It fills in the one that the card gives.
const Transport = {
  GRPC: GrpcTransportFactory,
  JSONRPC: JsonRpcTransportFactory,
  "HTTP+JSON": RestTransportFactory,
}[binding];
const client = await new ClientFactory({ transports: [new Transport()] }).createFromUrl(url);

async function rest(events) {
  const values = [];
  for await (const event of events) values.push(event.payload.value);
  return values;
}

function stream(text, taskId) {
  const message = { messageId: randomUUID(), role: "ROLE_USER", taskId, parts: [{ text }] };
  return rest(client.sendMessageStream(SendMessageRequest.fromJSON({ message })));
}

const textOf = (holder) => (holder?.parts ?? []).map((part) => part.content.value).join("");

const asked = await stream(text);
const answered = await stream("2", asked[0].id);
const stored = await client.getTask({ tenant, id: asked[0].id });

const [{ id }] = await stream(text);
const watching = client.resubscribeTask({ tenant, id });
await watching.next();
const cancelled = await client.cancelTask({ tenant, id });
const watched = await rest(watching);
const missing = await rest(client.resubscribeTask({ tenant, id: "none" })).catch((error) => error.name);

const ends = [asked.at(-1), answered.at(-1), cancelled, watched.at(-1)];
console.log(
  JSON.stringify({
    question: textOf(asked.at(-1).status.message),
    streamed: answered.map((event) => textOf(event.artifact)).join(""),
    stored: textOf(stored.artifacts[0]),
    states: ends.map((end) => TaskState[end.status.state]),
    missing,
  }),
);
