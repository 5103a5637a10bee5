// Makes up requests from a model's signature.

import { layOut } from "./format.js";

const MOST_TYPED_VALUES = 1024;
const MOST_FILLED_VALUES = 1 << 24;
const PHOTO = "iVBORw0KGgoAAAANSUhEUgAAABAAAAAQCAIAAACQkWg2AAAAGElEQVR42mNsaGAgCTAxMIxqGNUwXDUAAEK9ASA21xMvAAAAAElFTkSuQmCC";
export const SENTENCE = "The pump runs smoothly again.";
export const QUERY = "Why does the pump overheat?";
export const PASSAGES = ["The canteen opens at noon.", "A blocked filter makes a pump run hot.", "The pump was painted blue in May."];

const sizeOf = (shape) => shape.reduce((product, size) => product * size, 1);
const one = (datatype) => ({ BOOL: true, BYTES: "text" })[datatype] ?? 1;
const nested = (shape, value) => (shape.length ? Array(shape[0]).fill(nested(shape.slice(1), value)) : value);

export const takesPhotos = (task) => task === "image_classifier" || task === "object_detector";
export const isSmall = (model) => model.sample_inputs.every((input) => sizeOf(input.shape) <= MOST_TYPED_VALUES);

function valueFor(model, { name, datatype }) {
  if (!model.handler) return one(datatype);
  if (name !== "data") return "";
  return takesPhotos(model.handler) ? PHOTO : SENTENCE;
}

/** The body for `/infer`. A large input has no data until `withData` gives it some. */
export function inferBody(model) {
  const filled = (input) => ({ ...input, data: Array(sizeOf(input.shape)).fill(valueFor(model, input)) });
  const inputs = model.sample_inputs.map((input) => (sizeOf(input.shape) > MOST_TYPED_VALUES ? input : filled(input)));
  const parameters = model.open_sequences === null ? undefined : { sequence_id: "try", sequence_start: true, sequence_end: true };
  return layOut(JSON.stringify({ parameters, inputs }));
}

/** Each input's nested values, by its name. */
export const plainInputs = (model) =>
  Object.fromEntries(model.sample_inputs.map((input) => [input.name, nested(input.shape, valueFor(model, input))]));

function missingData(inputText) {
  try {
    const input = JSON.parse(inputText);
    if ("data" in input || sizeOf(input.shape) > MOST_FILLED_VALUES) return "";
    return `, "data": ${JSON.stringify(Array(sizeOf(input.shape)).fill(one(input.datatype)))}`;
  } catch {
    return ""; // The server says best what is wrong with it.
  }
}

/** Adds ones to each input that has no `data` key. It only inserts, so every typed character is sent as it is. */
export function withData(text) {
  const open = [];
  let topKey = "";
  return text.replace(/"(?:[^"\\]|\\.)*"|[{}[\]]/g, (token, at) => {
    if (token === "{" || token === "[") open.push(at);
    else if (token[0] === '"') topKey = open.length === 1 ? token : topKey;
    else {
      const start = open.pop();
      if (token === "}" && open.length === 2 && topKey === '"inputs"') return missingData(text.slice(start, at + 1)) + token;
    }
    return token;
  });
}
