import OpenAI from "openai";

const client = new OpenAI({ baseURL: given.url, apiKey: "unused" });
const model = "helper";
const said = (content) => ({ model, messages: [{ role: "user", content }] });
const all = async (stream) => {
  const items = [];
  for await (const item of await stream) items.push(item);
  return items;
};
const failure = (promise) => promise.then(() => null, (error) => [error.status ?? null, error.message]);
const final = (request) => client.responses.stream({ model, ...request }).finalResponse();
const text = (response) =>
  response.output.flatMap((item) => (item.type === "message" ? item.content.map((part) => part.text) : [])).join("");
const seen = {};

if (given.resume) {
  seen.rest = await all(client.responses.retrieve(given.resume, { stream: true, starting_after: given.after }));
  seen.whole = text(await client.responses.stream({ response_id: given.resume }).finalResponse());
} else {
  seen.models = (await all(client.models.list())).map((each) => each.id);
  const chunks = await all(client.chat.completions.create({ ...said("hello"), stream: true }));
  seen.chat = chunks.map((chunk) => chunk.choices[0].delta.content ?? "").join("");
  seen.chatTool = (await client.chat.completions.stream(said("tool")).finalMessage()).content;
  seen.chatEarly = await failure(client.chat.completions.create({ ...said("refuse"), stream: true }));
  seen.chatMidway = await failure(client.chat.completions.stream(said("break")).finalMessage());

  const first = await client.responses.create({ model, input: "hello" });
  seen.turns = text(await final({ input: "history", previous_response_id: first.id }));
  for (const input of ["tool", "think", "draw", "ask"]) {
    seen[input] = (await final({ input })).output.map((item) => item.type);
  }
  for (const approve of [true, false]) {
    const asked = await final({ input: "refund" });
    const answer = { type: "mcp_approval_response", approval_request_id: asked.output.at(-1).id, approve };
    seen[`approve ${approve}`] = text(await final({ input: [answer], previous_response_id: asked.id }));
  }
  let id;
  for await (const event of await client.responses.create({ model, input: "slow /never", stream: true })) {
    id ??= event.response.id;
    if (event.type === "response.output_text.delta") await client.responses.cancel(id);
    seen.stopped = event.response?.status;
  }
  seen.early = await failure(client.responses.create({ model, input: "hello", top_logprobs: 2, stream: true }));
  seen.midway = await failure(all(client.responses.create({ model, input: "break", stream: true })));
  seen.midwayHelper = await failure(final({ input: "break" }));
}
console.log(JSON.stringify(seen));
