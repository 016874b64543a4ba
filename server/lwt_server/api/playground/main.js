// Switches views, and loads what the key gives access to.

import { reporting } from "./actions.js";
import { call } from "./api.js";
import { newChat } from "./chat.js";
import "./complete.js";
import { $ } from "./dom.js";
import "./memory.js";

const links = [...document.querySelectorAll("nav a")];

function showView() {
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    $(`${link.hash}-view`).hidden = link !== current;
  }
  $("#meters").hidden = current.hash === "#memory";
}

const connect = reporting(async () => {
  sessionStorage.setItem("key", $("#key").value);
  $("#sessions").replaceChildren();
  const { data } = await call("GET", "v1/models");
  $("#model").replaceChildren(...data.map(({ id }) => new Option(id, id)));
  await newChat();
});

addEventListener("hashchange", showView);
$("#key").addEventListener("change", connect);
$("#key").value = sessionStorage.getItem("key") ?? "";
showView();
connect();
