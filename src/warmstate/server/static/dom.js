// Text enters the page as text nodes and attribute values. Only markdown.js writes HTML.

export const byId = id => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const make = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);

export const draw = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export function button(label, onClick, attributes = {}) {
  const element = make("button", {type: "button", ...attributes}, label);
  element.addEventListener("click", onClick);
  return element;
}

// Leaves an unchanged text alone, so that a selection stays and a screen reader keeps quiet.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Replaces the children only if the new ones differ, for the same reason.
export function update(parent, children) {
  const isSame = children.length === parent.children.length
    && children.every((child, place) => child.isEqualNode(parent.children[place]));
  if (!isSame) parent.replaceChildren(...children);
}

// Gives the parent these very children. Those that it has already are not moved, and so keep the focus.
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children].filter(each => !wanted.has(each))) child.remove();
  children.forEach((child, place) => {
    if (parent.children[place] !== child) parent.insertBefore(child, parent.children[place] ?? null);
  });
}

// Returns a stacked bar. `parts` gives an amount for each colour's class.
export function bar(parts, whole) {
  const pieces = Object.entries(parts).map(([kind, amount]) => {
    const piece = make("span", {class: kind});
    piece.style.width = `${100 * amount / Math.max(1, whole)}%`;
    return piece;
  });
  return make("span", {class: "bar", "aria-hidden": true}, ...pieces);
}
