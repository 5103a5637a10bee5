// Where the time goes: each model's mean request by stage, and the latest slow requests.

import { breakable, byId, html, setText, svg, update } from "./dom.js";
import { counted, words } from "./format.js";
import { modelId } from "./traffic.js";

const STAGES = ["decode", "queue", "copy", "preprocess", "run", "postprocess", "encode", "other"];
const NUMBER = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

const time = (seconds) => (seconds >= 1 ? `${NUMBER.format(seconds)} s` : `${NUMBER.format(seconds * 1000)} ms`);
const timesOf = (stages, count = 1) => STAGES.map((name) => [name, stages[`${name}_s`] / count]).filter(([, seconds]) => seconds > 0);
const sum = (times) => times.reduce((total, [, seconds]) => total + seconds, 0);

function bar(times) {
  const total = sum(times);
  const parts = times.map(([name, seconds], index) =>
    svg("rect", { class: `stage-${name}`, x: `${(100 * sum(times.slice(0, index))) / total}%`, width: `${(100 * seconds) / total}%`, height: "100%" }),
  );
  return svg("svg", { "aria-hidden": "true" }, parts);
}

function entry(name, totalS, facts, times) {
  const legend = times.map(([stage, seconds]) => html("span", {}, html("i", { class: `dot stage-${stage}` }), `${stage} ${time(seconds)}`));
  return html(
    "li",
    {},
    html("div", {}, html("b", {}, breakable(name)), ` ${time(totalS)}`, html("p", { class: "quiet" }, facts.filter(Boolean).join(" · "))),
    html("div", {}, bar(times), html("p", { class: "quiet" }, legend)),
  );
}

function modelEntry(model) {
  const times = timesOf(model.totals.stages, model.totals.successes);
  return entry(modelId(model), sum(times), [model.threads && `runs on ${counted(model.threads, "thread")}`], times);
}

function slowEntry(slow) {
  const facts = [
    new Date(slow.time * 1000).toLocaleTimeString(),
    slow.status !== "OK" && words(slow.status.toLowerCase()),
    slow.worker !== null && `${counted(slow.batch_rows, "row")} on worker ${slow.worker}`,
    slow.request_id && `id ${slow.request_id}`,
    slow.trace_id && `trace ${slow.trace_id}`,
  ];
  return entry(slow.version ? `${slow.model}/${slow.version}` : slow.model, slow.total_s, facts, timesOf(slow.stages));
}

export function showTiming({ models, slow_requests, slow_request_ms }) {
  const used = models.filter((model) => model.totals.successes);
  byId("stages").hidden = used.length === 0;
  update(byId("stage-list"), used.map(modelEntry));
  byId("slow").hidden = slow_requests.length === 0;
  setText(byId("slow-bound"), `The latest over ${time(slow_request_ms / 1000)}`);
  update(byId("slow-list"), slow_requests.map(slowEntry));
}
