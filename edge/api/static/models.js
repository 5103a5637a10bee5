// The table of models. Each has a row, notes on what is amiss, and details that open.

import { breakable, byId, html, update } from "./dom.js";
import { figure, size, words } from "./format.js";
import { modelId } from "./traffic.js";

const TONES = {
  ready: "good", busy: "accent", on_demand: "quiet", draining: "quiet",
  failed: "bad", frozen: "bad", dying: "bad", stopped: "bad",
};
const COLUMNS = [...byId("models").tHead.rows[0].cells].map((cell) => cell.textContent.trim());
const opened = new Set();
let redraw = () => {};

const toneOf = (state) => TONES[state] ?? "warn";
const budgetOf = (model) => model.model_bytes + model.run_bytes;
export const memoryOf = (model) => model.workers.reduce((total, worker) => total + worker.memory_bytes, 0);
const isEnsemble = (model) => model.members.length > 0;
const wideRow = (name, content) => html("tr", { class: name }, html("td", { colspan: COLUMNS.length }, content));

function workerText({ pid, state, device, memory_bytes, fast_paths }) {
  const paths = Object.entries(fast_paths).map(([name, text]) => `${words(name)} is ${text === "on" ? "on" : `off: ${text}`}`);
  return [pid && `pid ${pid}`, state, device, pid && size(memory_bytes), ...paths].filter(Boolean).join(" · ");
}

function details(model) {
  const inputs = model.sample_inputs?.map(({ name, datatype, shape }) => `${name} ${datatype} [${shape.join(", ")}]`);
  const facts = [
    ...model.workers.map((worker) => [`Worker ${worker.number}`, workerText(worker)]),
    ["Handler", model.handler],
    ["Sample inputs", inputs?.join(" · ")],
    ["On the CPU because", model.fallback_reason],
    ["Placement", model.placement],
    ["Batching", model.batching_reason],
    ["Open sequences", model.open_sequences?.toLocaleString("en")],
    ["Queue", `at most ${model.queue_limit} requests`],
    ["Budget", budgetOf(model) > 0 && `${size(model.model_bytes)} at rest, ${size(model.run_bytes)} for runs`],
    ["SHA-256", model.content_hash && html("code", {}, model.content_hash)],
  ];
  return html("dl", {}, facts.map(([name, value]) => value && [html("dt", {}, name), html("dd", {}, value)]));
}

function notes(model) {
  const isUnbatched = !model.batch_size && model.batching_reason && !isEnsemble(model);
  return [
    [model.state === "failed" && model.reason, "bad"],
    [model.state === "recovering" && model.reason, "warn"],
    [isEnsemble(model) && `Runs ${model.members.join(", ")}`, "quiet"],
    [model.state !== "failed" && model.last_restart && `Last restart: a worker ${model.last_restart}`, "quiet"],
    [model.unproved_reason, "warn"],
    [model.task_problem && `It takes only tensors: ${model.task_problem}`, "warn"],
    [isUnbatched && `Batching is off: ${model.batching_reason}`, "quiet"],
  ].map(([text, tone]) => text && wideRow("note", html("span", { class: tone }, text)));
}

function rows(model, now, hasSiblings) {
  const id = modelId(model);
  const devices = [...new Set(model.workers.map((worker) => worker.device).filter(Boolean))];
  const restarts = Object.entries(model.restarts).map(([cause, count]) => `${count} ${words(cause)}`);
  const workers = model.workers.map(({ state }) => html("span", { class: "worker" }, html("i", { class: `dot ${toneOf(state)}` }), state));
  const batch = model.batch_size ? `${figure(now.rows)} / ${model.batch_size}` : model.batching_reason && "off";
  const version = model.version && ` /${model.version}${hasSiblings && model.is_default ? " default" : ""}`;
  const name = html(
    "button",
    { type: "button", class: "opener", "aria-expanded": opened.has(id) },
    html("span", {}, breakable(model.name), html("span", { class: "quiet" }, version), model.task && html("small", {}, words(model.task))),
  );
  const cells = [
    [[html("span", { class: `badge ${toneOf(model.state)}` }, words(model.state))]],
    isEnsemble(model) ? ["ensemble", "quiet"] : [workers],
    [devices.join(", ")],
    [memoryOf(model) ? size(memoryOf(model)) : "", "number"],
    [budgetOf(model) ? size(budgetOf(model)) : "", "number"],
    [`${model.queued_requests}`, "number"],
    [figure(now.answered), "number"],
    [isEnsemble(model) ? "" : batch, "number"],
    [model.totals.successes.toLocaleString("en"), "number"],
    [model.totals.failures.toLocaleString("en"), "number"],
    [restarts.join(", "), restarts.length ? "warn" : ""],
  ].map(([content, kind = ""], index) =>
    html("td", { class: content.length ? kind : `${kind} blank`, "data-column": COLUMNS[index + 1] }, content.length ? content : "–"),
  );
  const row = html("tr", {}, html("th", { scope: "row" }, name), cells);
  return html("tbody", { "data-model": id }, row, notes(model), opened.has(id) && wideRow("details", details(model)));
}

/** `figuresOf` gives a model's latest rates by its id. */
export function showModels({ models }, figuresOf) {
  const hasSiblings = (model) => models.some((other) => other !== model && other.name === model.name);
  redraw = () => update(byId("models"), models.map((model) => rows(model, figuresOf(modelId(model)), hasSiblings(model))), 1);
  redraw();
  byId("no-models").hidden = models.length > 0;
}

byId("models").addEventListener("click", ({ target }) => {
  const id = target.closest(".opener")?.closest("tbody").dataset.model;
  if (id && !opened.delete(id)) opened.add(id);
  redraw();
});
