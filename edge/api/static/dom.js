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

/** The policy forbids the `style` attribute, but not this. */
export function styled(node, properties) {
  for (const [name, value] of Object.entries(properties)) node.style.setProperty(name, value);
  return node;
}

/** A long name or path, which may wrap after each of its separators. */
export const breakable = (text) => text.split(/(?<=[/_.-])/).flatMap((part, index) => (index ? [html("wbr"), part] : [part]));

function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.nodeType !== Node.ELEMENT_NODE) return old.replaceWith(fresh);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  match(old, [...old.childNodes], [...fresh.childNodes]);
}

function match(parent, olds, children) {
  children.forEach((child, index) => {
    if (!olds[index]) parent.append(child);
    else if (!olds[index].isEqualNode(child)) morph(olds[index], child);
  });
  for (const old of olds.slice(children.length)) old.remove();
}

/**
 * Changes only what differs, so that the focus, a selection or an open menu survives a refresh. An element that stays
 * keeps its listeners, so listen on `parent`. It cannot carry over what `styled` sets.
 */
export const update = (parent, children, skip = 0) => match(parent, [...parent.children].slice(skip), children);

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
  if (byId("problem").textContent !== text) byId("problem").replaceChildren(...breakable(text));
}
