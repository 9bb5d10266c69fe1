// A task's children, a page at a time, newest first.

import { badge, card, el, gist, problemView, slot } from "../dom.js";
import { usage } from "../format.js";
import { liveTable } from "../lists/rows.js";
import { LOST, operate, poll } from "../server.js";
import { STATUSES, isFinished, taskLink, took } from "../tasks/task.js";

const PAGE = 25;
const COLUMNS = {
  Task: ({ id }) => taskLink(id),
  Skill: ({ agent, skill }) => `${agent} / ${skill}`,
  Status: ({ status }) => badge(status),
  Took: took,
  Usage: (child) => usage(child.usage),
};

// Nothing is asked for until `wake` says that the task may have new children.
export function childrenCard(parent, leaving) {
  const rows = liveTable("Children", COLUMNS);
  const trouble = slot((problem) => problem && problemView(problem));
  const filter = el("select", { "aria-label": "Children's status", change: () => turnTo([undefined]) }, el("option", { value: "" }, "Any status"), STATUSES.map((status) => el("option", {}, status)));
  const newer = el("button", { type: "button", class: "small", click: () => cursors.length > 1 && turnTo(cursors.slice(0, -1)) }, "Newer");
  const older = el("button", { type: "button", class: "small", click: () => next && turnTo([...cursors, next]) }, "Older");
  const number = el("small");
  const element = card("Children", el("div", { class: "tl-toolbar" }, filter, el("span", { class: "spacer" }), number, newer, older), rows.element, trouble.element);
  let [cursors, next, stale] = [[undefined], null, false];
  element.hidden = true;

  function turnTo(chosen) {
    [cursors, next] = [chosen, null];
    load();
  }

  async function load() {
    const asked = cursors;
    stale = false;
    try {
      const page = await operate("task.list", { parent, status: filter.value || undefined, results: false, limit: PAGE, cursor: asked.at(-1) });
      if (asked !== cursors) return;
      next = page.next;
      stale ||= Boolean(filter.value) || !page.tasks.every(isFinished);
      element.hidden &&= !page.tasks.length;
      rows.show(page.tasks, el("p", { class: "soft" }, "No child on this page has that status."));
      trouble.show(null);
      // Not `disabled`, which would drop the focus.
      [newer.ariaDisabled, older.ariaDisabled] = [cursors.length === 1, !next];
      newer.hidden = older.hidden = number.hidden = cursors.length === 1 && !next;
      number.textContent = `Page ${cursors.length}`;
    } catch (problem) {
      stale = ![401, 403].includes(problem.status);
      if (problem.code !== LOST.code) trouble.show(gist(problem));
      return problem;
    }
  }

  poll(() => stale && load(), leaving, 1500);
  return { element, wake: () => (element.hidden ? load() : (stale = true)) };
}
