// The status page: reads the status route every second, and shows it.

import { getJson } from "./api.js";
import { charts, HISTORY_S } from "./charts.js";
import { byId, setChoices, setText, showProblem, update } from "./dom.js";
import { counted, duration, size } from "./format.js";
import { memoryOf, showModels } from "./models.js";
import { showSplits } from "./splits.js";
import { showTiming } from "./timing.js";
import { modelId, summarise, trafficBetween } from "./traffic.js";
import { offerModels } from "./try.js";
import { failedUpdates, showUpdates } from "./updates.js";

const POLL_MS = 1000;
/** Each shows its part of every reading. It is also given a function from a model's id to its latest figures. */
const VIEWS = [showHeader, showUpdates, showSplits, showCharts, showModels, showTiming, offerModels];
let latest = null;
/** One entry for each pair of readings: when it ended, how long it lasted, and each model's traffic. */
let history = [];

function budgetText({ limit_bytes, margin_bytes, server_bytes, model_bytes, run_bytes, request_bytes }) {
  const parts = { server: server_bytes, models: model_bytes, runs: run_bytes, requests: request_bytes, margin: margin_bytes };
  const used = Object.values(parts).reduce((total, bytes) => total + bytes);
  const shares = Object.entries(parts).map(([name, bytes]) => `${name} ${size(bytes)}`);
  return `Memory budget: ${size(used)} of ${size(limit_bytes)} (${shares.join(", ")})`;
}

function figuresOf(entry, id) {
  const parts = [...entry.traffic].filter(([each]) => !id || each === id).map(([, part]) => part);
  return { at: entry.at, ...summarise(parts, entry.seconds, latest.latency_bounds_s) };
}

function showReadiness(text, tone) {
  setText(byId("readiness"), text);
  byId("readiness").className = `badge ${tone}`;
}

function showHeader(status) {
  const memory = status.models.reduce((total, model) => total + memoryOf(model), status.memory_bytes);
  const facts = [status.version, `up ${duration(status.uptime_s)}`, counted(status.cores, "core"), `${size(memory)} resident`];
  if (status.name !== "edge") facts.unshift(status.name);
  setText(byId("facts"), facts.join(" · "));
  setText(byId("budget"), budgetText(status.memory));
  const failures = failedUpdates(status).length;
  if (!status.ready) showReadiness("not ready", "bad");
  else showReadiness(failures ? `ready, ${counted(failures, "failed update")}` : "ready", failures ? "warn" : "good");
  showProblem(status.reason);
}

function showCharts() {
  const ids = latest.models.filter((model) => model.version).map(modelId);
  setChoices(byId("charted"), [["", "All models"], ...ids.map((id) => [id, id])]);
  update(byId("charts"), charts(history.map((entry) => figuresOf(entry, byId("charted").value))));
}

function show(status) {
  // After a restart the server's clock and totals begin anew.
  if (latest && (status.pid !== latest.pid || status.uptime_s <= latest.uptime_s)) [latest, history] = [null, []];
  if (latest) history.push({ at: status.uptime_s, seconds: status.uptime_s - latest.uptime_s, traffic: trafficBetween(latest, status) });
  history = history.filter((entry) => status.uptime_s - entry.at <= HISTORY_S);
  latest = status;
  for (const view of VIEWS) view(status, (id) => (history.length ? figuresOf(history.at(-1), id) : {}));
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
document.addEventListener("key-wanted", () => {
  showReadiness("needs the key", "warn");
  showProblem("");
  document.querySelector("main").hidden = true;
});
poll();
