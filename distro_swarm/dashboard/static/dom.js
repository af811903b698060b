// Builds the page from elements and text nodes, so that a stranger's text can never become markup.

export const byId = (id) => document.getElementById(id);

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const html = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName) {
    old.replaceWith(fresh);
  } else if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else if (!old.isEqualNode(fresh)) {
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
    fill(old, ...fresh.childNodes);
  }
}

// Changes only what differs, so that focus, selection and a half-made click outlive a refresh.
export function fill(target, ...content) {
  const parent = typeof target === "string" ? byId(target) : target;
  const old = [...parent.childNodes];
  const fresh = content.flat().filter(Boolean).map((one) => (one instanceof Node ? one : new Text(one)));
  fresh.forEach((node, index) => (old[index] ? patch(old[index], node) : parent.append(node)));
  for (const node of old.slice(fresh.length)) node.remove();
}
