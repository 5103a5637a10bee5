// A pane that sends a request and shows its reply: waiting, the status, the timings and the body.

import { call } from "./api.js";
import { html, setText } from "./dom.js";
import { picture } from "./drawings.js";
import { layOut, milliseconds } from "./format.js";

const MOST_SHOWN_CHARACTERS = 100000;

async function textOf(content, type) {
  if (!/^text\/|json/.test(type)) return content.size ? `${content.size} bytes of ${type}` : "";
  const text = await content.slice(0, MOST_SHOWN_CHARACTERS).text();
  const rest = content.size > MOST_SHOWN_CHARACTERS ? `\n… ${content.size} bytes in all` : "";
  return (type.includes("json") ? layOut(text) : text) + rest;
}

export function replyPane(prefix = "") {
  const part = (tag, name, attributes) => html(tag, { ...attributes, ...(prefix && { id: `${prefix}-${name}` }) });
  const badge = part("span", "status", { class: "badge", role: "status" });
  const timing = part("span", "timing", { class: "quiet" });
  const view = part("div", "view", { class: "view" });
  const text = part("pre", "reply", { tabindex: "0", "aria-label": "Reply" });
  let inFlight = null;
  let soundUrl = "";

  function show(status, tone, timings, body, drawn) {
    Object.assign(badge, { hidden: !status, className: `badge ${tone}`, textContent: status });
    setText(timing, timings);
    setText(text, body);
    view.replaceChildren(...[drawn].flat().filter(Boolean));
  }

  function clear() {
    inFlight?.abort();
    URL.revokeObjectURL(soundUrl);
    show("", "", "Reply", "");
  }

  function player(content, type) {
    soundUrl = URL.createObjectURL(content.slice(0, content.size, type.split(";")[0]));
    return html("audio", { src: soundUrl, controls: "" });
  }

  async function drawn(content, type, draw) {
    if (type.startsWith("audio/")) return player(content, type);
    if (type.startsWith("image/")) return picture(content);
    // NaN is no JSON to a browser. The text is shown all the same.
    const answer = draw && (await content.text().then(JSON.parse).catch(() => null));
    return answer && (() => draw(answer));
  }

  /** Takes the place of any earlier request. `draw` makes elements of a good reply's JSON. Gives the status. */
  async function send(path, options, draw) {
    clear();
    const { signal } = (inFlight = new AbortController());
    const began = performance.now();
    show("waiting", "quiet", "", "");
    try {
      const response = await call(path, { ...options, signal });
      const [content, type] = [await response.blob(), response.headers.get("content-type") ?? ""];
      const parts = [...(response.headers.get("server-timing") ?? "").matchAll(/(\w+);dur=([\d.]+)/g)];
      const timings = [["round trip", performance.now() - began], ...parts.map(([, name, ms]) => [name, Number(ms)])];
      const [body, made] = [await textOf(content, type), response.ok && (await drawn(content, type, draw))];
      signal.throwIfAborted();
      const timingText = timings.map(([name, ms]) => `${name} ${milliseconds(ms)}`.replaceAll(" ", "\u00a0")).join(" · ");
      show(`${response.status}`, response.ok ? "good" : "bad", timingText, body, typeof made === "function" ? made() : made);
      return response.status;
    } catch (error) {
      if (!signal.aborted) show("no reply", "bad", "", error.message);
    }
  }

  clear();
  return { element: html("div", { class: "reply" }, html("div", { class: "bar" }, badge, timing), html("div", { class: "well" }, view, text)), send, clear };
}
