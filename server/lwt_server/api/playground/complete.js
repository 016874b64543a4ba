// The Complete view.

import { onSubmit } from "./actions.js";
import { $ } from "./dom.js";
import { chosenModel, generate } from "./generate.js";

onSubmit($("#complete-form"), async (signal) => {
  const field = $("#prompt");
  const fields = { model: chosenModel(), prompt: field.value, raw: true };
  field.readOnly = true;
  try {
    await generate("v1/completions", fields, signal, (text) => {
      field.value += text;
      field.scrollTop = field.scrollHeight;
    });
  } finally {
    field.readOnly = false;
  }
});
