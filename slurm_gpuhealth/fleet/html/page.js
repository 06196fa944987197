
// The filter, and what it does to the map and the tables.

const MAX_EXPLAINED = 50;
const placesOf = (element) => element.dataset.nodes.split(" ").filter(Boolean).map(Number);
const listings = [...document.querySelectorAll(".listing:has(table)")].map((card) => ({
  card,
  rows: [...card.querySelectorAll("tr[data-nodes]")].map((row) => ({
    row, own: placesOf(row), late: row.hidden, size: row.querySelector(".count").textContent,
    text: [...row.querySelectorAll("td:not(.count, .nodes, .out)")].map((cell) => cell.textContent).join("\n"),
  })),
}));
let query = null; // the parsed search
let wanted = null; // for each node; null if nothing is filtered
let found = cells;

function listLinks(details) {
  const own = placesOf(details);
  const matching = own.filter((place) => wanted?.[place]);
  details.lastChild.replaceChildren(...(matching.length ? matching : own).map(nodeLink));
}
document.addEventListener("toggle", ({ target }) => target.open && target.dataset.nodes && listLinks(target), true);

function filterTables() {
  for (const { card, rows } of listings) {
    const button = card.querySelector(".all");
    const all = card.classList.contains("whole");
    let shown = 0;
    let passed = 0;
    for (const { row, own, size, text } of rows) {
      const hits = own.filter((place) => wanted?.[place]).length;
      // A row's own words count too, such as an incident's scope.
      const passes = !wanted || hits > 0 || (!found.length && !byId("trouble").checked && query.hasAll(text));
      passed += passes;
      row.hidden = !passes || (!all && rows[shown].late);
      shown += !row.hidden;
      if (row.hidden) continue;
      const some = hits > 0 && hits < own.length;
      row.querySelector(".count").textContent = some ? `${count(hits)} of ${size}` : size;
      row.querySelector(".nodes details")?.toggleAttribute("open", some && hits <= MAX_EXPLAINED);
      row.querySelectorAll("details[open]").forEach(listLinks);
    }
    card.querySelector("table").hidden = !passed;
    card.querySelector(".none").hidden = passed > 0;
    if (button) Object.assign(button, { hidden: shown === passed, textContent: `Show all ${passed} rows` });
  }
}
for (const { card } of listings) {
  card.querySelector(".all")?.addEventListener("click", () => {
    card.classList.add("whole");
    filterTables();
  });
}

function filterMap() {
  const blocks = new Set(found.map((cell) => cell.parentNode.parentNode));
  for (const block of map.children) block.hidden = !blocks.has(block);
  cells.forEach((cell, place) => {
    if (blocks.has(cell.parentNode.parentNode)) cell.classList.toggle("faded", !!wanted && !wanted[place]);
  });
  if (found.length) makeStop(found[0]);
}

function explain(place) {
  const lines = linesOf(place);
  const scores = lines.map(({ line }) => query.score(line));
  const { line, time } = lines[scores.indexOf(Math.max(...scores))];
  return html("li", "", html("span", `sign ${statusOf(place)}`), " ", nodeLink(place),
    ` ${statusOf(place)}${isOut(place) ? ", out" : ""} `,
    line !== names[place] && html("span", "soft", time ? `${when(time)} ${line}` : line));
}

function nameMatches(matching) {
  const trimmed = query.hasWords && nodes.filter((node) => node[5] || node[6]).length;
  byId("found").replaceChildren(
    html("b", "", `${count(matching.length)} of ${count(cells.length)} nodes match`),
    matching.length ? ": " : ".", html("code", "", fold(matching.map((place) => names[place]))));
  byId("caveat").textContent = [
    query.tooMany ? `Only the first ${count(MAX_NAMES)} names count.`
      : query.absent.length && `Not on this page: ${fold(query.absent)}.`,
    matching.length && query.inPart.length && `Found only as part of a longer word: ${query.inPart.join(", ")}.`,
    trimmed && `This page leaves out older events or GPUs of ${count(trimmed)} nodes, so those were not searched.`,
  ].filter(Boolean).join(" ");
  const more = matching.length - MAX_EXPLAINED;
  byId("why").replaceChildren(...matching.slice(0, MAX_EXPLAINED).map(explain),
    more > 0 ? html("li", "soft", `${count(more)} more are on the map.`) : "");
}

