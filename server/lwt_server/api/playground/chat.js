// The Chat view, and the list of sessions.

import { onSubmit, reporting, stop } from "./actions.js";
import { call, sessionPath } from "./api.js";
import { $, counted, html } from "./dom.js";
import { chosenModel, generate } from "./generate.js";

const PAGE = 10;
const MOST_LISTED = 1000;
const form = $("#chat-form");
const messages = $("#messages");

/** Null until a new chat's first message. */
export let session = null;
let listed = PAGE;

function use(chosen) {
  session = chosen;
  $("#trace-chat").disabled = !session;
  if (session) $("#model").value = session.model;
}

function following(change) {
  const wasAtEnd = messages.scrollHeight - messages.scrollTop - messages.clientHeight < 40;
  change();
  if (wasAtEnd) messages.scrollTop = messages.scrollHeight;
}

const countTurns = async (signal) => (await call("GET", sessionPath(session.id), undefined, signal)).turns;

async function send(signal) {
  const content = $("#message").value;
  const question = html("p", { class: "user" }, content);
  const answer = html("p", { class: "assistant" });
  const remark = (text) => following(() => answer.append(html("small", {}, text)));
  messages.append(question, answer);
  messages.scrollTop = messages.scrollHeight;
  $("#message").value = "";
  let turns = Infinity;
  try {
    if (!session) use(await call("POST", "v1/sessions", { model: chosenModel() }, signal));
    turns = await countTurns(signal);
    const fields = { session: session.id, messages: [{ role: "user", content }] };
    const show = (text) => following(() => answer.append(text));
    const finish = await generate("v1/chat/completions", fields, signal, show);
    if (finish === "length") remark("Cut off at the token limit.");
  } catch (error) {
    // The server can be ahead of the page.
    if ((await countTurns().catch(() => 0)) > turns) {
      return remark("The server had already finished, so the session keeps the whole reply.");
    }
    for (const message of [question, answer]) message.classList.add("dropped");
    remark(signal.aborted ? "Stopped. The session does not keep this turn." : "This turn failed.");
    if (!signal.aborted) $("#message").value ||= content;
    throw error;
  } finally {
    // A turn's own error says more than the list's.
    await listSessions().catch(() => {});
  }
}

export async function newChat() {
  await stop(form);
  use(null);
  messages.replaceChildren();
  await listSessions();
}

async function resume(chosen) {
  await stop(form);
  const { text, skipped_tokens: skipped } = await call("GET", `${sessionPath(chosen.id)}/text`);
  use(chosen);
  const title = skipped ? `The session after its first ${counted(skipped, "token")}:` : "The session so far:";
  messages.replaceChildren(html("p", { class: "earlier" }, html("small", {}, title), text));
  await listSessions();
  location.hash = "chat";
  $("#chat-view").hidden = false;
  messages.scrollTop = messages.scrollHeight;
  $("#message").focus();
}

async function fork(parent) {
  const copy = await call("POST", `${sessionPath(parent.id)}/fork`);
  // It exists even if it cannot be resumed, as when its model is not served.
  await listSessions();
  await resume(copy);
}

async function remove(chosen) {
  if (!confirm(`Delete ${chosen.id}? It cannot be brought back.`)) return;
  await call("DELETE", sessionPath(chosen.id));
  await (chosen.id === session?.id ? newChat() : listSessions());
  $("#new-chat").focus();
}

function row(item) {
  const button = (verb, action, ...content) => {
    const attributes = { class: verb.toLowerCase(), "aria-label": `${verb} ${item.id}`, title: `${verb} ${item.id}` };
    return html("button", { ...attributes, click: reporting(() => action(item)) }, ...content);
  };
  // Generated ids differ at their ends.
  const name = item.id.length > 24 ? `…${item.id.slice(-8)}` : item.id;
  const details = html("small", {}, `${counted(item.turns, "turn")} · ${item.model}`);
  return html(
    "li",
    { "aria-current": item.id === session?.id },
    button("Resume", resume, html("span", {}, name), details),
    button("Fork", fork, "Fork"),
    button("Delete", remove, "Delete"),
  );
}

export async function listSessions() {
  const page = await call("GET", `v1/sessions?limit=${listed}`);
  $("#sessions").replaceChildren(...page.data.map(row));
  $("#more-sessions").hidden = !page.has_more || listed === MOST_LISTED;
}

onSubmit(form, send, (event) => !event.shiftKey);
$("#model").addEventListener("change", reporting(newChat));
$("#new-chat").addEventListener("click", reporting(async () => {
  location.hash = "chat";
  await newChat();
  $("#message").focus();
}));
$("#more-sessions").addEventListener("click", reporting(() => {
  listed = Math.min(MOST_LISTED, 4 * listed);
  return listSessions();
}));
