// Calls the server, and asks for the API key when the server wants one.

import { html } from "./dom.js";

// Session storage lasts as long as the tab, and unlike a cookie is never sent unasked.
const STORED_KEY = "edge-api-key";
let asking = null;

function askForKey(wasRefused) {
  const field = html("input", { id: "key", type: "password", required: "", pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
  const form = html(
    "form",
    { id: "key-form", class: "card" },
    html("label", { for: "key" }, "This server needs its API key"),
    html("div", { class: "bar" }, field, html("button", {}, "Continue")),
    wasRefused
      ? html("p", { class: "bad", role: "alert" }, "The server refused that key.")
      : html("p", { class: "quiet" }, "It is kept until this tab closes."),
  );
  document.querySelector("header").after(form);
  field.focus();
  return new Promise((resolve) => {
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      sessionStorage.setItem(STORED_KEY, field.value.trim());
      form.remove();
      asking = null;
      resolve();
    });
  });
}

/** `path` is relative, so that the pages also work under a proxy's prefix. */
export async function call(path, { timeoutMs, headers, ...options } = {}) {
  for (;;) {
    const key = sessionStorage.getItem(STORED_KEY);
    const response = await fetch(path, {
      ...options,
      headers: { ...headers, ...(key && { Authorization: `Bearer ${key}` }) },
      signal: timeoutMs ? AbortSignal.timeout(timeoutMs) : null,
    });
    if (response.status !== 401) return response;
    sessionStorage.removeItem(STORED_KEY);
    await (asking ??= askForKey(Boolean(key)));
  }
}

export async function getJson(path) {
  const response = await call(path, { timeoutMs: 10000 });
  if (!response.ok) throw new Error(`${response.status} ${await response.text()}`);
  return response.json();
}
