// This renders a reply's Markdown. HTML in it stays text, and it can load nothing.
// markdown-it.js is dist/browser/markdown-it.esm.min.mjs of the npm package, without its source map's line.

import MarkdownIt from "./markdown-it.js";
import {make} from "./dom.js";

const COPIED_MS = 1500;

const markdown = new MarkdownIt({html: false, breaks: true}).disable("image");
markdown.core.ruler.push("for the page", ({tokens}) => {
  for (const token of tokens.flatMap(each => [each, ...(each.children ?? [])])) {
    if (token.type === "link_open") token.attrs.push(["target", "_blank"], ["rel", "noopener noreferrer"]);
    // The page's security policy forbids a style attribute, which is how a table's cells are aligned.
    const style = token.attrGet("style");
    if (style) token.attrs = [["class", style.replace("text-align:", "align-")]];
  }
});
for (const rule of ["fence", "code_block"]) {
  const render = markdown.renderer.rules[rule];
  markdown.renderer.rules[rule] = (...given) =>
    `<div class="code"><button type="button" class="copy">Copy</button>${render(...given)}</div>`;
}

export function markdownView(attributes) {
  const view = make("div", attributes);
  view.addEventListener("click", ({target}) => target.matches("button.copy") && copy(target));
  return view;
}

// Blocks that have not changed stay, and with them a selection and the focus, while a reply grows.
export function showMarkdown(view, text) {
  const template = document.createElement("template");
  template.innerHTML = markdown.render(text);
  const blocks = [...template.content.children];
  const changed = blocks.findIndex((block, place) => !block.isEqualNode(view.children[place]));
  const kept = changed < 0 ? blocks.length : changed;
  for (const old of [...view.children].slice(kept)) old.remove();
  view.append(...blocks.slice(kept));
}

// `navigator.clipboard` exists only under HTTPS and on localhost, and this page is often served without either.
function copy(button) {
  const code = button.nextElementSibling;
  const write = event => {
    event.clipboardData.setData("text/plain", code.textContent);
    event.preventDefault();
  };
  document.addEventListener("copy", write);
  getSelection().selectAllChildren(code);
  button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  document.removeEventListener("copy", write);
  setTimeout(() => button.replaceChildren("Copy"), COPIED_MS);
}
