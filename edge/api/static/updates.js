// The changes to models that have not taken effect: what is loading or has failed, and what is served meanwhile.

import { breakable, byId, html, update } from "./dom.js";
import { duration } from "./format.js";

const versionsText = (versions) => `version${versions.length > 1 ? "s" : ""} ${versions.join(", ")}`;

function entry({ name, state, reason, age_s, served_versions, versions }) {
  const hasFailed = state === "failed";
  const what = hasFailed ? `failed to update ${duration(age_s)} ago.` : `is loading${versions.length ? ` ${versionsText(versions)}` : ""}, for ${duration(age_s)}.`;
  const served = served_versions.length ? `Still serving ${versionsText(served_versions)}.` : "No version of it is served.";
  return html(
    "li",
    { "data-update": name },
    html("span", { class: `badge ${hasFailed ? "bad" : "warn"}` }, state),
    html("div", {}, html("b", {}, breakable(name)), ` ${what} `, html("span", { class: "quiet" }, served), reason && html("p", { class: "bad" }, reason)),
  );
}

export const failedUpdates = (status) => status.updates.filter((each) => each.state === "failed");

export function showUpdates({ updates }) {
  byId("updates").hidden = updates.length === 0;
  update(byId("update-list"), updates.map(entry));
}
