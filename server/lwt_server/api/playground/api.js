// Calls to the server. Paths are relative, so the page also works under a proxy's prefix.

import { $ } from "./dom.js";

async function send(method, path, body, signal) {
  const key = $("#key").value.trim();
  if (/[^!-~]/.test(key)) throw new Error("An API key holds only ASCII, with no spaces.");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) }).catch(
    (error) => Promise.reject(signal?.aborted ? error : new Error("The server cannot be reached.")),
  );
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Error(key ? "The server refused this API key." : "This server needs an API key. Enter one under Settings.");
  }
  const reply = await response.json().catch(() => ({}));
  throw new Error(reply.error?.message ?? `The server answered ${response.status}.`);
}

export const call = async (...request) => (await send(...request)).json();

export const sessionPath = (id) => `v1/sessions/${encodeURIComponent(id)}`;

/** Yields the events that have arrived together. */
export async function* stream(path, fields, signal) {
  const body = { ...fields, stream: true, stream_options: { include_usage: true } };
  const response = await send("POST", path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  // A browser's own words for a broken stream explain nothing.
  const read = () => reader.read().catch((error) => (signal.aborted ? Promise.reject(error) : { done: true }));
  for (let unfinished = "", piece; !(piece = await read()).done; ) {
    const lines = (unfinished + piece.value).split("\n\n");
    unfinished = lines.pop();
    const isDone = lines.at(-1) === "data: [DONE]";
    const events = lines.slice(0, lines.length - isDone).map((line) => JSON.parse(line.slice(6)));
    const failure = events.find((event) => event.error);
    if (failure) throw new Error(failure.error.message);
    yield events;
    if (isDone) return;
  }
  throw new Error("The connection ended before the reply did.");
}
