export const count = number => number.toLocaleString("en");

export const counted = (number, noun, plural = `${noun}s`) => `${count(number)} ${number === 1 ? noun : plural}`;

export function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}

export function work(verb, tokens, perSecond) {
  const speed = perSecond ? ` at ${perSecond.toFixed(perSecond < 100 ? 1 : 0)} tokens/s` : "";
  return `${verb} ${count(tokens)}${speed}`;
}

// Describes the work that was done, and leaves out any that was not.
export function speeds(timings) {
  const computed = timings.prompt_n && work("computed", timings.prompt_n, timings.prompt_per_second);
  const generated = timings.predicted_n && work("generated", timings.predicted_n, timings.predicted_per_second);
  return [computed, generated].filter(Boolean).join(", ");
}

// Describes a `prompt_progress`, with the time left.
export function prefill({total, cache, processed, time_ms: milliseconds}) {
  const text = `Reading the prompt: ${count(processed)} of ${count(total)} tokens`;
  if (processed === cache) return text;
  const seconds = milliseconds / 1000 * (total - processed) / (processed - cache);
  return `${text}, about ${seconds < 100 ? `${Math.ceil(seconds)} s` : `${Math.round(seconds / 60)} min`} left`;
}
