// The official JavaScript SDK, 0.3, with the example agent: `sdk_0_3.mjs URL TEXT`.
import { randomUUID } from "node:crypto";
import { ClientFactory } from "@a2a-js/sdk/client";

const [url, text] = process.argv.slice(2);
const client = await new ClientFactory().createFromUrl(url);

async function all(events) {
  const seen = [];
  for await (const event of events) seen.push(event);
  return seen;
}

function send(text, taskId) {
  const parts = [{ kind: "text", text }];
  const message = { kind: "message", messageId: randomUUID(), role: "user", taskId, parts };
  return all(client.sendMessageStream({ message }));
}

const joined = (parts = []) => parts.map((part) => part.text).join("");

const asked = await send(text);
const answered = await send("2", asked[0].id);
const second = { id: (await send(text))[0].id };
const watching = client.resubscribeTask(second);
await watching.next();
const cancelled = await client.cancelTask(second);

const statuses = [asked.at(-1), answered.at(-1), cancelled, (await all(watching)).at(-1)];
const report = {
  question: joined(asked.at(-1).status.message.parts),
  streamed: joined(answered.flatMap((event) => event.artifact?.parts ?? [])),
  stored: joined((await client.getTask({ id: asked[0].id })).artifacts[0].parts),
  states: statuses.map(({ status }) => status.state),
  missing: await all(client.resubscribeTask({ id: "none" })).catch((error) => error.message),
};
console.log(JSON.stringify(report));
