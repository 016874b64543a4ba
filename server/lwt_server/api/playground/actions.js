// Runs what a user asks for, shows its error, and lets it be stopped.

import { $ } from "./dom.js";

const running = new Map();

export const reporting = (action) => async (...parameters) => {
  $("#error").hidden = true;
  try {
    await action(...parameters);
  } catch (error) {
    if (error.name === "AbortError") return;
    $("#error").textContent = error.message;
    $("#error").hidden = false;
  }
};

/** Resolves once the form's action has ended. */
export function stop(form) {
  running.get(form)?.controller.abort();
  return running.get(form)?.ended;
}

/** `action` takes an abort signal. `submits` tells which presses of Enter start it. */
export function onSubmit(form, action, submits = (event) => event.ctrlKey || event.metaKey) {
  const [start, stopper, field] = [".primary", ".stop", "textarea"].map((s) => form.querySelector(s));

  function setBusy(isBusy) {
    const hadFocus = [start, stopper].includes(document.activeElement);
    [start.disabled, stopper.disabled] = [isBusy, !isBusy];
    if (hadFocus) (isBusy ? stopper : start).focus();
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running.has(form) || !$("#settings").reportValidity()) return;
    const controller = new AbortController();
    const ended = reporting(action)(controller.signal);
    running.set(form, { controller, ended });
    setBusy(true);
    await ended;
    running.delete(form);
    setBusy(false);
  });
  stopper.addEventListener("click", () => stop(form));
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing || !submits(event)) return;
    event.preventDefault();
    form.requestSubmit();
  });
}

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") for (const form of running.keys()) stop(form);
});
