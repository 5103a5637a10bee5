// Calls the server, and asks for the API key when the server wants one.

import { html } from "./dom.js";

// Session storage lasts as long as the tab, and unlike a cookie is never sent unasked.
const STORED_KEY = "edge-api-key";
let asking = null;

export const hasKey = () => sessionStorage.getItem(STORED_KEY) !== null;

/** People paste the whole header as often as the key alone. */
const keyIn = (text) => text.trim().replace(/^(authorization:\s*)?bearer\s+/i, "");

function askForKey(wasRefused) {
  const field = html("input", { id: "key", type: "password", required: "", autocomplete: "off" });
  field.addEventListener("input", () => {
    field.setCustomValidity(/^[!-~]+$/.test(keyIn(field.value)) ? "" : "A key has only ASCII letters, digits and signs, with no spaces.");
  });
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
  document.dispatchEvent(new Event("key-wanted"));
  return new Promise((resolve) => {
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      sessionStorage.setItem(STORED_KEY, keyIn(field.value));
      form.remove();
      asking = null;
      resolve();
    });
  });
}

/**
 * `path` is relative, so that the pages also work under a proxy's prefix. With `ownKey`, even an empty one, a 401 is an
 * answer like any other. That key is sent in place of the tab's, and is not kept.
 */
export async function call(path, { timeoutMs, headers, signal, ownKey, ...options } = {}) {
  for (;;) {
    const key = keyIn(ownKey ?? "") || sessionStorage.getItem(STORED_KEY);
    const response = await fetch(path, {
      ...options,
      headers: { ...headers, ...(key && { Authorization: `Bearer ${key}` }) },
      signal: timeoutMs ? AbortSignal.timeout(timeoutMs) : signal,
    });
    if (response.status !== 401 || ownKey !== undefined) return response;
    sessionStorage.removeItem(STORED_KEY);
    await (asking ??= askForKey(Boolean(key)));
  }
}

export const json = (body) => ({ body, headers: { "Content-Type": "application/json" } });

export async function getJson(path) {
  const response = await call(path, { timeoutMs: 10000 });
  if (!response.ok) throw new Error(`${response.status} ${await response.text()}`);
  return response.json();
}
