// The ways to try a model. Each makes a trial: its `fields`, its `path`, and a `request` that gives fetch's options.
// A trial may have a `hint`, a `query`, and a `draw` that makes elements of the reply's JSON.

import { json } from "./api.js";
import { html, setText } from "./dom.js";
import { bars, drawBoxes, isTurnedWebp, picture, strip } from "./drawings.js";
import { words } from "./format.js";
import { inferBody, isSmall, PASSAGES, QUERY, SENTENCE, takesPhotos, withData } from "./samples.js";

const post = (text) => ({ method: "POST", ...json(text) });
const area = (label, text, kind = "prose") => html("textarea", { id: "try-body", class: kind, "aria-label": label, placeholder: label, spellcheck: "false" }, text);
const linesOf = (field) => field.value.split("\n").filter((line) => line.trim());
const named = (model) => encodeURIComponent(model.name);
const modelPath = (model) => `v2/models/${named(model)}/versions/${encodeURIComponent(model.version)}`;
const filePath = (model) => `predictions/${named(model)}/${encodeURIComponent(model.version)}`;

/** A place to drop or choose a file. */
function dropZone(prompt, attributes, onChoice) {
  const input = html("input", { id: "try-file", type: "file", "aria-label": "File to send", ...attributes });
  const shown = html("div", { class: "quiet" }, prompt);
  const element = html("label", { class: "drop" }, input, shown);
  input.addEventListener("change", () => {
    setText(shown, input.files[0]?.name ?? prompt);
    onChoice(input.files[0]);
  });
  element.addEventListener("dragover", (event) => event.preventDefault());
  element.addEventListener("drop", (event) => {
    event.preventDefault();
    if (!event.dataTransfer.files.length) return;
    input.files = event.dataTransfer.files;
    input.dispatchEvent(new Event("change"));
  });
  return { element, input, shown };
}

function loading(model) {
  return { fields: [], path: modelPath(model), action: "Load", hint: "Its signature is known once it has loaded.", request: () => ({}) };
}

function tensors(model) {
  const body = area("Request body", inferBody(model), "");
  const hint = isSmall(model) ? "" : "An input without data is filled with ones when it is sent.";
  return { fields: [body], path: `${modelPath(model)}/infer`, hint, request: () => post(withData(body.value)) };
}

function file(model) {
  const text = area("A text to send", "");
  const zone = dropZone("Or drop a file here, or choose one", {}, () => (text.value = ""));
  const query = html("input", { id: "try-query", "aria-label": "Query", placeholder: "Query, such as voice=alto&speed=2" });
  text.addEventListener("input", () => {
    const typed = text.value;
    zone.input.value = "";
    zone.input.dispatchEvent(new Event("change"));
    text.value = typed;
  });
  zone.element.classList.add("low");
  return {
    fields: [text, zone.element, query],
    path: filePath(model),
    hint: `The text or the file goes to the handler, ${model.handler}.`,
    query: () => query.value.trim().replace(/^\?/, "").replaceAll("#", "%23"),
    request: () => ({ method: "POST", body: zone.input.files[0] ?? text.value }),
  };
}

function photo(model, send) {
  const detects = model.task === "object_detector";
  const threshold = html("input", { id: "try-threshold", type: "number", min: 0, max: 1, step: "any", placeholder: "default" });
  let frame = null;
  const zone = dropZone("Drop a photo here, or choose one", { accept: "image/*", required: "" }, async (chosen) => {
    frame = null;
    const drawn = chosen && !(await isTurnedWebp(chosen)) && (await picture(chosen));
    if (!chosen || chosen !== zone.input.files[0]) return;
    if ((frame = drawn)) zone.shown.replaceChildren(frame);
    send();
  });
  const draw = (answer) => {
    if (!detects) return bars(Object.entries(answer).map(([label, score]) => ({ label, score })).sort((a, b) => b.score - a.score));
    if (frame) drawBoxes(frame, answer);
    const remark = ({ xmin, ymin, xmax, ymax }) => `${xmax - xmin} × ${ymax - ymin} at ${xmin}, ${ymin}`;
    return bars(answer.map((each) => ({ ...each, remark: remark(each.box) })), { coloured: true });
  };
  const request = () => {
    if (frame) drawBoxes(frame, []);
    return { method: "POST", body: zone.input.files[0] };
  };
  const fields = [zone.element, detects && html("label", { class: "option quiet" }, "Threshold", threshold)];
  return { fields, path: filePath(model), query: () => threshold.value && `threshold=${encodeURIComponent(threshold.value)}`, request, draw };
}

function reranker(model) {
  const query = html("input", { id: "try-query", "aria-label": "Query", placeholder: "Query", value: QUERY, required: "" });
  const passages = area("Passages", PASSAGES.join("\n"));
  return {
    fields: [query, passages],
    path: `rerank?model=${named(model)}`,
    hint: "A query, and one passage on each line.",
    request: () => post(JSON.stringify({ query: query.value, texts: linesOf(passages), return_text: true })),
    draw: (ranks) => bars(ranks.map(({ text, score }) => ({ label: text, score }))),
  };
}

function classifier(model) {
  const text = area("Text", SENTENCE);
  return { fields: [text], path: `predict?model=${named(model)}`, request: () => post(JSON.stringify({ inputs: text.value })), draw: bars };
}

function embedder(model) {
  const field = area("Texts", [QUERY, ...PASSAGES].join("\n"));
  let texts = [];
  const likeness = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
  return {
    fields: [field],
    path: `embed?model=${named(model)}`,
    hint: "One text on each line. Each is compared with the first.",
    request: () => post(JSON.stringify({ inputs: (texts = linesOf(field)) })),
    draw: (vectors) => [
      html("p", { class: "quiet" }, `${vectors[0].length} dimensions; cosine similarity to the first text`),
      bars(vectors.map((vector, index) => ({ label: texts[index], score: likeness(vector, vectors[0]), remark: strip(vector) }))),
    ],
  };
}

const TEXT_TRIALS = { reranker, text_classifier: classifier, text_embedder: embedder };

/** Pairs of a name and a function from the model, and a way to send, to a trial. The first is the likeliest. */
export function trialsFor(model) {
  // The text routes name no version.
  const forTask = takesPhotos(model.task) ? photo : model.is_default && TEXT_TRIALS[model.task];
  const own = model.handler ? ["file", file] : model.sample_inputs ? ["tensors", tensors] : ["load", loading];
  if (!forTask) return [own];
  return [[words(model.task), forTask], ...(model.handler ? [] : [own])];
}
