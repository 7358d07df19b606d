// This shows the words at which the chosen request left an earlier one.

import {byId, make, update} from "./dom.js";

export function showDifference(request) {
  update(byId("difference"), describe(request ?? {}));
}

function describe({difference, no_difference: reason}) {
  if (!difference) return reason ? [make("p", {class: "note"}, reason)] : [];
  const {before, earlier, new: fresh, after} = difference;
  if (!earlier && !fresh) return [make("p", {class: "note"}, "The text is the same, but it was cut into other tokens.")];
  const line = (name, tag, changed) =>
    [make("dt", {}, name), make("dd", {}, visible(before), make(tag, {}, visible(changed)), visible(after))];
  return [make("dl", {}, ...line("Earlier", "del", earlier), ...line("New", "ins", fresh))];
}

const visible = text => text.replaceAll("\n", "↵").replaceAll("\r", "\\r");
