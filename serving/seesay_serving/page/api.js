// Calls v1/answer, and reads its stream of events.

export class KeyWanted extends Error {}

/** Gives the whole reply, and each piece of the answer to `onText` as it comes. */
export async function streamAnswer(request, key, signal, onText) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and fetch takes each character for one.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const body = JSON.stringify({ ...request, stream: true, attention: true });
  const response = await fetch("v1/answer", { method: "POST", headers, body, signal }).catch(() => {
    throw new Error("the server cannot be reached");
  });
  if (response.status === 401) throw new KeyWanted("the server wants an API key");
  if (!response.ok) {
    const refusal = await response.json().catch(() => null); // a proxy's is not JSON
    throw new Error(refusal?.detail ?? `the server replied with status ${response.status}`);
  }
  for await (const event of events(response.body)) {
    if ("answer" in event) return event;
    if ("detail" in event) throw new Error(event.detail);
    onText(event.delta);
  }
  throw new Error("the connection ended before the answer did");
}

async function* events(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
  }
}
