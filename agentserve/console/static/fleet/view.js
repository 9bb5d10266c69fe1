// The devices at a registry's broker, and a call to one or to all of them through its gateway.

import { badge, card, el, empty, form, gist, offer, problemView, setQuery, setText, slot } from "../dom.js";
import { count } from "../format.js";
import { confirmed } from "../forms/confirm.js";
import { draft, keepDraft, withoutSecrets } from "../forms/drafts.js";
import { parameters } from "../forms/fields.js";
import { singleClick } from "../forms/repeats.js";
import { parse } from "../json.js";
import { recall, remember } from "../saved.js";
import { operate, poll } from "../server.js";
import { Broadcast } from "./broadcast.js";
import { agentName, deviceTable, listDevices, matches } from "./devices.js";
import { repliesCard } from "./replies.js";

const TEXTS = ["agent", "find", "presence", "device", "skill"];
const LABEL = "labels.";
const MOST_CHOICES = 200;
const MOST_NAMED = 8;

// The gateway relays no uploads, so a Blob travels inside the call, as a File does.
const withoutUploads = (schema) => parse(JSON.stringify(schema, (name, part) => (name === "x-agentserve-attachment" && part === "blob" ? "file" : part)));

function advice(agents) {
  const has = (test) => [...agents.values()].some(test);
  const registry = el("code", {}, "agentserve registry --console --list-broker --mqtt URL");
  if (has((one) => one["x-agentserve-fleet"]?.devices)) {
    return empty("This server is one device of a fleet", "To see and call them all, open the console of a registry at its broker: ", registry);
  }
  if (has((one) => one["x-agentserve-registry"]) || !agents.size) {
    const scope = el("code", {}, "mqtt:*");
    return empty("No devices that you may see", "Sign in with the admin key, or with a scope such as ", scope, ". A registry lists devices only with ", el("code", {}, "--list-broker"), ".");
  }
  return empty("This server has no fleet", "Start each device with ", el("code", {}, "--device NAME --mqtt URL"), ", and open the console of ", registry);
}

function confirmCall(operation, targets, input, leaving) {
  const names = targets.slice(0, MOST_NAMED).map(({ device }) => device).join(", ");
  const offline = targets.filter(({ online }) => !online).length;
  return confirmed(
    { title: `Call ${operation.name} on ${count(targets.length, "device")}?`, verb: "Call them", kind: "primary" },
    leaving,
    el("p", {}, operation.destructive ? "This skill is destructive." : "This skill is not read-only.", offline > 0 && ` The ${count(offline)} offline will not get it.`),
    el("p", { class: "soft" }, names, targets.length > MOST_NAMED && ` and ${count(targets.length - MOST_NAMED)} more`),
    el("pre", { tabindex: 0 }, JSON.stringify(withoutSecrets(input, operation.input_schema ?? {}, "•••")).slice(0, 2000)),
  );
}

