// Draws the live charts.

import { html, svg } from "./dom.js";
import { figure } from "./format.js";

export const HISTORY_S = 300;
const SHORTEST_SPAN_S = 30;
const CHARTS = [
  ["Requests per second", [["answered", "answered", "accent"], ["failed", "failed", "bad"]]],
  ["Latency, ms", [["p50", "median", "accent"], ["p99", "p99", "warn"]]],
  ["Batch size", [["rows", "rows per run", "accent"]]],
  ["Queue depth", [["queued", "waiting", "accent"]]],
];

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value * 0.999999);
}

/** A line and its shading for each stretch of points that have a value. */
function stretches(points, key, place) {
  const found = [[]];
  for (const point of points) {
    if (Number.isFinite(point[key])) found.at(-1).push(place(point.at, point[key]));
    else found.push([]);
  }
  return found.filter((stretch) => stretch.length).map((stretch) => [
    svg("path", { class: "area", d: `M${stretch[0][0]},100 L${stretch.join(" ")} V100 Z` }),
    svg("path", { class: "line", d: `M${stretch[0]} L${stretch.join(" ")}` }),
  ]);
}

function chart([title, series], points) {
  const latest = points.at(-1) ?? { at: 0 };
  const spanS = Math.max(SHORTEST_SPAN_S, latest.at - (points[0]?.at ?? 0));
  const values = points.flatMap((point) => series.map(([key]) => point[key])).filter(Number.isFinite);
  const top = roundUp(Math.max(0, ...values) || 1);
  const place = (at, value) => [100 - (100 * (latest.at - at)) / spanS, 100 - (100 * value) / top].map((each) => each.toFixed(2));
  const legend = series.map(([key, label, tone]) =>
    html("span", {}, html("b", { "data-figure": key }, figure(latest[key])), html("i", { class: `dot ${tone}` }), label),
  );
  // A red line along the axis would read as an alarm.
  const drawn = series.filter(([key]) => key !== "failed" || points.some((point) => point.failed));
  const plot = svg(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("path", { class: "grid", d: "M0,0 H100 M0,50 H100 M0,100 H100" }),
    drawn.map(([key, , tone]) => svg("g", { class: tone }, stretches(points, key, place))).reverse(),
  );
  const labels = (name, texts) => html("div", { class: name }, texts.map((text) => html("span", {}, text)));
  return html(
    "figure",
    { class: "card" },
    html("figcaption", {}, title),
    html("div", { class: "legend" }, legend),
    html("div", { class: "plot" }, labels("y", [top, top / 2, 0].map(figure)), plot, labels("x", [`${Math.round(spanS)} s ago`, "now"])),
  );
}

/** Each point has its time in seconds, `at`, and the figures of `summarise`. */
export const charts = (points) => CHARTS.map((each) => chart(each, points));
