// The page of one task. It asks for what has changed, sooner when the task's events say that something has.

import { card, el, empty, gist, link, problemView, setQuery, slot } from "../dom.js";
import { Chunks } from "../forms/chunks.js";
import { valueView } from "../forms/values.js";
import { LOST, isAnonymous, operate, poll, watch } from "../server.js";
import { isFinished } from "../tasks/task.js";
import { acts, mayRetry } from "./acts.js";
import { Chart } from "./chart.js";
import { childrenCard } from "./children.js";
import { stepDetails } from "./details.js";
import { isOperated } from "./parts.js";
import { Steps, endOf, isGoing } from "./steps.js";
import { summary } from "./summary.js";

const TICK_MS = 250;
const [SOONEST_MS, LATEST_MS] = [400, 4000];
// A long record takes the server long to read, so it gets this many times as long to itself.
const REST = 4;
// Browsers limit how often an address may be replaced, and a held arrow key would exceed that.
const ADDRESS_MS = 150;
const MAKES_CHILDREN = new Set(["submit", "call", "stream", "result"]);

function absence(title, advice) {
  return [el("h1", {}, "Task"), card(null, empty(title, advice, " ", el("a", { href: link("tasks") }, "Go to the list of tasks")))];
}

function unavailable(problem) {
  if (problem.status === 404) return absence("There is no such task", "It may have been deleted or have expired, or it belongs to another caller. Check the id, and who you are signed in as.");
  if (problem.status === 401) return absence("Sign in to see this task", problem.detail);
  return [el("h1", {}, "Task"), problemView(problem)];
}

function taskPage(first, steps, { query, agents, leaving }, changed, erased) {
  const skillOf = () => agents.get(first.agent)?.skills.find((skill) => skill.id === first.skill)?.["x-agentserve"];
  const about = summary(first, Boolean(skillOf()));
  const doing = acts(first.id, changed, erased, leaving);
  const chart = new Chart(query, chosen, leaving);
  const details = stepDetails(() => chart.select(null), doing.retryFrom);
  const children = childrenCard(first.id, leaving);
  const chunks = new Chunks(first.agent, first.skill);
  const truncated = el("p", { class: "soft", hidden: true }, "The task's log is full, so later chunks are not shown.");
  const outcome = slot((given) => given && valueView(task.result, "Result"));
  const output = card("Output", chunks.element, truncated, outcome.element);
  const input = slot((known) => known && card("Input", valueView(steps.input, "Input")));
  const drawing = el("div", {}, chart.toolbar, el("div", { class: "tl-panes" }, chart.element, details.element));
  const stepless = slot((none, finished) => none && empty(finished ? "It took no steps" : "No steps yet", "Steps, sleeps, signals, questions and calls that the skill makes through ", el("code", {}, "ctx"), " are drawn here."));
  let [task, address] = [first, null];

  function chosen() {
    tick();
    clearTimeout(address);
    address = setTimeout(() => leaving.aborted || setQuery(chart.query), ADDRESS_MS);
  }

  function tick() {
    about.show(task);
    details.show(chart.selected, task, endOf(task, steps.outline), isOperated(task) && mayRetry(task, skillOf()));
    const given = task.status === "succeeded" && !(task.result === null && chunks.length);
    outcome.show(given);
    output.hidden = !given && !chunks.length;
  }

  function passTime() {
    tick();
    if (isGoing(task, steps.outline)) chart.draw();
  }

  function show(latest) {
    if (latest.seq < task.seq) return; // an act's reply has overtaken it
    task = latest;
    doing.show(task, skillOf(), steps.outline);
    drawing.hidden = !steps.outline.length;
    stepless.show(drawing.hidden, isFinished(task));
    input.show(steps.input !== undefined);
    chart.show(task, steps);
    // An anonymous caller cannot list, and reaches a child from the step that waits for it.
    if (!isAnonymous() && steps.outline.some((step) => MAKES_CHILDREN.has(step.kind))) children.wake();
    tick();
  }

  function take({ event, data }) {
    if (event === "chunk") return chunks.add(data);
    if (event === "restarted") chunks.clear();
    if (event === "restarted" || event === "truncated") truncated.hidden = event === "restarted";
    changed();
  }

  watch(first.id, take, leaving);
  poll(passTime, leaving, TICK_MS);
  const nodes = [
    el("div", { class: "tl-title" }, about.title, doing.buttons),
    doing.refusal,
    about.element,
    doing.element,
    card("Timeline", drawing, stepless.element),
    el("div", { class: "tl-values" }, output, input.element),
    children.element,
    about.models,
  ];
  return { nodes, show };
}

export async function view({ parts: [id], ...context }) {
  const ending = new AbortController();
  const leaving = AbortSignal.any([context.leaving, ending.signal]);
  const element = el("div", { class: "tl-page", tabindex: -1 });
  const trouble = slot((problem) => problem && problemView(problem));
  const steps = new Steps(id);
  let [page, pause, due, soonest, stale] = [null, 0, 0, 0, true];

  function end(nodes) {
    const focused = element.contains(document.activeElement);
    ending.abort();
    element.replaceChildren(...nodes);
    if (focused) element.focus();
  }

  function changed(task) {
    if (task) page.show(task);
    pause = due = 0;
  }

  const erased = () => end(absence("The task was deleted", "Its input, log and steps are gone."));

  async function refresh() {
    const began = performance.now();
    if (began < Math.max(due, soonest)) return;
    pause = Math.min(LATEST_MS, 1.5 * pause + SOONEST_MS);
    due = began + pause;
    try {
      // A task that a gateway relays may have no steps to ask for.
      stale = (await steps.refresh().catch((problem) => problem.status === 501 || Promise.reject(problem))) || stale;
      soonest = performance.now() + REST * (performance.now() - began);
      if (stale) {
        const task = await operate("task.get", { task: id });
        if (leaving.aborted) return;
        if (!page) element.replaceChildren(trouble.element, ...(page = taskPage(task, steps, { ...context, leaving }, changed, erased)).nodes);
        page.show(task);
        [stale, pause, due] = [false, 0, Math.min(due, began + SOONEST_MS)];
      }
      trouble.show(null);
    } catch (problem) {
      if (problem instanceof Error) throw problem;
      if (leaving.aborted) return;
      const { status, code } = problem;
      if (status === 404 || (!page && [400, 401, 403].includes(status))) end(unavailable(problem));
      else if (!page) element.replaceChildren(...unavailable(problem));
      else if (code !== LOST.code) trouble.show(gist(problem)); // the shell tells of a lost connection
      return problem;
    }
  }

  await poll(refresh, leaving, TICK_MS);
  return [element];
}
