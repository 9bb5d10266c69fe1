// The console is an ordinary client: frames over one WebSocket, each with the user's own credential.

import { number, parse } from "./json.js";

const base = new URL("../..", import.meta.url).href.replace(/\/$/, "");
export const caller = { meta: {}, tenant: "" };

// Who the server takes the caller for. It is filled in before any view is made, and a view is made again when it changes.
//   principal  the subject, or null for an anonymous caller
//   tenant     a string, or null
//   scopes     a list of strings
//   operator   whether it may see and act on everyone's tasks
//   local      whether it is the local user of `agentserve dev`, who needs no credential to list what it owns
//   refused    whether the server refuses the credential, as when it has expired
export const me = { principal: null, tenant: null, scopes: [], operator: false, local: false, refused: false };

// The server cannot tell anonymous callers apart, so it lists nothing as theirs.
export const isAnonymous = () => me.principal === null && !me.local;

export const underDev = document.documentElement.dataset.command === "dev";

export const FINAL = new Set(["result", "accepted", "error"]);
export const LOST = { event: "error", code: "unreachable", detail: "The connection to the server was lost." };
const RETRY_MS = 1000;
// The connection broke, or the server shut down.
export const isCutOff = ({ code }) => [LOST.code, "interrupted"].includes(code);
// A task outlasts its watch, which a proxy's idle limit, a restart or a busy server may end.
export const isPassing = (problem) => isCutOff(problem) || [429, 503].includes(problem.status);
// In milliseconds, and never less than `least`.
export const pauseAfter = (problem, least = RETRY_MS) => Math.max(least, Math.min(3_600_000, 1000 * number(problem?.retry_after ?? 0)));
const listeners = new Map();
let opening = null;
let retry = null;
let lastId = 0;
let longest = {}; // of the frames that were sent for the open calls
let wasLost = false;
let dropping = new AbortController();

// Says "open" when it opens, "lost" each time that it fails, and "back" when it is open again, as after a reload by
// `agentserve dev`. It also says "unauthenticated" when a call gets 401, and "answered" when this page has answered a task.
export const connection = new EventTarget();
const announce = (name) => connection.dispatchEvent(new Event(name));

function connect() {
  opening ??= new Promise((resolve) => {
    const socket = new WebSocket(`${base.replace(/^http/, "ws")}/ws`);
    socket.onopen = () => {
      resolve(socket);
      announce("open");
      if (wasLost) announce("back");
    };
    socket.onmessage = ({ data }) => data.split("\n").filter(Boolean).map(parse).forEach(deliver);
    socket.onclose = () => {
      opening = null;
      wasLost = true;
      clearTimeout(retry);
      retry = setTimeout(connect, RETRY_MS);
      announce("lost");
      [...listeners.keys()].forEach((id) => deliver({ ...LOST, id }));
    };
  });
  return opening;
}

function deliver(frame) {
  // A frame that is too large is skipped unread, and other calls may have begun since. An answer can be given again.
  if (frame.id == null && frame.code === "too-large") {
    frame = { ...frame, id: longest.id, ...(longest.question && { event: "rejected", question: longest.question }) };
    longest = {};
  }
  const id = frame.id ?? lastId; // a frame that could not be read was most likely the last one sent
  const listener = listeners.get(id);
  if (FINAL.has(frame.event)) listeners.delete(id);
  listener?.(frame);
}

// Starts a call, and returns a function that sends its follow-ups.
export function start(frame, listener, credential = caller.meta) {
  const id = ++lastId;
  listeners.set(id, (event) => {
    if (event.event === "error" && event.status === 401 && frame.op !== "caller.get") announce("unauthenticated");
    if (event.event === "result" && frame.op === "task.answer") announce("answered");
    listener(event);
  });
  function send(members) {
    const text = JSON.stringify({ id, ...members });
    if (!listeners.has(longest.id) || text.length >= longest.length) longest = { id, length: text.length, question: members.op === "answer" && members.question };
    return connect().then((socket) => socket.send(text));
  }
  send({ ...frame, meta: { ...credential, ...frame.meta } });
  return send;
}

// Ends every call unheard, so that no reply to one caller is shown to the next, or saved for it.
export function dropCalls() {
  for (const id of listeners.keys()) opening?.then((socket) => socket.send(JSON.stringify({ id, op: "cancel" })));
  listeners.clear();
  dropping.abort();
  dropping = new AbortController();
}

