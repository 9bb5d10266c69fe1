import { badge, card, el, form, link, problemView } from "./dom.js";
import { number, parse, pretty } from "./json.js";
import { request } from "./server.js";

function hit(found, agents) {
  const local = agents.get(found.id);
  const title = local ? el("a", { href: link("skill", found.id, local.skills[0].id) }, found.name) : found.name;
  return card(
    null,
    el("h3", {}, title, " ", found.score != null && badge(`score ${number(found.score).toFixed(2)}`)),
    el("p", { class: "prose" }, found.description ?? ""),
    el("details", {}, el("summary", {}, "Record"), el("pre", { tabindex: 0 }, pretty(found))),
  );
}

export function searchView(agents) {
  const query = el("input", { type: "search", "aria-label": "What do you need done?", placeholder: "What do you need done?", required: true });
  const results = el("div", { "aria-live": "polite" });

  async function search() {
    try {
      const reply = parse(await request("/agents/search", { query: query.value, include_metadata: true }));
      const hits = (reply.results ?? reply).map((found) => hit(found, agents));
      results.replaceChildren(...(hits.length ? hits : ["Nothing matches."]));
    } catch (problem) {
      results.replaceChildren(problemView(problem));
    }
  }

  return [
    el("h1", {}, "Search"),
    el("p", { class: "prose" }, "Find an agent by what it does."),
    card(null, form(search, { class: "row" }, query, el("button", { class: "primary" }, "Search"))),
    results,
  ];
}
