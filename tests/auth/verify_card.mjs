// Verifies the card at a base URL against its served key, then signs it anew with a private JWK.
import { readFileSync } from "node:fs";
import { generateAgentCardSignature, verifyAgentCardSignature } from "@a2a-js/sdk";

const [base, path] = process.argv.slice(2);
const read = async (name) =>
  (await fetch(`${base}/.well-known/${name}`, { headers: { "A2A-Version": "1.0" } })).json();

const [card, { keys }] = await Promise.all([read("agent-card.json"), read("jwks.json")]);
await verifyAgentCardSignature(async () => keys[0])(card);
const header = { alg: "ES256", kid: "theirs", typ: "JOSE" };
const sign = generateAgentCardSignature(JSON.parse(readFileSync(path, "utf8")), header);
console.log(JSON.stringify(await sign({ ...card, signatures: [] })));
