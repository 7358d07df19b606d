// Text only ever enters the page as text nodes and attribute values.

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

// Returns a stacked bar. `parts` gives an amount for each colour's class.
export function bar(parts, whole) {
  const pieces = Object.entries(parts).map(([kind, amount]) => {
    const piece = make("span", {class: kind});
    piece.style.width = `${100 * amount / Math.max(1, whole)}%`;
    return piece;
  });
  return make("span", {class: "bar", "aria-hidden": true}, ...pieces);
}

// Returns a route's URL. A relative one would inherit the page's password, which `fetch` refuses.
export const route = path => new URL(path, location.origin + location.pathname);
