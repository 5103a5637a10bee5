// The box for trying a request.

import { call } from "./api.js";
import { byId, figure, setChoices, setText } from "./dom.js";
import { modelId } from "./traffic.js";

const MOST_TYPED_VALUES = 1024;
const MOST_FILLED_VALUES = 1 << 24;
const MOST_SHOWN_CHARACTERS = 100000;
const [choice, body, file, send] = ["model", "body", "file", "send"].map((name) => byId(`try-${name}`));
let models = [];
let filledFor = null;

const chosen = () => models.find((model) => modelId(model) === choice.value);
const sizeOf = (shape) => shape.reduce((product, size) => product * size, 1);
const ones = ({ datatype, shape }) => Array(sizeOf(shape)).fill({ BOOL: true, BYTES: "text" }[datatype] ?? 1);
const mustLoad = (model) => !model.handler && !model.sample_inputs;

function pathOf(model) {
  const [name, version] = [model.name, model.version].map(encodeURIComponent);
  if (model.handler) return `predictions/${name}/${version}`;
  return `v2/models/${name}/versions/${version}${mustLoad(model) ? "" : "/infer"}`;
}

/** Lays JSON out without parsing it, which would refuse NaN and round 64-bit integers. */
function layOut(text) {
  const open = [];
  const newline = () => "\n" + "  ".repeat(open.filter((bracket) => bracket === "{").length);
  return text.replace(/"(?:[^"\\]|\\.)*"|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") open.push(token);
    if (token === "}" || token === "]") open.pop();
    if (token === "{" || (token === "," && open.at(-1) === "{")) return token + newline();
    if (token === "}") return newline() + token;
    return token === "," || token === ":" ? `${token} ` : token.trim();
  });
}

function fill() {
  const model = chosen();
  // What has been typed stays for as long as it can still be sent.
  const state = JSON.stringify(model && [pathOf(model), model.sample_inputs?.map((input) => input.name)]);
  if (state === filledFor) return;
  filledFor = state;
  send.disabled = !model;
  if (!model) return;
  const inputs = (model.sample_inputs ?? []).map((input) =>
    sizeOf(input.shape) > MOST_TYPED_VALUES ? input : { ...input, data: ones(input) },
  );
  file.hidden = !model.handler;
  file.required = !file.hidden;
  body.hidden = Boolean(model.handler) || mustLoad(model);
  body.value = layOut(JSON.stringify({ inputs }));
  setText(send, mustLoad(model) ? "Load" : "Send");
  setText(byId("try-path"), `${mustLoad(model) ? "GET" : "POST"} /${pathOf(model)}`);
  let hint = inputs.every((input) => input.data) ? "" : "An input without data is filled with ones when it is sent.";
  if (model.handler) hint = `The file goes to the handler, ${model.handler}.`;
  if (mustLoad(model)) hint = "Its signature is known once it has loaded.";
  setText(byId("try-hint"), hint);
}

function withData(text) {
  try {
    const request = JSON.parse(text);
    const empty = request.inputs.filter((input) => !input.data && sizeOf(input.shape) <= MOST_FILLED_VALUES);
    for (const input of empty) input.data = ones(input);
    return empty.length ? JSON.stringify(request) : text;
  } catch {
    return text; // The server says best what is wrong with it.
  }
}

function showReply(status, isGood, timing, text) {
  Object.assign(byId("try-status"), { hidden: false, className: `badge ${isGood ? "good" : "bad"}`, textContent: status });
  setText(byId("try-timing"), timing);
  setText(byId("try-reply"), text);
}

async function textOf(response) {
  const [content, type] = [await response.blob(), response.headers.get("content-type") ?? ""];
  if (!/^text\/|json/.test(type)) return `${content.size} bytes of ${type}`;
  const text = await content.slice(0, MOST_SHOWN_CHARACTERS).text();
  const rest = content.size > MOST_SHOWN_CHARACTERS ? `\n… ${content.size} bytes in all` : "";
  return (type.includes("json") ? layOut(text) : text) + rest;
}

async function submit(event) {
  event.preventDefault();
  const model = chosen();
  const json = () => new Blob([withData(body.value)], { type: "application/json" });
  const options = mustLoad(model) ? {} : { method: "POST", body: model.handler ? file.files[0] : json() };
  const began = performance.now();
  send.disabled = true;
  try {
    const response = await call(pathOf(model), options);
    const parts = [...(response.headers.get("server-timing") ?? "").matchAll(/(\w+);dur=([\d.]+)/g)];
    const timings = [["round trip", performance.now() - began], ...parts.map(([, name, ms]) => [name, Number(ms)])];
    const timing = timings.map(([name, ms]) => `${name} ${figure(ms)} ms`).join(" · ");
    showReply(`${response.status}`, response.ok, timing, await textOf(response));
  } catch (error) {
    showReply("no reply", false, "", error.message);
  }
  send.disabled = !chosen();
}

export function offerModels(all) {
  models = all.filter((model) => model.version);
  setChoices(choice, models.map((model) => [modelId(model), modelId(model)]));
  fill();
}

choice.addEventListener("change", fill);
byId("try").addEventListener("submit", submit);
