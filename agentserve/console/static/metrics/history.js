// The server keeps only running counts, so their history is gathered here, from when the view is first opened.
//
// A series is a list of `[from, to, figures]` in milliseconds. That of ALL has every span that was observed, even an idle one.

import { account } from "../account.js";
import { recall, remember } from "../saved.js";
import { poll, request } from "../server.js";
import { ALL, add, bySkill, byTransport, read, since } from "./figures.js";

const KEPT_MS = 3600_000;
const MOST_SPANS = 6000;
const EVERY_MS = 2000;
const UNWATCHED_MS = 10_000;

// Joins the neighbours that together are shortest, so that time gets coarser and no count is lost.
function shorten(series, most) {
  while (series.length > most) {
    const joint = (index) => series[index + 1][1] - series[index][0];
    let best = 0;
    for (let index = 1; index < series.length - 1; index++) if (joint(index) < joint(best)) best = index;
    const [[from, , earlier], [, to, later]] = series.slice(best, best + 2);
    series.splice(best, 2, [from, to, add(earlier, later)]);
  }
}

// Says "change" after each reading. `latest` is the last good one, and `problem` is why the very last failed.
class History extends EventTarget {
  latest = null;
  problem = null;
  #series;
  #watched = null;
  #polling = new AbortController();

  constructor() {
    super();
    const { latest = null, skills = [], transports = [] } = recall("metrics", {});
    this.latest = latest;
    this.#series = { skills: new Map(skills), transports: new Map(transports) };
  }

  // Reads often until `leaving` aborts, and seldom from then on.
  watch(leaving) {
    this.#watched = leaving;
    leaving.addEventListener("abort", () => this.#watched === leaving && this.#pace(UNWATCHED_MS));
    return this.#pace(EVERY_MS);
  }

  stop() {
    this.#watched = null;
    this.#polling.abort();
  }

  #pace(ms) {
    this.#polling.abort();
    const { signal } = (this.#polling = new AbortController());
    return poll(() => this.#refresh(signal), signal, ms);
  }

  async #refresh(signal) {
    if (this.#watched.aborted && this.problem?.status === 404) return this.stop();
    try {
      const asked = Date.now();
      const text = await request("/metrics");
      const reading = { asked, time: Date.now(), ...(await read(text)) };
      if (signal.aborted) return;
      this.#take(reading);
      this.problem = null;
    } catch (problem) {
      if (problem instanceof Error) throw problem;
      this.problem = problem;
    }
    this.dispatchEvent(new Event("change"));
    return this.problem;
  }

  #take(reading) {
    const before = this.latest;
    const started = reading.gauges.start_time_seconds * 1000;
    this.latest = reading;
    if (before && before.time < reading.time) {
      // A restart counts from zero. Any other start is another replica's, whose counts cannot be compared.
      if (started === before.gauges.start_time_seconds * 1000) this.#record(before.time, reading.time, since(before.rows, reading.rows));
      else if (before.asked < started && started < reading.time) this.#record(Math.max(started, before.time), reading.time, reading.rows);
    }
    remember("metrics", { latest: reading, skills: [...this.#series.skills], transports: [...this.#series.transports] });
  }

  #record(from, to, rows) {
    if (!rows) return;
    const groups = { skills: new Map([[ALL, {}], ...bySkill(rows)]), transports: byTransport(rows) };
    for (const [kind, all] of Object.entries(this.#series)) {
      for (const [name, figures] of groups[kind]) all.set(name, [...(all.get(name) ?? []), [from, to, figures]]);
      const most = kind === "skills" ? Math.max(4, MOST_SPANS / all.size) : 60;
      for (const [name, series] of all) {
        while (series[0]?.[1] < to - (kind === "skills" ? KEPT_MS : 60_000)) series.shift();
        if (!series.length) all.delete(name);
        else if (name !== ALL) shorten(series, most);
      }
    }
  }

  // When the observed time begins.
  get began() {
    return this.#series.skills.get(ALL)?.[0][0] ?? this.latest.time;
  }

  // For each of `length` steps from `from`: the figures, and the minutes of it that were observed.
  steps(name, from, step, length) {
    const steps = Array.from({ length }, () => ({ figures: {}, minutes: 0 }));
    const spread = (series = [], give) => {
      for (const [start, end, figures] of series) {
        for (let index = Math.max(0, Math.floor((start - from) / step)); index < length && from + index * step < end; index++) {
          const overlap = Math.min(end, from + (index + 1) * step) - Math.max(start, from + index * step);
          give(steps[index], overlap, figures, overlap / (end - start));
        }
      }
    };
    spread(this.#series.skills.get(ALL), (one, overlap) => (one.minutes += overlap / 60_000));
    spread(this.#series.skills.get(name), (one, overlap, figures, share) => add(one.figures, figures, share));
    return steps;
  }

  // Calls a minute over the last minute, by name. Null until there are two readings.
  rates(kind) {
    const from = this.latest.time - 60_000;
    const [{ minutes }] = this.steps(ALL, from, 60_000, 1);
    const within = (sum, [start, end, { calls = 0 }]) => sum + (calls * Math.max(0, end - Math.max(start, from))) / (end - start);
    return (name) => (minutes ? (this.#series[kind].get(name) ?? []).reduce(within, 0) / minutes : null);
  }
}

let gathered = null;

export const callersHistory = () => (gathered ??= new History());

// It may name agents that the next caller must not know of.
account.addEventListener("leave", () => {
  gathered?.stop();
  gathered = null;
});
