// Draws a trace's half-lives and experts.

import { html, svg } from "./dom.js";

const LEFT = 44;
const MARGIN = 8;
const MOST_IN_LEGEND = 8;

const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 2 }).format;

/** Of the mean gate, as the server does it. */
function overLayers(layers) {
  const gate = (bank) => layers.reduce((sum, banks) => sum + 0.5 ** (1 / banks[bank]), 0) / layers.length;
  return layers[0].map((_, bank) => -1 / Math.log2(gate(bank)));
}

function fillTable(table, caption, noun, rows, cell) {
  table.parentElement.hidden = !rows.length;
  if (!rows.length) return;
  const heads = rows[0][1].map((_, index) => html("th", { scope: "col" }, index));
  table.replaceChildren(
    html("caption", {}, caption),
    html("tr", {}, html("th", { scope: "col" }, noun), ...heads),
    ...rows.map(([name, values]) => html("tr", {}, html("th", { scope: "row" }, name), ...values.map(cell))),
  );
}

const byLayer = (layers, numbers = []) => layers.map((values, index) => [`Layer ${numbers[index] ?? index}`, values]);

/** For one token, or with none for the whole text. Shades run from 0.5 to 128 tokens. */
export function drawHalfLives(table, trace, token) {
  const layers = token?.half_lives ?? trace.layer_half_lives;
  const rows = byLayer(layers, trace.gated_layers);
  if (rows.length) rows.push(["All", token ? overLayers(layers) : trace.half_lives]);
  const cell = (value) => html("td", { level: (Math.log2(value) + 1) / 8, title: value.toFixed(2) }, brief(value));
  fillTable(table, "Half-life, in tokens", "Bank", rows, cell);
}

export function drawExperts(table, trace, token) {
  const shares = trace.expert_use.map((counts, layer) =>
    counts.map((count, expert) =>
      token ? token.expert_weights[layer][token.experts[layer].indexOf(expert)] : count / trace.tokens.length,
    ),
  );
  const cell = (share) => html("td", { level: share ?? 0 }, share === undefined ? "" : Math.round(100 * share));
  const caption = token ? "Experts chosen: weight in %" : "Expert use: % of tokens";
  fillTable(table, caption, "Expert", byLayer(shares), cell);
}

/** Returns how to mark a token on it, and how to find the one under a pointer. */
export function drawTimeline(chart, legend, trace) {
  const { width, height } = chart.getBoundingClientRect();
  const logs = trace.tokens.map((token) => overLayers(token.half_lives).map((v) => Math.log2(Math.max(v, 0.01))));
  const lowest = Math.floor(Math.min(...logs.map((banks) => Math.min(...banks))));
  const highest = Math.floor(Math.max(...logs.map((banks) => Math.max(...banks)))) + 1;
  const pitch = (width - LEFT - MARGIN) / Math.max(1, logs.length - 1);
  const x = (index) => LEFT + index * pitch;
  const y = (log) => MARGIN + ((height - 2 * MARGIN) * (highest - log)) / (highest - lowest);

  chart.replaceChildren();
  for (let log = lowest; log <= highest; log += Math.ceil((highest - lowest) / 6)) {
    const rule = svg("line", { x1: LEFT, x2: width, y1: y(log), y2: y(log) });
    chart.append(rule, svg("text", { x: LEFT - MARGIN, y: y(log) }, brief(2 ** log)));
  }
  const banks = trace.half_lives.map((_, bank, all) => ({ class: "bank", level: bank / Math.max(1, all.length - 1) }));
  banks.forEach((style, bank) => {
    const points = logs.map((values, index) => `${x(index)},${y(values[bank])}`).join(" ");
    chart.append(svg("polyline", { ...style, points }));
  });
  const names = banks.map((style, bank) => html("span", style, `Bank ${bank}`));
  legend.replaceChildren(...(names.length > MOST_IN_LEGEND ? [names[0], " …", names.at(-1)] : names));

  const cursor = chart.appendChild(svg("line", { class: "cursor", y2: height }));
  return {
    mark: (index) => cursor.setAttribute("transform", `translate(${index === null ? -9 : x(index)})`),
    indexAt: (event) => Math.round((event.clientX - chart.getBoundingClientRect().left - LEFT) / pitch),
  };
}