function callCard(state, change, onSent, leaving) {
  const skills = el("select", { id: "fleet-skill", change: () => change({ skill: skills.value }) });
  const timeout = el("input", { type: "number", min: 0.1, step: "any", value: recall("fleet timeout", 30), required: true, input: () => remember("fleet timeout", timeout.value) });
  const [about, fields, trouble] = [el("div"), el("div"), el("div")];
  const everyone = el("button", { type: "button", class: "small", click: () => (change({ device: "" }), submit.focus()) }, "All instead");
  const one = (device, listed) => [el("code", {}, device), listed ? " " : " is not listed. ", everyone];
  const all = (any) => [any ? "Every device that matches the filters. Choose a name to call only that one." : "No device matches the filters."];
  const aim = slot((device, any) => [el("strong", {}, "To: "), ...(device ? one(device, any) : all(any))], "p", { class: "aim" });
  const toggler = el("span");
  const submit = singleClick(el("button", { class: "primary" }));
  let [operation, made, stamp, targets, preparing] = [null, null, null, [], false];
  const draftKey = () => `fleet ${state.agent} ${operation.name}`;
  const busy = () => preparing || Broadcast.latest?.calling || !targets.length || !operation;

  async function send() {
    if (busy()) return;
    preparing = true;
    const [chosen, aimed, toAll] = [operation, targets, !state.device];
    try {
      await made.settled();
      const input = made.read();
      made.complain();
      trouble.replaceChildren();
      if (toAll && !chosen.read_only && !(await confirmCall(chosen, aimed, input, leaving))) return;
      if (leaving.aborted) return;
      const [broadcast, own] = [Broadcast.send(aimed, chosen, input, timeout.value), made];
      const complain = () => own.complain(broadcast.replies.find(({ problem }) => problem?.errors)?.problem.errors);
      broadcast.addEventListener("change", complain, { signal: leaving });
      onSent(broadcast);
    } catch (problem) {
      made.complain(problem.errors);
      trouble.replaceChildren(problemView(problem));
    } finally {
      preparing = false;
      showButton();
    }
  }

  const keep = () => operation && keepDraft(draftKey(), made.read(true), operation.input_schema ?? {});
  const showButton = () => (submit.ariaDisabled = Boolean(busy()));

  function show(operations, matching) {
    targets = matching;
    operation = [({ name }) => name === state.skill, (one) => one.default, () => true].map((test) => operations.find(test)).find(Boolean);
    offer(skills, operations.map(({ name }) => [name, name]), operation?.name ?? "");
    if (operation && stamp !== (stamp = JSON.stringify([state.agent, operation]))) {
      made = parameters(withoutUploads(operation.input_schema ?? {}), state.agent);
      const kept = draft(draftKey())?.value;
      if (kept !== undefined) made.write(kept);
      const traits = ["read_only", "destructive", "task", "streaming"].filter((name) => operation[name]).map((name) => badge(name.replace("_", "-")));
      about.replaceChildren(el("p", { class: "prose" }, operation.description), ...traits);
      fields.replaceChildren(made.element);
      toggler.replaceChildren(made.toggler);
      trouble.replaceChildren();
    }
    aim.show(state.device, targets.length > 0);
    submit.textContent = state.device ? `Call ${state.device}` : `Call ${count(targets.length, "device")}`;
    showButton();
  }

  const picker = el("div", { class: "field" }, el("label", { for: skills.id }, "Skill"), skills, about);
  const actions = el("div", { class: "row" }, submit, el("label", { class: "timeout" }, "Timeout ", timeout, " s"), toggler);
  for (const kind of ["input", "change", "click"]) fields.addEventListener(kind, keep);
  return { element: card("Call", form(send, { "aria-label": "Call" }, aim.element, picker, fields, actions, trouble)), show, showButton };
}

