// Keeps a list fresh, at a pace that the server and the caller's rate limits can bear.

import { el, problemView, setText } from "../dom.js";
import { number } from "../json.js";
import { LOST, connection, operate, poll } from "../server.js";

const REST_PER_WORK = 4; // a slow list is read less often, so that it does not keep the server busy
const LONGEST_REST_MS = 10_000;
const LASTING = [400, 401, 403]; // asking again would only use up the allowance of failed logins
const spacings = new Map(); // by op: the milliseconds between requests that leave half of its limit to other clients

// `read(ask)` fetches, with `ask` in place of `operate`, and `show` gets what it gave. `restart()` reads at once, and drops any read
// under way. `explain` may turn a problem into nodes of its own.
export function live(read, show, leaving, explain = () => null) {
  const state = el("span", { class: "liveness" }, "Loading…");
  const trouble = el("div");
  let current = null;
  let notBefore = 0;

  function say(text, problem) {
    setText(state, text);
    state.classList.toggle("on", !problem);
    const shown = problem && problem.code !== LOST.code ? (explain(problem) ?? problemView(problem)) : "";
    if (trouble.textContent !== (shown.textContent ?? "")) trouble.replaceChildren(shown);
  }

  async function refresh(signal) {
    if (performance.now() < notBefore) return;
    const began = performance.now();
    let owed = 0;

    async function ask(op, members) {
      if (signal.aborted) throw LOST;
      try {
        return await operate(op, members);
      } catch (problem) {
        const limits = problem.status === 429 ? (problem.limits ?? []) : [];
        if (limits.length) spacings.set(op, Math.max(...limits.map(({ window, quota }) => (2000 * number(window)) / number(quota))));
        throw problem;
      } finally {
        owed += spacings.get(op) ?? 0;
      }
    }

    try {
      const found = await read(ask);
      if (signal.aborted) return;
      notBefore = performance.now() + Math.max(owed, Math.min(LONGEST_REST_MS, REST_PER_WORK * (performance.now() - began)));
      say(owed ? "Slowed by a rate limit" : "Live");
      show(found);
    } catch (problem) {
      if (problem instanceof Error) throw problem;
      if (signal.aborted) return;
      notBefore = LASTING.includes(problem.status) ? Infinity : performance.now() + owed;
      say(problem.code === LOST.code ? "Reconnecting…" : "Paused", problem);
      return problem;
    }
  }

  function restart() {
    current?.abort();
    current = new AbortController();
    notBefore = 0;
    const signal = AbortSignal.any([leaving, current.signal]);
    return poll(() => refresh(signal), signal);
  }

  connection.addEventListener("back", () => (notBefore = 0), { signal: leaving });
  return { state, trouble, restart };
}

// Up to `most` of the items that `op` lists under `key`, in at most `requests` pages, and the cursor of the rest.
export async function gather(ask, op, key, members, { most, requests }) {
  const items = [];
  let cursor = members.cursor;
  do {
    const page = await ask(op, { ...members, cursor, limit: Math.min(most, 500) });
    items.push(...page[key]);
    cursor = page.next;
  } while (cursor && items.length < most && --requests);
  return { items, next: cursor };
}
