// Streams a reply with the chosen settings, and keeps the meters current.

import { stream } from "./api.js";
import { $ } from "./dom.js";

const number = (value) => Math.round(value).toLocaleString("en");

export const chosenModel = () => $("#model").value || null;

function sampling() {
  const given = [...new FormData($("#settings"))].filter(([, value]) => value !== "");
  return Object.fromEntries(given.map(([name, value]) => [name, Number(value)]));
}

/** Calls `onText` with each piece, and returns why the reply ended. */
export async function generate(path, fields, signal, onText) {
  for (const meter of document.querySelectorAll("#meters dd")) meter.textContent = "–";
  const started = performance.now();
  let first, finish, tokens = 0;
  for await (const events of stream(path, { ...sampling(), ...fields }, signal)) {
    const now = performance.now();
    const choices = events.flatMap((event) => event.choices);
    const pieces = choices.map((choice) => choice.text ?? choice.delta.content).filter(Boolean);
    const usage = events.at(-1)?.usage;
    // An event is a token, but for rare ones that are held back. The usage is exact.
    tokens = usage?.completion_tokens ?? tokens + pieces.length;
    finish ??= choices.at(-1)?.finish_reason;
    if (pieces.length) {
      first ??= now;
      $("#first-token").textContent = `${number(first - started)} ms`;
      onText(pieces.join(""));
    }
    if (tokens) $("#rate").textContent = number((1000 * tokens) / Math.max(1, now - started));
    if (usage) {
      const cached = usage.prompt_tokens_details.cached_tokens;
      $("#cached").textContent = `${number(cached)} of ${number(usage.prompt_tokens)}`;
    }
  }
  return finish;
}
