// The box for trying a request.

import { breakable, byId, setChoices, setText } from "./dom.js";
import { replyPane } from "./reply.js";
import { modelId } from "./traffic.js";
import { trialsFor } from "./trials.js";

const [form, choice, way] = ["try", "try-model", "try-way"].map(byId);
const reply = replyPane("try");
/** Every trial that has been shown, with what was typed into it, for as long as that can still be sent. */
const trials = new Map();
let models = [];
let trial = null;

function choose() {
  const model = models.find((each) => modelId(each) === choice.value);
  const ways = model ? trialsFor(model) : [];
  setChoices(way, ways.map(([name]) => [name, name]));
  way.hidden = ways.length < 2;
  byId("try-send").disabled = !model;
  const key = JSON.stringify([choice.value, way.value, way.value === "tensors" && model.sample_inputs.map((input) => input.name)]);
  if (model && !trials.has(key)) trials.set(key, new Map(ways).get(way.value)(model, () => trial === trials.get(key) && form.requestSubmit()));
  if (trial === trials.get(key)) return;
  trial = trials.get(key);
  reply.clear();
  byId("try-fields").replaceChildren(...(trial?.fields.filter(Boolean) ?? []));
  byId("try-path").replaceChildren(...(trial ? breakable(`${trial.action ? "GET" : "POST"} /${trial.path}`) : []));
  setText(byId("try-send"), trial?.action ?? "Send");
  setText(byId("try-hint"), trial?.hint ?? "");
}

export function offerModels(status) {
  models = status.models.filter((model) => model.version);
  const wasOffered = models.some((model) => modelId(model) === choice.value);
  setChoices(choice, models.map((model) => [modelId(model), modelId(model)]));
  const first = ["ready", "on_demand", "loading"].map((state) => models.find((model) => model.state === state)).find(Boolean);
  if (first && !wasOffered) choice.value = modelId(first);
  choose();
}

form.append(reply.element);
choice.addEventListener("change", () => {
  way.replaceChildren();
  choose();
});
way.addEventListener("change", choose);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  const query = trial.query?.();
  reply.send(trial.path + (query ? `?${query}` : ""), trial.request(), trial.draw);
});
