// The schedules that the caller may see, with their next and last runs.

import { badge, card, el, empty, link, problemView, setQuery, setText } from "../dom.js";
import { ago, clipped, count, duration, when } from "../format.js";
import { singleClick } from "../forms/repeats.js";
import { gather, live } from "../lists/live.js";
import { liveTable, oneLine } from "../lists/rows.js";
import { isAnonymous, me, operate } from "../server.js";
import { creation, schedulable } from "./create.js";

const READ = { most: 2000, requests: 4 };
const BATCH = 100;

const code = (text) => el("code", {}, text);
const nameOf = ({ agent, skill }) => `${agent} / ${skill}`;
const howToHaveOne = () => ["Give a skill ", code("schedule=Schedule(...)"), " to run it by the clock, or ", code("schedulable=True"), " to let its callers schedule it."];

function rule({ cron, every, at, tz, overlap }) {
  const notes = [cron && tz, overlap === "allow" && "runs may overlap"].filter(Boolean).join(", ");
  return [cron ? code(cron) : at ? `Once, ${when(at)}` : `Every ${duration(every)}`, el("small", {}, notes)];
}

function lastRun({ task, last, skipped }) {
  const run = !last ? el("span", { class: "soft" }, "None yet") : last.status ? el("a", { href: link("tasks", task) }, ago(last.time)) : ago(last.time);
  return [
    run,
    " ",
    last && (last.status ? badge(last.status) : el("span", { class: "soft" }, "(its task is deleted)")),
    el("small", {}, when(last?.time)),
    skipped && el("small", { class: "skipped" }, `Skipped ${when(skipped.due)}: ${clipped(skipped.detail)}`),
  ];
}

export function view({ query, agents, leaving }) {
  const heading = el("div", { class: "list-heading" }, el("h1", {}, "Schedules"));
  if (isAnonymous()) {
    const none = empty("Sign in to see your schedules", "A schedule runs as the caller who made it, so an anonymous caller can have none.");
    return [heading, el("p", { class: "prose" }, "Skills that run by the clock."), card(null, none)];
  }

  let [schedules, cut, room] = [[], false, BATCH];
  let creating = query.get("new"); // the name of the skill in the form, while that is open
  let doomed = null; // the id of the one whose deletion waits for a second press
  const [editor, news] = [el("div"), el("div", { class: "schedule-news", role: "status" })];
  const add = el("button", { type: "button", class: "primary", click: () => edit(schedulable(agents)[0]?.name ?? null)?.focus() }, "New schedule");
  const search = el("input", { type: "search", "aria-label": "Filter schedules", placeholder: "Filter by skill, owner or parameters", value: query.get("q"), input: refilter });
  const summary = el("span", { class: "soft" });
  const tools = el("div", { class: "toolbar schedule-tools", hidden: true }, search, summary);
  const more = el("button", { type: "button", hidden: true, click: () => ((room += BATCH), draw()) }, "Show more");

  const rows = liveTable("Schedules", {
    Skill: (one) => [el("a", { href: link("skill", one.agent, one.skill) }, nameOf(one)), el("small", {}, Object.keys(one.params).length > 0 && code(clipped(JSON.stringify(one.params))))],
    Rule: rule,
    "Next run": ({ next }) => (next ? [new Date(next) > Date.now() ? ago(next) : "Due", el("small", {}, when(next))] : el("span", { class: "soft" }, "None left")),
    "Last run": lastRun,
    "Made by": ({ declared, owner, expires }) => (declared ? "The skill's code" : [me.local ? "You" : oneLine(owner), el("small", { title: when(expires) }, `Lapses ${ago(expires)}`)]),
    Action: ({ id, declared }) => !declared && singleClick(el("button", { type: "button", class: "small danger", click: () => remove(id), blur: spare }, doomed === id ? "Really delete" : "Delete")),
  });

  function spare() {
    if (doomed === null) return;
    doomed = null;
    queueMicrotask(draw); // the blur may come from a draw that is under way
  }

  async function remove(id) {
    doomed = doomed === id ? null : id;
    if (doomed) return draw();
    try {
      await operate("schedule.delete", { schedule: id }).catch((problem) => problem.status === 404 || Promise.reject(problem));
      news.replaceChildren("Deleted. Its tasks stay.");
      schedules = schedules.filter((one) => one.id !== id);
      list.restart();
    } catch (problem) {
      news.replaceChildren(problemView(problem));
    }
    draw();
  }

  const keepAddress = () => setQuery({ ...(search.value && { q: search.value }), ...(creating !== null && { new: creating }) });

  function refilter() {
    room = BATCH;
    keepAddress();
    draw();
  }

  function pick(name) {
    creating = name;
    keepAddress();
  }

  // Opens the form at that skill and gives its first control, or with null closes it.
  function edit(name) {
    const choices = schedulable(agents);
    pick(choices.length ? name : null);
    const made = creating === null ? null : creation(choices, name, pick, finish);
    editor.replaceChildren(made?.element ?? "");
    add.hidden = Boolean(made) || !choices.length;
    return made?.picker;
  }

  function finish(made) {
    if (leaving.aborted) return; // the address is another view's by now
    edit(null);
    add.focus();
    if (!made) return;
    news.replaceChildren(`Scheduled ${nameOf(made)}. Its next run is ${when(made.next)}.`);
    list.restart();
  }

  function draw() {
    const words = search.value.trim().toLowerCase();
    const matching = schedules.filter((one) => !words || [nameOf(one), one.owner, JSON.stringify(one.params)].some((part) => part?.toLowerCase().includes(words)));
    const canCreate = schedulable(agents).length > 0;
    const advice = canCreate ? ["Choose New schedule to run a skill by the clock."] : howToHaveOne();
    rows.show(matching.slice(0, room), schedules.length ? empty("No schedule matches", "Change or clear the filter.") : empty("No schedules yet", ...advice));
    const total = `${count(schedules.length, "schedule")}${cut ? ", and more that are not listed" : ""}`;
    setText(summary, words ? `${count(matching.length)} of ${total}` : total);
    tools.hidden = !schedules.length && !search.value;
    more.hidden = matching.length <= room;
    add.hidden = creating !== null || !canCreate;
  }

  function show({ items, next }) {
    // Not by the next run, or the rows would change places at each firing.
    [schedules, cut] = [items.sort((a, b) => nameOf(a).localeCompare(nameOf(b)) || a.id.localeCompare(b.id)), Boolean(next)];
    rows.element.hidden = false;
    draw();
  }

  // A server has the operation only if one of its skills can have a schedule.
  function explain({ code }) {
    if (code !== "malformed") return null;
    rows.element.hidden = tools.hidden = add.hidden = more.hidden = true;
    return empty("No skill of this server has schedules", ...howToHaveOne());
  }

  const list = live((ask) => gather(ask, "schedule.list", "schedules", me.operator ? { owner: "*" } : {}, READ), show, leaving, explain);
  heading.append(list.state, el("span", { class: "spacer" }), add);
  edit(creating);
  list.restart();
  const about = me.operator ? "Callers' schedules, and those that the skills declare in code." : "Your schedules. Only an operator sees those that the skills declare in code.";
  return [heading, el("p", { class: "prose" }, about), editor, tools, card(null, list.trouble, rows.element, more), news];
}
