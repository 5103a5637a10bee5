// The status page: reads the status route every second, and shows it.

import { getJson } from "./api.js";
import { charts, HISTORY_S } from "./charts.js";
import { byId, figure, html, setChoices, setText, showProblem, update } from "./dom.js";
import { modelId, summarise, trafficBetween } from "./traffic.js";
import { offerModels } from "./try.js";

const POLL_MS = 1000;
const TONES = {
  ready: "good", busy: "accent", on_demand: "quiet", draining: "quiet",
  failed: "bad", frozen: "bad", dying: "bad", stopped: "bad",
};
let latest = null;
/** One entry for each pair of readings: when it ended, how long it lasted, and each model's traffic. */
let history = [];

const words = (name) => name.replaceAll("_", " ");
const toneOf = (state) => TONES[state] ?? "warn";
const size = (bytes) => (bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`);
const memoryOf = (model) => model.workers.reduce((total, worker) => total + worker.memory_bytes, 0);
const budgetOf = (model) => model.model_bytes + model.run_bytes;

function budgetText({ limit_bytes, margin_bytes, server_bytes, model_bytes, run_bytes, request_bytes }) {
  const parts = { server: server_bytes, models: model_bytes, runs: run_bytes, requests: request_bytes, margin: margin_bytes };
  const used = Object.values(parts).reduce((total, bytes) => total + bytes);
  const shares = Object.entries(parts).map(([name, bytes]) => `${name} ${size(bytes)}`);
  return `Memory budget: ${size(used)} of ${size(limit_bytes)} (${shares.join(", ")})`;
}

function duration(seconds) {
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([each]) => seconds >= 2 * each) ?? [1, "s"];
  return `${Math.floor(seconds / length)} ${unit}`;
}

function figuresOf(entry, id) {
  const parts = [...entry.traffic].filter(([each]) => !id || each === id).map(([, part]) => part);
  return { at: entry.at, ...summarise(parts, entry.seconds, latest.latency_bounds_s) };
}

function workerMark(worker) {
  const title = `worker ${worker.number}` + (worker.pid ? `, pid ${worker.pid}, ${size(worker.memory_bytes)}` : "");
  return html("span", { class: "worker", title }, html("i", { class: `dot ${toneOf(worker.state)}` }), worker.state);
}

function modelRows(model) {
  const now = history.length ? figuresOf(history.at(-1), modelId(model)) : {};
  const hasSiblings = latest.models.some((other) => other !== model && other.name === model.name);
  const devices = [...new Set(model.workers.map((worker) => worker.device).filter(Boolean))];
  const restarts = Object.entries(model.restarts).map(([cause, count]) => `${count} ${words(cause)}`);
  const cell = (content, attributes = {}) => html("td", attributes, content.length ? content : "–");
  const number = (text, title = "") => cell(text, { class: "number", title });
  const version = model.version && ` /${model.version}${hasSiblings && model.is_default ? " default" : ""}`;
  const notes = [
    [model.state === "failed" && model.reason, "bad"],
    [model.state === "recovering" && model.reason, "warn"],
    [model.state !== "failed" && model.last_restart && `Last restart: a worker ${model.last_restart}`, "quiet"],
    [model.unproved_reason, "warn"],
    [!model.batch_size && model.batching_reason && `Batching is off: ${model.batching_reason}`, "quiet"],
  ];
  const row = html(
    "tr",
    {},
    html("th", { scope: "row" }, model.name, html("span", { class: "quiet" }, version)),
    cell([html("span", { class: `badge ${toneOf(model.state)}` }, words(model.state))]),
    cell(model.workers.map(workerMark)),
    cell(devices.join(", "), { title: model.fallback_reason }),
    number(memoryOf(model) ? size(memoryOf(model)) : ""),
    number(budgetOf(model) ? size(budgetOf(model)) : "", `${size(model.model_bytes)} at rest, ${size(model.run_bytes)} for runs`),
    number(`${model.queued_requests}`, `at most ${model.queue_limit}`),
    number(figure(now.answered)),
    number(model.batch_size ? `${figure(now.rows)} / ${model.batch_size}` : model.batching_reason && "off", model.batching_reason),
    number(model.totals.successes.toLocaleString("en")),
    number(model.totals.failures.toLocaleString("en")),
    cell(restarts.join(", "), restarts.length ? { class: "warn" } : {}),
  );
  const noteRow = ([text, tone]) => text && html("tr", { class: "note" }, html("td", { colspan: 12, class: tone }, text));
  return html("tbody", { "data-model": modelId(model) }, row, notes.map(noteRow));
}

function showReadiness(text, tone) {
  setText(byId("readiness"), text);
  byId("readiness").className = `badge ${tone}`;
}

function showCharts() {
  update(byId("charts"), charts(history.map((entry) => figuresOf(entry, byId("charted").value))));
}

function show(status) {
  // After a restart the server's clock and totals begin anew.
  if (latest && (status.pid !== latest.pid || status.uptime_s <= latest.uptime_s)) [latest, history] = [null, []];
  if (latest) history.push({ at: status.uptime_s, seconds: status.uptime_s - latest.uptime_s, traffic: trafficBetween(latest, status) });
  history = history.filter((entry) => status.uptime_s - entry.at <= HISTORY_S);
  latest = status;

  const memory = status.models.reduce((total, model) => total + memoryOf(model), status.memory_bytes);
  const cores = `${status.cores} core${status.cores > 1 ? "s" : ""}`;
  const facts = [status.version, `up ${duration(status.uptime_s)}`, cores, `${size(memory)} resident`];
  if (status.name !== "edge") facts.unshift(status.name);
  setText(byId("facts"), facts.join(" · "));
  setText(byId("budget"), budgetText(status.memory));
  showReadiness(status.ready ? "ready" : "not ready", status.ready ? "good" : "bad");
  showProblem(status.reason);
  const ids = status.models.filter((model) => model.version).map(modelId);
  setChoices(byId("charted"), [["", "All models"], ...ids.map((id) => [id, id])]);
  showCharts();
  update(byId("models"), status.models.map(modelRows), 1);
  byId("no-models").hidden = status.models.length > 0;
  offerModels(status.models);
  Object.assign(document.querySelector("main"), { hidden: false, className: "" });
}

async function poll() {
  try {
    show(await getJson("status"));
  } catch (error) {
    showReadiness("unreachable", "bad");
    showProblem(`The status cannot be read (${error.message}). Trying again.`);
    document.querySelector("main").className = "stale";
  }
  setTimeout(poll, POLL_MS);
}

byId("charted").addEventListener("change", showCharts);
poll();
