// The Memory view.

import { onSubmit, reporting } from "./actions.js";
import { call, sessionPath } from "./api.js";
import { drawExperts, drawHalfLives, drawTimeline } from "./charts.js";
import { session } from "./chat.js";
import { $, counted, html } from "./dom.js";
import { chosenModel } from "./generate.js";

const MOST_SURPRISE = 10;
const form = $("#trace-form");
const list = $("#tokens");
let trace, timeline, selected = null;

function summary() {
  const scored = trace.tokens.slice(1);
  const mean = scored.reduce((sum, token) => sum - token.logprob, 0) / scored.length;
  const size = counted(trace.tokens.length, "token") + (scored.length ? `, ${mean.toFixed(2)} nats each` : "");
  const shown = ["gates", "experts"].filter((part) => !trace.lacks.includes(part));
  const sentences = [`${trace.model}: ${size}.`];
  if (trace.lacks.length) sentences.push(`This model has no ${trace.lacks.join(" or ")}.`);
  if (shown.length) sentences.push(`Choose a token, or use the arrow keys, to see its own ${shown.join(" and ")}.`);
  return sentences.join(" ");
}

function describe({ text, logprob }) {
  const surprise = logprob === null ? "nothing comes before it" : `${(-logprob).toFixed(2)} nats`;
  return `Token ${selected}, ${JSON.stringify(text)}: ${surprise}. Choose it again, or press Esc, for the whole text.`;
}

function select(index) {
  list.children[selected]?.setAttribute("aria-selected", false);
  selected = index === null ? null : Math.min(Math.max(index, 0), trace.tokens.length - 1);
  const [token, option] = [trace.tokens[selected], list.children[selected]];
  option?.setAttribute("aria-selected", true);
  list.setAttribute("aria-activedescendant", option?.id ?? "");
  $("#selection").textContent = token ? describe(token) : summary();
  drawHalfLives($("#half-lives"), trace, token);
  drawExperts($("#experts"), trace, token);
  timeline?.mark(selected);
}

function goTo(index) {
  select(index);
  list.focus({ preventScroll: true });
  list.children[selected]?.scrollIntoView({ block: "nearest" });
}

function redrawTimeline() {
  timeline = trace?.half_lives.length ? drawTimeline($("#timeline"), $("#legend"), trace) : null;
  timeline?.mark(selected);
}

function option({ text, logprob }, index) {
  const click = () => select(index === selected ? null : index);
  const attributes = { id: `token-${index}`, role: "option", level: -logprob / MOST_SURPRISE, click };
  return html("span", attributes, text.replaceAll("\n", "↵\n"));
}

onSubmit(form, async (signal) => {
  trace = await call("POST", "v1/trace", { model: chosenModel(), prompt: $("#trace-text").value }, signal);
  list.replaceChildren(...trace.tokens.map(option));
  $("#trace").hidden = false;
  $("#gates").hidden = !trace.half_lives.length;
  redrawTimeline();
  select(null);
});

list.addEventListener("keydown", (event) => {
  const last = trace.tokens.length - 1;
  const [next, previous] = selected === null ? [0, last] : [selected + 1, selected - 1];
  const moves = { ArrowRight: next, ArrowDown: next, ArrowLeft: previous, ArrowUp: previous, Home: 0, End: last, Escape: null };
  if (!(event.key in moves)) return;
  event.preventDefault();
  goTo(moves[event.key]);
});
$("#timeline").addEventListener("click", (event) => goTo(timeline.indexAt(event)));
new ResizeObserver(redrawTimeline).observe($("#timeline"));
$("#trace-chat").addEventListener("click", reporting(async () => {
  $("#trace-text").value = (await call("GET", `${sessionPath(session.id)}/text`)).text;
  form.requestSubmit();
}));
