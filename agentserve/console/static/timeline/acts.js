// What a caller can do to a task: answer, signal, cancel, retry and erase. The page offers what applies, and the server decides.

import { el, form, link, problemView, slot } from "../dom.js";
import { confirmed } from "../forms/confirm.js";
import { complaint, field } from "../forms/fields.js";
import { questionForm } from "../forms/questions.js";
import { randomId, singleClick } from "../forms/repeats.js";
import { me, operate } from "../server.js";
import { isFinished } from "../tasks/task.js";
import { isOperated } from "./parts.js";

const keyed = (key) => ({ meta: { "idempotency-key": key } });
const isMine = (task) => !isOperated(task) || me.local || task.owner === null || task.owner === me.principal;

// `skill` is the `x-agentserve` of the task's skill, if that is served.
export function mayRetry(task, skill) {
  const ended = task.status === "failed" || (task.status === "cancelled" && isOperated(task));
  return ended && !task.retried_as && (!skill || Boolean(skill.resume));
}

function signalForm(task, name, { schema, scope }, changed) {
  const heading = el("summary", {}, "Send the signal ", el("code", {}, name));
  if (scope && !me.scopes.includes(scope)) return el("details", {}, heading, el("p", { class: "soft" }, `Only a caller with the scope ${scope} may send it.`));
  const data = field(name, schema, schema, true, task.agent);
  const again = el("button", { type: "button", class: "small", click: () => showSent(false) }, "Send another");
  const sent = el("p", { hidden: true }, el("span", { role: "status" }, "The signal was sent. "), again);
  const submit = el("button", { class: "primary" }, "Send");
  const sending = form(send, {}, data.element, submit);
  let tried = null;

  function showSent(done) {
    [sent.hidden, sending.hidden] = [!done, done];
    if (!done) tried = null;
    (done ? again : submit).focus();
  }

  async function send() {
    try {
      await data.settled();
      const value = data.read() ?? null;
      const text = JSON.stringify(value);
      // A second click, or a repeat after a lost reply, has the same key.
      if (tried?.text !== text) tried = { text, key: randomId() };
      const { key } = tried;
      changed(await operate("task.signal", { task: task.id, name, data: value, ...keyed(key) }));
      data.complain();
      if (tried?.key === key) showSent(true);
    } catch (problem) {
      data.complain(complaint(problem));
    }
  }

  [submit, again].forEach(singleClick);
  return el("details", {}, heading, sending, sent);
}

// `changed` is given the task as an act has left it, and `erased` is called once it is gone.
export function acts(id, changed, erased, leaving) {
  const refusal = el("div");
  const retryKey = randomId();
  const signalForms = new Map();
  const signals = el("div", { class: "card tl-signals", hidden: true });
  let awaitedBefore = new Set();

  async function perform(op, members, then) {
    refusal.replaceChildren();
    try {
      const reply = await operate(op, { task: id, ...members });
      if (!leaving.aborted) then(reply);
    } catch (problem) {
      refusal.replaceChildren(problemView(problem));
      refusal.scrollIntoView({ block: "nearest" });
      changed();
    }
  }

  async function confirm(title, consequence, verb, act) {
    if (await confirmed({ title, verb }, leaving, el("p", {}, consequence))) act();
  }

  const retry = (from) => perform("task.retry", { from, ...keyed(retryKey) }, (task) => (location.hash = link("tasks", task.id)));
  const retryFrom = (step) => confirm(`Retry from “${step.name}”?`, "This step and all later ones run again in a new task, even those that succeeded.", "Retry from there", () => retry(step.id));
  const cancel = () => confirm("Cancel this task?", "Its skill is interrupted and its children are cancelled.", "Cancel the task", () => perform("task.cancel", {}, changed));
  const erase = () => confirm("Delete this task?", "It is stopped, and its input, log and steps are gone for good.", "Delete the task", () => perform("task.delete", {}, erased));

  const offers = (going, retriable) =>
    [
      retriable && el("button", { type: "button", class: "primary", click: () => retry() }, "Retry"),
      going && el("button", { type: "button", click: cancel }, "Cancel"),
      el("button", { type: "button", class: "danger", click: erase }, "Delete"),
    ].map((button) => button && singleClick(button));
  const buttons = slot(offers, "div", { class: "tl-acts" });

  const question = slot((asked, mine, agent) => {
    if (!asked) return null;
    const mayAnswer = asked.scope ? !mine && me.scopes.includes(asked.scope) : mine;
    const answer = async (data) => changed(await operate("task.answer", { task: id, question: asked.id, data }));
    if (mayAnswer) return questionForm({ ...asked, task: id }, answer, agent).element;
    const who = asked.scope ? `Another caller with the scope ${asked.scope} decides this, in their inbox.` : "Only the task's owner may answer.";
    return el("div", { class: "question" }, el("p", {}, asked.text), el("small", {}, who));
  });

  function showSignals(task, skill, steps) {
    const declared = Object.entries(skill?.signals ?? {});
    const awaited = new Set(steps.filter((step) => step.kind === "signal" && step.status === "running").map((step) => step.name));
    if (isFinished(task) && signals.contains(document.activeElement)) signals.closest(".tl-page").focus({ preventScroll: true });
    signals.hidden = isFinished(task) || !declared.length;
    for (const [name, signal] of declared) {
      if (!signalForms.has(name)) signalForms.set(name, signals.appendChild(signalForm(task, name, signal, changed)));
      if (awaited.has(name) && !awaitedBefore.has(name)) signalForms.get(name).open = true;
    }
    awaitedBefore = awaited;
  }

  function show(task, skill, steps) {
    buttons.show(!isFinished(task), mayRetry(task, skill));
    question.show(task.question, isMine(task), task.agent);
    showSignals(task, skill, steps);
  }

  return { buttons: buttons.element, refusal, element: el("div", {}, question.element, signals), retryFrom, show };
}
