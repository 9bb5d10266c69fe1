import { badge, card, el, form, link, problemView, table } from "./dom.js";
import { Output } from "./output.js";
import { operate } from "./server.js";

const when = (time) => new Date(time).toLocaleString();

export async function taskView(id, leaving) {
  const task = await operate("task.get", { task: id });
  if (leaving.aborted) return [];
  const output = new Output().follow(id);
  leaving.addEventListener("abort", () => output.leave());
  return [
    el("h1", {}, el("span", { class: "soft" }, "Task of "), `${task.agent} / ${task.skill}`),
    el("p", { class: "prose" }, `${id}, submitted ${when(task.created)}`),
    card("Events", output.element),
  ];
}

export async function tasksView() {
  const tasks = [];
  const list = el("div");

  async function load(cursor) {
    try {
      const page = await operate("task.list", cursor ? { cursor } : {});
      tasks.push(...page.tasks);
      const rows = tasks.map((task) => [el("a", { href: link("tasks", task.id) }, `${task.agent} / ${task.skill}`), badge(task.status), when(task.created)]);
      const more = page.next && el("button", { click: () => load(page.next) }, "Older");
      list.replaceChildren(rows.length ? table(["Skill", "Status", "Submitted"], rows) : "You have no tasks.", more || "");
    } catch (problem) {
      list.replaceChildren(problemView(problem));
    }
  }

  await load();
  const id = el("input", { type: "search", "aria-label": "Task id", placeholder: "A task's id", required: true });
  const open = () => (location.hash = link("tasks", id.value.trim()));
  return [
    el("h1", {}, "Tasks"),
    el("p", { class: "prose" }, "The list needs a credential. Anyone who has an anonymous task's id can follow it."),
    card("Yours", list),
    card("By id", form(open, { class: "row" }, id, el("button", {}, "Follow"))),
  ];
}