export async function view({ query, agents, leaving }) {
  const state = Object.fromEntries(TEXTS.map((name) => [name, query.get(name) ?? ""]));
  state.labels = new Map([...query].filter(([name]) => name.startsWith(LABEL)).map(([name, value]) => [name.slice(LABEL.length), value]));
  let [entries, described, problem] = [[], {}, null];

  function change(changes) {
    Object.assign(state, changes);
    setQuery([...TEXTS.filter((name) => state[name]).map((name) => [name, state[name]]), ...[...state.labels].map(([key, value]) => [LABEL + key, value])]);
    show();
    if (!("device" in changes || "skill" in changes)) devices.turnTo(0);
    if (changes.device) call.element.scrollIntoView({ block: "nearest" });
    if ("agent" in changes) refresh();
  }

  function toggleLabel(key, value) {
    if (state.labels.get(key) === value) state.labels.delete(key);
    else state.labels.set(key, value);
    change({});
  }

  const agent = el("select", { "aria-label": "Agent", change: () => change({ agent: agent.value, device: "", skill: "" }) });
  const find = el("input", { type: "search", "aria-label": "Find a device", placeholder: "Find a device", value: state.find, input: () => change({ find: find.value }) });
  const presence = el("select", { "aria-label": "Presence", change: () => change({ presence: presence.value }) });
  const labels = el("select", { "aria-label": "Add a label", change: () => labels.value && toggleLabel(...JSON.parse(labels.value)) });
  const [standing, replies, nothing] = [el("p", { class: "standing", role: "status" }), el("div", { class: "replies" }), card(null)];
  const chips = slot((pairs) => pairs.map(chip), "span");
  const trouble = slot((shown) => shown && problemView(shown));
  const unmatched = empty("No device matches", "Remove a filter to see more.");
  const devices = deviceTable(state, change, toggleLabel);
  const call = callCard(state, change, (broadcast) => showReplies(broadcast).scrollIntoView({ block: "nearest" }), leaving);
  const toolbar = el("div", { class: "toolbar" }, agent, find, presence, labels, chips.element);
  const content = el("div", {}, toolbar, el("div", { class: "panes" }, card("Devices", standing, devices.element, unmatched), el("div", {}, call.element, replies)));

  function showReplies(broadcast) {
    broadcast.addEventListener("change", call.showButton, { signal: leaving });
    replies.replaceChildren(repliesCard(broadcast, leaving));
    return replies;
  }

  function showLabels(matching) {
    const pairs = new Set(matching.flatMap((entry) => Object.entries(entry.labels).filter(([key]) => !state.labels.has(key)).map((pair) => JSON.stringify(pair))));
    const choices = [...pairs].slice(0, MOST_CHOICES).sort().map((pair) => [pair, JSON.parse(pair).join("=").slice(0, 60)]);
    offer(labels, [["", "Add a label…"], ...choices], "");
    chips.show([...state.labels]);
  }

  function chip([key, value]) {
    const remove = () => (labels.focus(), toggleLabel(key, value));
    return el("button", { type: "button", class: "label on", "aria-label": `Remove ${key}=${value}`, click: remove }, `× ${key}=${value}`);
  }

  function show() {
    nothing.hidden = !(content.hidden = !entries.length) || Boolean(problem);
    if (!entries.length) {
      const told = advice(agents);
      if (nothing.textContent !== told.textContent) nothing.replaceChildren(told);
      return;
    }
    const own = entries.filter((entry) => entry.agent === state.agent);
    const matching = own.filter((entry) => matches(entry, state));
    const online = matching.filter((entry) => entry.online).length;
    offer(agent, [...new Set([state.agent, ...entries.map((entry) => entry.agent)])].sort().map((id) => [id, agentName(id)]), state.agent);
    offer(presence, [["", "Online or not"], ["online", "Online"], ["offline", "Offline"]], state.presence);
    showLabels(matching);
    const text = `${matching.length < own.length ? `${count(matching.length)} of ` : ""}${count(own.length, "device")}: ${count(online)} online, ${count(matching.length - online)} offline`;
    setText(standing, text);
    devices.show(matching);
    unmatched.hidden = matching.length > 0;
    const operations = described.agent === state.agent ? described.operations : [];
    call.show(operations ?? [], state.device ? own.filter(({ device }) => device === state.device) : matching);
  }

  async function refresh() {
    try {
      entries = await listDevices();
      state.agent ||= entries[0]?.agent ?? "";
      // A caller who is granted one device may not read its agent's entry.
      const sample = entries.find((entry) => entry.agent === state.agent);
      if (sample) described = await operate("agents.get", { entry: sample.id });
      problem = null;
    } catch (fault) {
      problem = fault;
      if ([401, 403].includes(fault.status)) entries = [];
    }
    trouble.show(gist(problem));
    content.classList.toggle("stale", Boolean(problem));
    show();
    return problem;
  }

  await poll(refresh, leaving);
  if (Broadcast.latest) showReplies(Broadcast.latest);
  return [el("h1", {}, "Fleet"), el("p", { class: "prose" }, "The devices at a registry's broker that you are granted."), el("div", { class: "fleet" }, trouble.element, nothing, content)];
}
