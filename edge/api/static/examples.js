// For the reference: a request for a route, made for a model that is served, to copy or to send.

import { getJson, hasKey, json } from "./api.js";
import { html, setText } from "./dom.js";
import { layOut } from "./format.js";
import { replyPane } from "./reply.js";
import { inferBody, isSmall, PASSAGES, plainInputs, QUERY, SENTENCE, withData } from "./samples.js";
import { modelId } from "./traffic.js";

const MOST_ARGUMENT_CHARACTERS = 30000;
const hasInputs = (model) => model.sample_inputs && !model.handler.endsWith(".py") && model.handler !== "reranker";
const doing = (task) => (model) => model.task === task && model.is_default;
const predictionBody = (model) => (model.handler ? plainInputs(model).data : plainInputs(model));
/** A pattern of paths, which models fit, and the body for one. Any other route gets its schema's required fields. */
const RECIPES = [
  [/\/infer$/, hasInputs, inferBody],
  [/^\/predictions/, (model) => hasInputs(model) && isSmall(model) && model.open_sequences === null, predictionBody],
  [/^\/v1\/embeddings$/, doing("text_embedder"), ({ name }) => ({ model: name, input: SENTENCE })],
  [/^\/embed$/, doing("text_embedder"), () => ({ inputs: SENTENCE })],
  [/^\/predict$/, doing("text_classifier"), () => ({ inputs: SENTENCE })],
  [/^\/rerank$/, doing("reranker"), () => ({ query: QUERY, texts: PASSAGES })],
  [/^\/v\d\/rerank$/, doing("reranker"), ({ name }) => ({ model: name, query: QUERY, documents: PASSAGES })],
  [/^\/models$/, () => true, ({ name }) => ({ url: name, model_name: `${name}-copy`, initial_workers: 1 })],
  [/^\/models\/{model}(\/{version})?$/, ({ workers }) => workers.length > 0, ({ workers }) => ({ min_worker: workers.length })],
  [/sharedmemory.*\/register$/, () => true, () => ({ key: "/my_region", offset: 0, byte_size: 4096 })],
];
/** Stands in where no model that is served fits a route. */
const ANY_MODEL = { name: "MODEL", version: "1", handler: "", workers: [], open_sequences: null, sample_inputs: [{ name: "x", datatype: "FP32", shape: [1, 4] }] };

function fromSchema(schema, schemas) {
  if (schema.$ref) return fromSchema(schemas[schema.$ref.split("/").at(-1)], schemas);
  if (schema.anyOf) return fromSchema(schema.anyOf[0], schemas);
  const fields = (schema.required ?? []).map((name) => [name, fromSchema(schema.properties[name], schemas)]);
  return schema.enum?.[0] ?? { string: "text", integer: 1, number: 1, boolean: true, array: [] }[schema.type] ?? Object.fromEntries(fields);
}

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function curl(method, path, body, changes) {
  const key = changes ? ' -H "Authorization: Bearer $EDGE_ADMIN_KEY"' : hasKey() ? ' -H "Authorization: Bearer $EDGE_API_KEY"' : "";
  const command = `curl -X ${method} ${shellWord(new URL(path, document.baseURI).href)}${key} --json`;
  // A large tensor is more than one argument may hold.
  return body.length < MOST_ARGUMENT_CHARACTERS ? `${command} ${shellWord(body)}` : `printf %s ${shellWord(body)} |\n  ${command} @-`;
}

export async function example(operation, schemas) {
  const fallback = () => fromSchema(operation.requestBody.content["application/json"]?.schema ?? {}, schemas);
  const [, fits = () => true, bodyFor = fallback] = RECIPES.find(([pattern]) => pattern.test(operation.path)) ?? [];
  const fitting = (await getJson("status")).models.filter((model) => model.state === "ready" && fits(model));
  const [method, changes] = [operation.method.toUpperCase(), Boolean(operation["x-changes-models"])];
  const takesModelQuery = operation.parameters.some((each) => each.in === "query" && each.name === "model");

  const choice = html("select", { "aria-label": "Model" }, fitting.map((model) => html("option", {}, modelId(model))));
  const path = html("input", { class: "path", "aria-label": "Path", spellcheck: "false" });
  const body = html("textarea", { "aria-label": "Request body", spellcheck: "false" });
  const adminKey = html("input", { type: "password", "aria-label": "Admin key", placeholder: "Admin key", autocomplete: "off", hidden: "" });
  const command = html("pre", { class: "command", tabindex: "0", hidden: "" });
  const copy = html("button", { type: "button", class: "plain" }, "Copy as curl");
  const reply = replyPane();
  choice.hidden = !fitting.length || !(takesModelQuery || /model|^\/v1/.test(operation.path));
  // Whatever is typed, the request and its key go to this server.
  const target = () => `./${path.value.trim().replace(/^\//, "")}`;
  const sent = () => (operation.path.endsWith("/infer") ? withData(body.value) : body.value);

  function fill() {
    const model = fitting[choice.selectedIndex] ?? ANY_MODEL;
    const [made, name] = [bodyFor(model), encodeURIComponent(model.name)];
    const query = takesModelQuery && !made.model ? `?model=${name}` : "";
    path.value = operation.path.replace(/{(\w+)}/g, (_, part) => ({ model: name, version: model.version })[part] ?? part) + query;
    body.value = typeof made === "string" ? made : layOut(JSON.stringify(made));
    command.hidden = true;
    reply.clear();
  }

  const note = !fitting.length && "No model that is ready fits this route, so this is only its form.";
  const controls = html("div", { class: "bar" }, choice, adminKey, copy, html("button", {}, "Send"));
  const request = html("div", { class: "request" }, controls, html("div", { class: "fields" }, path, body), html("p", { class: "quiet" }, note));
  const form = html("form", { class: "trial" }, request, reply.element, command);
  choice.addEventListener("change", fill);
  copy.addEventListener("click", () => {
    command.hidden = false;
    setText(command, curl(method, target(), sent(), changes));
    getSelection().selectAllChildren(command);
    // Over plain HTTP there is no clipboard, and the command is left selected.
    navigator.clipboard?.writeText(command.textContent).catch(() => {});
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (changes && !confirm(`${method} ${path.value} changes what this server serves. Send it?`)) return;
    const options = { method, ...json(sent()), ...(changes && { ownKey: adminKey.value }) };
    if ((await reply.send(target(), options)) === 401) adminKey.hidden = false;
  });
  fill();
  return form;
}
