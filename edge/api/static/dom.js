// Builds elements. A string only ever becomes a text node, whatever it holds.

export const byId = (id) => document.getElementById(id);

const fill = (node, attributes, children) => {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
};

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Leaves alone the children that have not changed, so that a selection or an open menu survives a refresh. */
export function update(parent, children, skip = 0) {
  children.forEach((child, index) => {
    const old = parent.children[index + skip];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length + skip) parent.lastElementChild.remove();
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** `choices` are pairs of value and label. The chosen value stays chosen while it exists. */
export function setChoices(select, choices) {
  const chosen = select.value;
  update(select, choices.map(([value, label]) => html("option", { value }, label)));
  if (select.value !== chosen && choices.some(([value]) => value === chosen)) select.value = chosen;
}

export function showProblem(text) {
  byId("problem").hidden = !text;
  setText(byId("problem"), text);
}

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const figure = (value) => (Number.isFinite(value) ? COMPACT.format(value) : "–");
