// Streams a turn of a session with the OpenAI SDK (`npm install`, then `node stream.mjs`).
import { randomUUID } from "node:crypto";
import OpenAI from "openai";

const url = process.env.LWT_URL ?? "http://localhost:8000";
const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: "unused" });

const session = await client.post("/sessions");
const chunks = await client.chat.completions.create(
  {
    model: session.model,
    session: session.id,
    messages: [{ role: "user", content: "What is the capital of France?" }],
    stream: true,
  },
  { headers: { "Idempotency-Key": randomUUID() } },
);
for await (const chunk of chunks) process.stdout.write(chunk.choices[0].delta.content ?? "");
console.log();
