// Strings only ever become text nodes, so nothing that a user or a model writes is markup.

export const $ = (selector) => document.querySelector(selector);

function filled(node, { level, ...attributes }, children) {
  if (level !== undefined) node.style.setProperty("--level", Math.min(1, Math.max(0, level)));
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

/** A function among the attributes listens for that event, and `level` is a shade from 0 to 1. */
export const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
