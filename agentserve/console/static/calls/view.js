import { badge, card, el, empty, link, table } from "../dom.js";
import { ago, duration, when } from "../format.js";
import { operate, poll } from "../server.js";
import { secondsTaken, shortId } from "../tasks/task.js";
import { MOST_CALLS, calls, hasEnded, keepLatest, update } from "./history.js";

// A task's own record says how it went, and how long it took whether or not the page was watching.
async function catchUp({ id, task }) {
  try {
    const found = await operate("task.get", { task });
    update(id, { outcome: found.status, code: found.error?.code, seconds: secondsTaken(found) });
  } catch (problem) {
    if ([404, 410].includes(problem.status)) update(id, { task: undefined, code: "the task is gone" });
    else return problem;
  }
}

function outcome(call) {
  // A direct call ends with the page that made it.
  const status = hasEnded(call) || call.task ? call.outcome : "unknown";
  return el("span", {}, badge(status), call.code !== status && el("small", {}, call.code ?? ""));
}

export function view({ leaving }) {
  const list = el("div");
  const clear = el("button", { type: "button", click: forget }, "Clear");
  let updaters = [];

  function row(call) {
    const [time, status, took] = [el("span", { class: "nowrap", title: when(call.at) }), el("span"), el("span", { class: "nowrap" })];
    const task = el("a", { class: "nowrap" });
    updaters.push((latest) => {
      const now = latest.find(({ id }) => id === call.id) ?? call;
      [time.textContent, took.textContent, task.hidden] = [ago(now.at), duration(now.seconds), !now.task];
      status.replaceChildren(outcome(now));
      if (now.task && !task.href) Object.assign(task, { href: link("tasks", now.task), textContent: `task ${shortId(now.task)}` });
    });
    const again = el("a", { href: `${link("skill", call.agent, call.skill)}?call=${call.id}` }, `${call.agent} / ${call.skill}`);
    return [time, again, el("code", { class: "input" }, call.summary), status, took, task];
  }

  function show() {
    updaters = [];
    const rows = calls().map(row);
    const none = empty("No calls yet", "Calls that you make from ", el("a", { href: "#skill" }, "a skill's form"), " are listed here.");
    list.replaceChildren(rows.length ? table(["When", "Skill", "Input", "Outcome", "Duration", "Task"], rows, { class: "stacked calls" }) : none);
    clear.hidden = !rows.length;
    refresh();
  }

  function refresh() {
    const latest = calls();
    updaters.forEach((updater) => updater(latest));
  }

  function forget() {
    keepLatest(0);
    show();
    list.querySelector("a").focus();
  }

  async function catchUpAll() {
    const problems = await Promise.all(calls().filter((call) => call.task && call.seconds == null).map(catchUp));
    refresh();
    return problems.find(Boolean);
  }

  show();
  poll(catchUpAll, leaving);
  return [
    el("h1", {}, "Recent calls"),
    el("p", { class: "prose" }, `The last ${MOST_CALLS} calls from this tab. Choose one to open its form with the same input.`),
    card(null, list),
    clear,
  ];
}
