// Shows the OpenAPI document as a reference.

import { getJson } from "./api.js";
import { breakable, byId, html, setText, showProblem } from "./dom.js";
import { example } from "./examples.js";

const METHOD_TONES = { get: "good", post: "accent", put: "warn", delete: "bad" };

/** The only Markdown in the descriptions is code between backticks. */
const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));
const joined = (parts, separator) => parts.flatMap((part, index) => (index ? [separator, part] : [part]));
const table = (title, rows) => rows.length > 0 && [title && html("h3", {}, title), html("table", {}, rows)];

function typeOf(schema = {}) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").at(-1);
    return html("a", { href: `#${name}` }, name);
  }
  if (schema.anyOf ?? schema.oneOf) return joined((schema.anyOf ?? schema.oneOf).map(typeOf), " | ");
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.contentMediaType) return "bytes";
  if (schema.type === "array") return ["[", typeOf(schema.items), "]"];
  if (schema.properties) return ["{", joined(Object.entries(schema.properties).map(([name, each]) => [name, ": ", typeOf(each)]), ", "), "}"];
  if (schema.additionalProperties) return ["{string: ", typeOf(schema.additionalProperties), "}"];
  return [schema.type ?? "any"].flat().join(" | ");
}

function descriptionOf(schema = {}) {
  const inner = (schema.anyOf ?? schema.oneOf ?? []).find((each) => each.description);
  return schema.description ?? inner?.description;
}

const row = (name, remark, type, description) =>
  html(
    "tr",
    {},
    html("th", { scope: "row" }, html("code", {}, name), " ", html("span", { class: "quiet" }, remark)),
    html("td", {}, html("code", {}, type)),
    html("td", {}, prose(description)),
  );

function operation(given, schemas) {
  const { path, method, summary, description, parameters = [], requestBody, responses, security } = given;
  const parameterRow = (each) =>
    row(each.name, each.in + (each.required ? ", required" : ""), typeOf(each.schema), each.description ?? descriptionOf(each.schema));
  const replyRow = ([status, { content = {}, description: text }]) =>
    row(status, "", joined(Object.values(content).map((each) => typeOf(each.schema)), " | "), text);
  const place = html("div");
  const details = html(
    "details",
    {},
    html(
      "summary",
      {},
      html("span", { class: `badge ${METHOD_TONES[method] ?? "quiet"}` }, method.toUpperCase()),
      html("code", {}, breakable(path)),
      html("span", { class: "quiet" }, summary, security.length ? "" : " · no key"),
    ),
    description && html("p", {}, prose(description)),
    place,
    table("Parameters", parameters.map(parameterRow)),
    table("Body", Object.entries(requestBody?.content ?? {}).map(([type, each]) => row(type, "", typeOf(each.schema)))),
    table("Replies", Object.entries(responses).map(replyRow)),
  );
  const showExample = () =>
    example(given, schemas).then(
      (form) => place.append(form),
      (error) => place.append(html("p", { class: "bad" }, `No example can be made (${error.message}).`)),
    );
  if (requestBody) details.addEventListener("toggle", showExample, { once: true });
  return details;
}

function type([name, schema]) {
  const field = ([key, each]) => row(key, schema.required?.includes(key) ? "required" : "", typeOf(each), descriptionOf(each));
  return html(
    "section",
    { id: name, class: "card type" },
    html("h3", {}, name),
    schema.description && html("p", { class: "quiet" }, prose(schema.description)),
    schema.properties ? table("", Object.entries(schema.properties).map(field)) : html("code", {}, typeOf(schema)),
  );
}

function show(api) {
  const operations = Object.entries(api.paths)
    .flatMap(([path, methods]) => Object.entries(methods).map(([method, each]) => ({ ...each, path, method })))
    .filter(({ method }) => method !== "head")
    .sort((a, b) => a.path.localeCompare(b.path));
  const tagOf = (each) => each.tags?.[0] ?? "Other";
  const heading = (text) => html("div", { class: "heading" }, html("h2", {}, text));
  const href = URL.createObjectURL(new Blob([JSON.stringify(api, null, 2)], { type: "application/json" }));
  setText(byId("facts"), `${api.info.version} · OpenAPI ${api.openapi}`);
  byId("reference").append(
    html("p", {}, prose(api.info.description), " ", html("a", { href, download: "openapi.json" }, "Download openapi.json")),
    html("p", { class: "quiet" }, prose(`\`Authorization: Bearer KEY\`: ${api.components.securitySchemes.bearer.description}`)),
    ...[...new Set(operations.map(tagOf))].sort().flatMap((tag) => [
      heading(tag),
      html("div", { class: "card" }, operations.filter((each) => tagOf(each) === tag).map((each) => operation(each, api.components.schemas))),
    ]),
    heading("Types"),
    ...Object.entries(api.components.schemas).sort(([a], [b]) => a.localeCompare(b)).map(type),
  );
  byId(location.hash.slice(1))?.scrollIntoView();
}

getJson("openapi.json").then(show, (error) => showProblem(`The document cannot be read (${error.message}).`));
