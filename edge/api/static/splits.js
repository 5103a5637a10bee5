// The models whose requests are shared among versions or copied to a shadow, and how each shadow compares.

import { breakable, byId, html, update } from "./dom.js";
import { counted, duration, figure } from "./format.js";

const percent = (share) => `${Number((100 * share).toPrecision(3))}%`;

/** Rounds down, so that one difference in many never shows as 100%. */
const agreement = ({ compared, differing }) => `${Math.floor((1000 * (compared - differing)) / compared) / 10}% agree`;

function share(version, now, weight) {
  const isDown = weight > 0 && !now;
  return html(
    "div",
    { class: "share" },
    html("span", {}, `version ${version}`),
    html("progress", { value: now, max: 1, "aria-label": `Share of version ${version}` }),
    html("span", { class: isDown ? "warn" : "" }, percent(now), isDown && " (not ready)"),
  );
}

function comparison(shadow) {
  const { version, compared, differing, changed_top_class, largest_error, dropped, open, last_problem } = shadow;
  const side = (name, { failures, latency_s }) =>
    html("tr", {}, html("th", {}, name), [figure(failures), figure((1000 * latency_s) / compared)].map((text) => html("td", { class: "number" }, text)));
  const facts = [
    `${compared} compared`,
    differing && `${differing} differ`,
    changed_top_class && `${counted(changed_top_class, "top class change")}`,
    compared && `largest error ${largest_error.toPrecision(2)}`,
    `${dropped} not copied`,
    open && `${open} waiting`,
  ];
  const tone = differing || shadow.copies.failures ? "bad" : compared ? "good" : "quiet";
  return [
    html(
      "p",
      {},
      `Shadow: version ${version} `,
      html("span", { class: `badge ${tone}` }, compared ? agreement(shadow) : "nothing compared"),
      html("span", { class: "quiet" }, ` ${facts.filter(Boolean).join(" · ")}`),
    ),
    last_problem && html("p", { class: "bad" }, `Latest: ${last_problem}`),
    html(
      "table",
      {},
      html("thead", {}, html("tr", {}, html("th"), ["Failed", "Mean latency, ms"].map((title) => html("th", { class: "number" }, title)))),
      html("tbody", {}, side("Live", shadow.live), side("Shadow", shadow.copies)),
    ),
  ];
}

function entry({ name, weights, shares, lease_s, shadow }) {
  const versions = Object.keys({ ...weights, ...shares });
  return html(
    "div",
    { "data-split": name },
    html("p", {}, html("b", {}, breakable(name)), lease_s !== null && html("span", { class: "quiet" }, ` on trial: undone in ${duration(lease_s)} unless renewed`)),
    versions.map((version) => share(version, shares[version] ?? 0, weights[version])),
    shadow && comparison(shadow),
  );
}

export function showSplits({ traffic }) {
  byId("splits").hidden = traffic.length === 0;
  update(byId("split-list"), traffic.map(entry));
}
