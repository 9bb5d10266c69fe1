// #chat lists the chat skills, and #chat/AGENT/SKILL[/CONVERSATION] talks to one.

import { el, empty, link, problemView } from "../dom.js";
import { draft, keepDraft } from "../forms/drafts.js";
import { randomId } from "../forms/repeats.js";
import { valueView } from "../forms/values.js";
import { recall, remember } from "../saved.js";
import { LOST, isAnonymous, me, operate, poll } from "../server.js";
import { Composer } from "./composer.js";
import { Conversations } from "./conversations.js";
import { Transcript, readPage } from "./transcript.js";
import { Turn } from "./turn.js";

const POLL_MS = 3000;

const traits = (skill) => skill["x-agentserve"] ?? {};
// A skill with no docstring is described by its name.
const purpose = (agent, skill) => [skill, agent].find(({ name, description }) => description && description.toLowerCase() !== name.toLowerCase())?.description;

export function view({ parts: [key, id, conversation], agents, leaving }) {
  if (!key) return picker(agents);
  const skill = agents.get(key)?.skills.find((one) => one.id === id && traits(one).chat);
  if (!skill) return [el("h1", {}, "Chat"), empty("There is no such chat skill", "It may need a credential. ", el("a", { href: link("chat") }, "See those that there are."))];
  return new Chat(key, skill, greeting(agents.get(key), skill), conversation || null, leaving).open();
}

function greeting(agent, skill) {
  const guarded = (skill.authentication ?? agent.authentication)?.schemes?.length;
  return guarded && isAnonymous() ? "Sign in first, at the top of the page. What you have typed is kept." : purpose(agent, skill);
}

function picker(agents) {
  const choices = [...agents].flatMap(([key, agent]) =>
    agent.skills.filter((skill) => traits(skill).chat).map((skill) =>
      el("a", { class: "card", href: link("chat", key, skill.id) }, el("strong", {}, `${key}/${skill.id}`), el("span", { class: "soft" }, purpose(agent, skill))),
    ),
  );
  const none = empty("No chat skills", "A chat skill is one whose only required parameter is a ", el("code", {}, "Message"), ", as in ", el("code", {}, "async def chat(message: Message) -> str"), ".");
  const some = [el("p", { class: "prose" }, "Choose a skill to talk to."), el("div", { class: "chat-choices" }, choices)];
  return [el("h1", {}, "Chat"), ...(choices.length ? some : [none])];
}

class Chat {
  #turn = null; // the one under way
  #followed = new Set();
  #seen = null; // the record as it was when the messages were last read
  #reading = 0;
  #title = el("span", { class: "soft" }, "New conversation");
  #fault = el("div");
  #state = el("details", { class: "state", hidden: true }, el("summary", {}, "State"), el("div"));
  #delete = el("button", { type: "button", class: "small danger", hidden: true, click: () => this.#confirm(true) }, "Delete");
  #keep = el("button", { type: "button", class: "small", click: () => this.#confirm(false) }, "Keep it");
  #confirming = el("div", { class: "confirming", hidden: true, role: "group", "aria-label": "Delete the conversation" });