// What `work(signal)` gives. As a call does, it never settles once the calls have been dropped.
export function unlessDropped(work) {
  const { signal } = dropping;
  return work(signal).finally(() => signal.aborted && new Promise(() => {}));
}

export function operate(op, members = {}, credential = caller.meta) {
  return new Promise((resolve, reject) => {
    const settle = (frame) => FINAL.has(frame.event) && (frame.event === "error" ? reject(frame) : resolve(frame.data));
    start({ op, ...members }, settle, credential);
  });
}

// Starts a task, and sends it again under the same `key` until the server has answered, for as long as `isWanted()`.
// `listener` is told each time that it is "unanswered", and then gets one "accepted" or an "error".
export function submit(frame, key, listener, isWanted, resent = false) {
  start({ ...frame, meta: { ...frame.meta, prefer: "respond-async", "idempotency-key": key } }, (reply) => {
    if (reply.repeated && reply.task) return listener({ event: "accepted", data: { id: reply.task } });
    // After a loss, the first copy may still be in the server's hands.
    if (reply.code !== LOST.code && !(resent && [409, 503].includes(reply.status))) return listener(reply);
    listener({ event: "unanswered" });
    setTimeout(() => isWanted() && submit(frame, key, listener, isWanted, true), RETRY_MS);
  });
}

// Gives `listener` each of a task's events once, from the first, through lost connections and restarts, until `signal` aborts.
// The last is a "result" or an "error". An error with no `seq` is the watch's own, such as 404, and not the task's.
export function watch(task, listener, signal) {
  let after = 0;
  let send = null;

  function take(frame) {
    if (FINAL.has(frame.event)) send = null;
    if (signal?.aborted) return;
    if (frame.event === "error" && frame.seq == null && isPassing(frame)) return setTimeout(begin, pauseAfter(frame));
    after = frame.seq ?? after;
    listener(frame);
  }

  function begin() {
    if (!signal?.aborted) send = start({ op: "task.watch", task, after }, take);
  }

  signal?.addEventListener("abort", () => send?.({ op: "cancel" }), { once: true });
  begin();
}

// Runs `refresh` now, then `ms` after each run while the tab is visible, and at once when the tab or the connection is back.
// Runs never overlap. `refresh` shows its own problem, and returns or throws it. Its `retry_after` is waited out, unless the server may be a new one.
// The promise is of the first run's end. With a refused credential there is one run, since each counts as a failed login.
export function poll(refresh, signal, ms = 2000) {
  let timer = null;
  let running = false;
  let again = false;
  let ranRefused = false;
  let notBefore = 0;

  async function run() {
    clearTimeout(timer);
    if (signal.aborted || (again = running)) return;
    running = true;
    let problem;
    const futile = ranRefused && me.refused;
    ranRefused = me.refused;
    try {
      if (!futile) problem = await refresh();
    } catch (thrown) {
      if (thrown instanceof Error) reportError(thrown);
      problem = thrown;
    }
    running = false;
    notBefore = performance.now() + pauseAfter(problem, 0);
    timer = setTimeout(runIfVisible, pauseAfter(problem, again ? 0 : ms));
  }

  const runIfVisible = () => document.hidden || run();
  document.addEventListener("visibilitychange", () => performance.now() < notBefore || runIfVisible(), { signal });
  connection.addEventListener("back", runIfVisible, { signal });
  return run();
}

export const located = (path) => base + path;

// A file is sent as it is, and the browser reads it from the disk in pieces.
export const request = (path, body) => unlessDropped((signal) => fetchText(path, body, signal));

async function fetchText(path, body, signal) {
  const raw = body instanceof File;
  const posted = body && { method: "POST", body: raw ? body : JSON.stringify(body) };
  const headers = { ...caller.meta, ...(body && !raw && { "content-type": "application/json" }) };
  const response = await fetch(base + path, { ...posted, headers, signal, credentials: "same-origin" }).catch(() => Promise.reject(LOST));
  if (response.status === 401) announce("unauthenticated");
  // A proxy's refusal is seldom a problem document.
  if (!response.ok) throw await response.json().catch(() => ({ detail: `${path} answered ${response.status}.` }));
  return response.text();
}