let applied = "false ";
function filter() {
  const [text, onlyUnhealthy] = [byId("search").value.trim(), byId("trouble").checked];
  if (applied === `${onlyUnhealthy} ${text}`) return;
  applied = `${onlyUnhealthy} ${text}`;
  query = text || onlyUnhealthy ? parse(text) : null;
  wanted = query && cells.map((_, place) => !(onlyUnhealthy && statusOf(place) === "ok") && query.matches(place));
  const matching = [...cells.keys()].filter((place) => !wanted || wanted[place]);
  found = matching.map((place) => cells[place]);
  byId("matches").hidden = !query;
  document.body.classList.toggle("filtered", !!query);
  if (query) nameMatches(matching);
  filterMap();
  filterTables();
}

// The address holds the filter and the open node, so that Back restores them and a link passes them on.

function remember(node) {
  const state = { node, search: byId("search").value, trouble: byId("trouble").checked && 1 };
  const hash = String(new URLSearchParams(Object.entries(state).filter(([, value]) => value)));
  history.replaceState(null, "", location.href.split("#")[0] + (hash && `#${hash}`));
}

function follow() {
  const state = new URLSearchParams(location.hash.slice(1));
  const node = state.get("node");
  if (!node || state.has("search") || state.has("trouble")) { // a node's link keeps the filter
    byId("search").value = state.get("search") ?? "";
    byId("trouble").checked = state.has("trouble");
  }
  filter();
  if (!node && state.has("search")) byId("nodes").scrollIntoView({ block: "nearest" });
  if (!places.has(node)) return panel.close();
  showNode(places.get(node), (line) => query?.score(line));
  remember(node);
}
addEventListener("hashchange", follow);
panel.addEventListener("close", () => panel.open || remember());
panel.addEventListener("click", ({ target }) => {
  if (target === panel || target.id === "close") panel.close();
});
byId("tools").addEventListener("input", () => {
  filter();
  remember();
});
byId("search").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && found.length) {
    event.preventDefault();
    found[0].click();
  }
});

// The map is one stop for the Tab key; arrows move within it.

let stop = cells[0];
function makeStop(cell) {
  stop.tabIndex = -1;
  stop = cell;
  stop.tabIndex = 0;
}

function pointAt({ target, type }) {
  const place = cells.indexOf(target);
  if (place < 0) return;
  const facts = [statusOf(place), describe(place).reason, isOut(place) && "drained or down"];
  byId("pointed").textContent = `${names[place]}: ${facts.filter(Boolean).join(", ")}`;
  if (type === "focusin") makeStop(target);
}
map.addEventListener("mouseover", pointAt);
map.addEventListener("focusin", pointAt);

map.addEventListener("keydown", (event) => {
  const place = found.indexOf(event.target);
  const elsewhere = (cell) => cell.parentNode !== event.target.parentNode;
  const move = {
    ArrowRight: () => found[place + 1],
    ArrowLeft: () => found[place - 1],
    ArrowDown: () => found.slice(place + 1).find(elsewhere),
    ArrowUp: () => found.slice(0, place).reverse().find(elsewhere)?.parentNode.querySelector("a:not(.faded)"),
    Home: () => found[0],
    End: () => found[found.length - 1],
  }[event.key];
  if (!move || event.altKey || event.metaKey) return;
  event.preventDefault();
  move()?.focus();
});

if (stop) makeStop(stop);
byId("tools").hidden = byId("pointed").hidden = false;
if (Date.now() / 1000 - written >= 7200) byId("age").textContent = `${age(Date.now() / 1000 - written)} ago`;
filterTables();
follow();
