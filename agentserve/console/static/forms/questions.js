// The form that answers one question. `send` takes the answer, and rejects with a problem.

import { el, form } from "../dom.js";
import { draft, keepDraft } from "./drafts.js";
import { complaint, field } from "./fields.js";
import { justNow, singleClick, submits } from "./repeats.js";

export const isApproval = (schema) =>
  schema.anyOf?.[0]?.type === "boolean" && schema.$defs?.Decision?.properties?.approved;
let lastAnswered = 0;

// With the question's `task`, what is typed outlasts a reload. `agent` is the one that a Blob is uploaded for.
export function questionForm({ id, task, text, schema }, send, agent) {
  const approval = isApproval(schema);
  const answer = approval ? field("Note", { type: "string" }, {}, false) : field(text, schema, schema, true, agent);
  const key = task && `answer ${task} ${id}`;
  const kept = key && draft(key)?.value;
  let [sending, edited] = [false, false];
  if (key && kept !== undefined) answer.write(kept);

  async function submit(read) {
    if (sending) return;
    [sending, edited, lastAnswered] = [true, false, Date.now()];
    answer.complain();
    try {
      await answer.settled();
      await send(read());
      if (key) keepDraft(key, undefined);
    } catch (problem) {
      answer.complain(complaint(problem));
    }
    sending = false;
  }

  function value() {
    const given = answer.read();
    if (given === undefined) throw { detail: "It needs a value." };
    return given;
  }

  const decide = (name, approved) => el("button", { type: "button", click: () => submit(() => ({ approved, note: answer.read() })) }, name);
  const buttons = (approval ? [decide("Approve", true), decide("Deny", false)] : [el("button", { class: "primary" }, "Answer")]).map(singleClick);
  const element = approval
    ? el("div", { class: "question approval" }, el("p", {}, text), answer.element, el("div", { class: "row" }, buttons))
    : form(() => submit(value), { class: "question" }, answer.element, buttons);

  element.addEventListener("input", () => {
    edited = true;
    // A question has no name that would mark it as secret, so its words do.
    if (key && !/password|passphrase|secret|token|\bkey\b|\bcode\b|\bpin\b/i.test(text)) keepDraft(key, answer.read(true), schema);
  });
  // The next question takes the focus at once, where a second Enter would answer it unread.
  element.addEventListener("keydown", (event) => {
    if (!submits(event) || event.target.tagName === "BUTTON" || edited || !justNow(lastAnswered)) return;
    event.preventDefault();
    event.stopPropagation();
  }, true);
  return { element, answer };
}
