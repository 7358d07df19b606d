import {route} from "./dom.js";

// Yields the chunks of a streamed chat completion, and throws the server's errors.
export async function* streamChat(body, signal) {
  const response = await fetch(route("v1/chat/completions"), {
    method: "POST",
    headers: {"content-type": "application/json"},
    body: JSON.stringify({...body, stream: true, return_progress: true, timings_per_token: true}),
    signal,
  });
  if (!response.ok) {
    const answer = await response.json().catch(() => null); // a proxy's is HTML
    throw new Error(answer?.error?.message ?? `status ${response.status}`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection ended before the reply did");
}