  constructor(agent, skill, description, conversation, leaving) {
    const place = {
      agent,
      conversation,
      parameter: traits(skill).chat.parameter,
      readOnly: Boolean(traits(skill).readOnly),
      address: (id) => link("chat", agent, skill.id, ...(id ? [id] : [])),
      key: (name) => `chat ${name} ${JSON.stringify([agent, skill.id, place.conversation])}`,
    };
    Object.assign(this, { place, skill, leaving });
    const welcome = empty(`Talk to ${agent}`, description ?? "Send a message to begin.");
    if (conversation) welcome.append(el("p", {}, "You have no conversation at this address. A message begins one."));
    this.transcript = new Transcript(place, welcome, leaving);
    this.composer = new Composer(place, skill, { send: (parts, params) => this.#send(parts, params), stop: () => this.#turn?.stop() });
    this.conversations = new Conversations(place, (title) => (this.#title.textContent = title), leaving);
  }

  async open() {
    const [page] = await Promise.all([readPage(this.place.agent, this.place.conversation), this.conversations.load()]);
    if (this.leaving.aborted) return [];
    this.transcript.update(page);
    this.#resume(page.turn);
    poll(() => this.#refresh(), this.leaving, POLL_MS);
    return [this.#layout()];
  }

  #layout() {
    const { agent, address } = this.place;
    const toggle = () => list.setAttribute("aria-expanded", root.classList.toggle("listing"));
    const list = el("button", { type: "button", class: "small list-toggle", "aria-expanded": "false", click: toggle }, "Conversations");
    const heading = el("div", { class: "heading" }, el("div", {}, el("h1", {}, el("span", { class: "soft" }, `${agent} / `), this.skill.id), this.#title), list, this.#delete);
    this.#confirming.append("Delete this conversation and its messages?", el("button", { type: "button", class: "small danger", click: () => this.#erase() }, "Delete it"), this.#keep);
    const begin = el("a", { class: "new", href: address() }, "New conversation");
    const talk = el("div", { class: "talk" }, this.#confirming, this.#state, this.#fault, this.transcript.element, this.composer.element);
    const root = el("div", { class: "chat" }, heading, el("div", { class: "past" }, begin, this.conversations.element), talk);
    root.addEventListener("click", ({ target }) => target.closest(".past a") && root.matches(".listing") && toggle());
    const dragging = (over) => (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      root.classList.toggle("dropping", over);
      if (event.type === "drop") this.composer.attach(event.dataTransfer.files);
    };
    for (const name of ["dragover", "dragleave", "drop"]) root.addEventListener(name, dragging(name === "dragover"));
    // After the shell has put the view in place and focused it. On a phone this would cover the page with a keyboard.
    if (matchMedia("(pointer: fine)").matches) requestAnimationFrame(() => document.activeElement.matches("main, body") && this.composer.focus());
    return root;
  }

  #send(parts, params) {
    const { place } = this;
    const message = { id: randomId(), role: "user", parts };
    if (!place.conversation) {
      place.conversation = randomId();
      history.replaceState(null, "", place.address(place.conversation));
    }
    this.conversations.show({ id: place.conversation, updated: new Date(), task: true }, message);
    this.transcript.dropAbandoned();
    this.#begin({ message, params }, true);
    this.transcript.follow();
  }

  // This tab's own turn is taken up even if it has ended meanwhile, since it may have failed.
  #resume(underWay) {
    const [sent, params] = [recall(this.place.key("sent")), draft(this.place.key("params"))];
    this.#noteSent();
    if (!sent || this.transcript.has(sent.message.id)) return this.#join(underWay);
    const task = sent.message.id === underWay?.message.id ? underWay.task : sent.task;
    // A secret among its parameters was not kept, and without that it would be another call.
    if (task || params?.partial === false) this.#begin({ message: sent.message, params: params?.value, task }, true);
    else this.composer.restore(sent.message);
  }

  #noteSent(sent, params) {
    remember(this.place.key("sent"), sent);
    keepDraft(this.place.key("params"), params, this.skill.input);
  }

  #join(underWay) {
    if (underWay && !this.#followed.has(underWay.task)) this.#begin(underWay, false);
  }

  #begin({ message, params, task }, own) {
    const { place, composer } = this;
    const turn = (this.#turn = new Turn(message, place.agent, this.leaving));
    const note = () => own && (turn.outcome ? this.#noteSent() : this.#noteSent({ message, task: turn.task }, params));
    turn.addEventListener("abandon", () => own && composer.restore(message, turn.problem));
    turn.addEventListener("accepted", () => (this.#followed.add(turn.task), note(), (this.#delete.hidden = false)));
    // A field and never a button, or an Enter that was meant for a message would approve.
    turn.addEventListener("ask", ({ detail: field }) => composer.idle && field.input?.focus({ preventScroll: true }));
    turn.addEventListener("closed", () => composer.focus());
    turn.addEventListener("end", () => {
      note();
      [this.#turn, this.#seen, composer.busy] = [null, null, false];
      this.#refresh();
    });
    note();
    composer.busy = true;
    this.transcript.begin(turn);
    if (task) return turn.follow(task);
    turn.send({ agent: place.agent, skill: this.skill.id, params: { ...params, [place.parameter]: message }, meta: { "x-conversation-id": place.conversation } });
  }

  // Finds what was saved, and turns that were begun elsewhere.
  async #refresh() {
    const { agent, conversation } = this.place;
    if (!conversation || this.#turn) return;
    const reading = ++this.#reading;
    try {
      // Whoever has not signed in has no conversation with a guarded agent.
      const isAbsent = ({ code, status }) => code === "not-found" || (status === 401 && isAnonymous() && !me.refused);
      const record = await operate("conversation.get", { agent, conversation }).catch((problem) => (isAbsent(problem) ? null : Promise.reject(problem)));
      const seen = JSON.stringify(record);
      const page = seen !== this.#seen && (await readPage(agent, record && conversation));
      if (reading !== this.#reading || this.#turn || this.leaving.aborted) return;
      this.#fault.replaceChildren();
      if (record) this.conversations.show(record);
      if (!page) return;
      this.#seen = seen;
      this.#showRecord(record);
      for (const turn of this.transcript.update(page)) turn.notSaved();
      this.#join(page.turn);
    } catch (problem) {
      if (problem instanceof Error) throw problem;
      if (problem.code !== LOST.code) this.#fault.replaceChildren(problemView(problem));
      return problem;
    }
  }

  #showRecord(record) {
    if (!record) {
      this.conversations.forget(this.place.conversation);
      this.#title.textContent = "New conversation";
    }
    this.#delete.hidden = !record;
    this.#state.hidden = !Object.keys(record?.state ?? {}).length;
    if (!this.#state.hidden) this.#state.lastChild.replaceChildren(valueView(record.state, "State"));
  }

  #confirm(asking) {
    this.#confirming.hidden = !asking;
    (asking ? this.#keep : this.#delete).focus();
  }

  async #erase() {
    const { agent, conversation, address, key } = this.place;
    try {
      await operate("conversation.delete", { agent, conversation });
    } catch (problem) {
      if (problem.code !== "not-found") return this.#fault.replaceChildren(problemView(problem));
    }
    this.conversations.forget(conversation);
    for (const name of ["text", "files", "sent", "params"]) remember(key(name), undefined);
    if (!this.leaving.aborted) location.replace(address());
  }
}
