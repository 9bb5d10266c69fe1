// The unmodified clients, as a page would hold them. A test's own lines follow this.
import assert from "node:assert/strict";
import { existsSync, writeFileSync } from "node:fs";
import * as agUi from "@ag-ui/client";
import * as ai from "ai";

const same = assert.deepEqual;
const touch = (name) => writeFileSync(name, "");
const keyOf = (key) => (key ? { authorization: `Bearer ${key}` } : {});

async function until(condition) {
  for (const deadline = Date.now() + 120_000; !(await condition()); ) {
    assert(Date.now() < deadline, `gave up waiting for ${condition}`);
    await new Promise((resolve) => setTimeout(resolve, 10));
  }
}

// Copies on each write, as React's does.
class State {
  status = "ready";
  constructor(messages) { this.messages = structuredClone(messages); }
  pushMessage(message) { this.messages = [...this.messages, structuredClone(message)]; }
  popMessage() { this.messages = this.messages.slice(0, -1); }
  replaceMessage(index, message) { this.messages = this.messages.with(index, structuredClone(message)); }
  snapshot(thing) { return structuredClone(thing); }
}

class Chat extends ai.AbstractChat {
  constructor({ agent = "helper", key, query = "", messages = [], ...options } = {}) {
    const api = `${given.url}/-/vercel/${agent}`;
    super({
      transport: new ai.DefaultChatTransport({ api: api + query, headers: keyOf(key) }),
      sendAutomaticallyWhen: ai.lastAssistantMessageIsCompleteWithApprovalResponses,
      state: new State(messages),
      onFinish: () => this.responses++,
      ...options,
    });
    this.responses = 0;
    this.halt = () => fetch(`${api}/${this.id}/stop`, { method: "POST", headers: keyOf(key) });
  }

  // The last message's parts, each in a few words.
  get shown() {
    const parts = (this.lastMessage?.parts ?? []).filter((part) => part.type !== "step-start");
    return parts.map((part) => part.text ?? [part.type, part.state].join(" ").trim());
  }

  async say(text, more) {
    await this.sendMessage({ text, ...more });
    assert.ifError(this.error);
    return this.shown;
  }

  async decide(approved, reason) {
    const { approval } = this.lastMessage.parts.find((part) => part.state === "approval-requested");
    const before = this.responses;
    await this.addToolApprovalResponse({ id: approval.id, approved, reason });
    await until(() => this.responses > before);
    assert.ifError(this.error);
    return this.shown;
  }
}

class Thread extends agUi.HttpAgent {
  constructor({ agent = "helper", key, ...options } = {}) {
    super({ url: `${given.url}/-/ag-ui/${agent}`, headers: keyOf(key), ...options });
    this.halt = () => fetch(`${this.url}/${this.threadId}/stop`, { method: "POST", headers: keyOf(key) });
    this.subscribe({ onEvent: ({ event }) => void (this.last = event) });
  }

  // The messages since the user's last, each in a few words.
  get shown() {
    const reply = this.messages.slice(this.messages.findLastIndex((one) => one.role === "user") + 1);
    return reply.flatMap((one) => [
      ...(one.content ? [one.activityType ?? one.content] : []),
      ...(one.toolCalls ?? []).map((call) => call.function.name + call.function.arguments),
    ]);
  }

  async again(parameters) {
    await this.runAgent(parameters);
    return this.shown;
  }

  say(content) {
    this.addMessage({ id: crypto.randomUUID(), role: "user", content });
    return this.again();
  }

  answer(payload, status = "resolved") {
    return this.again({ resume: [{ interruptId: this.pendingInterrupts[0].id, status, payload }] });
  }
}
