"use strict";
// The nodes' details, and the panel that shows one node. search.js and page.js follow this file.
// Other people's text goes into the page through append() and textContent alone.
const byId = (id) => document.getElementById(id);
const { time: written, texts, nodes } = JSON.parse(byId("details").textContent); // as details.py packs them
const map = byId("map");
const panel = byId("panel");
const cells = [...map.querySelectorAll("a")]; // in the order of `nodes`
const names = cells.map((cell) => decodeURIComponent(cell.hash.slice("#node=".length)));
const places = new Map(names.map((name, place) => [name, place]));
const statusOf = (place) => cells[place].classList[0];
const isOut = (place) => cells[place].hasAttribute("data-out");
function blockOf(place) {
  const [name, state] = cells[place].parentNode.previousSibling.children;
  return state.textContent ? `${name.textContent} (${state.textContent})` : name.textContent;
}
const clock = new Intl.DateTimeFormat(undefined, {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23",
});
const when = (seconds) => clock.format(seconds * 1000);
const count = (number) => number.toLocaleString("en");
function age(seconds) {
  const [size, unit] = seconds >= 172800 ? [86400, "days"] : seconds >= 7200 ? [3600, "hours"] : [60, "min"];
  return `${Math.floor(seconds / size)} ${unit}`;
}
const degrees = (celsius) => (celsius === null ? "" : `${celsius} °C`);

function fill(made, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter(Boolean));
  return made;
}
const html = (tag, classes, ...children) =>
  fill(document.createElement(tag), { class: classes }, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const nodeLink = (place) => fill(document.createElement("a"), { href: cells[place].hash }, [names[place]]);

// Unpack a node into the words that its panel shows. A search reads the same words.
function describe(place) {
  const [[facts = []], marks, [heat], gpus, events, moreEvents, moreGpus, moreHeat] = nodes[place];
  const [reason, step, slurm, setup, serial, cause, causes] =
    Array.from({ length: 7 }, (_, field) => texts[facts[field]] ?? "");
  return {
    reason: reason.includes(cause) ? reason : `${cause}: ${reason}`,
    step: reason.includes(step) ? "" : `Recovery: ${step}`,
    slurm: slurm && `Slurm: ${slurm}`,
    setup: [setup, serial && `serial ${serial}`].filter(Boolean).join(", "),
    causes: causes && `Faults in this period: ${causes}`,
    marks: marks.map(([, , line]) => ({ line: texts[line] })),
    gpus: gpus.map(([gpu, slot, id, last, loaded, missing]) => {
      const own = [...new Set(marks.filter(([at]) => at === gpu).map(([, mark]) => texts[mark]))].filter(Boolean);
      const line = `GPU${gpu} ${texts[slot]} ${texts[id]} ${own.join(" ")}${missing ? " missing" : ""}`;
      return { gpu, slot: texts[slot], id: texts[id], last, loaded, missing, marks: own, line };
    }),
    events: events.map(([time, fault, name, message, gpu, job]) => {
      const head = `${fault ? "fault: " : ""}${texts[name]}`;
      const rest = `${gpu === null ? "" : ` GPU${gpu}`}${job === null ? "" : ` (job ${job})`} ${texts[message]}`;
      return { time, fault, head, rest, line: head + rest };
    }),
    reported: facts[7], outSince: facts[8], heat, moreEvents, moreGpus, moreHeat,
  };
}

function temperatures([lastHour, packed]) {
  const hours = texts[packed].match(/../g).map((pair) => parseInt(pair, 16));
  const known = hours.filter(Boolean);
  if (!known.length) return null;
  const [least, most] = [Math.min(...known), Math.max(...known)];
  const [low, high] = [Math.floor(least / 20) * 20, Math.floor(most / 20) * 20 + 20];
  const x = (hour) => 56 + (526 * hour) / Math.max(hours.length - 1, 1);
  const y = (celsius) => 8 + (100 * (high - celsius)) / (high - low);
  const steps = hours.map((celsius, hour) =>
    celsius ? `${hours[hour - 1] ? "L" : "M"}${x(hour)} ${y(celsius)}h0` : "");
  const label = (at, level, anchor, text) =>
    svg("text", { x: at, y: level, "text-anchor": anchor }, text);
  const summary = `From ${least} to ${most} °C`;
  return svg("svg", { viewBox: "0 0 590 130", role: "img", "aria-label": summary },
    ...[low, (low + high) / 2, high].flatMap((level) => [
      svg("line", { x1: 56, x2: 582, y1: y(level), y2: y(level) }),
      label(50, y(level) + 4, "end", degrees(level)),
    ]),
    svg("path", { d: steps.join("") }),
    label(56, 126, "start", when((lastHour - hours.length + 1) * 3600)),
    label(582, 126, "end", when(lastHour * 3600)));
}

function table(headings, rows) {
  const head = html("tr", "", ...headings.map((heading) => html("th", "", heading)));
  return rows.length ? html("div", "scroll", html("table", "", head, ...rows)) : null;
}

function section(title, content, unshown, whenEmpty) {
  const note = unshown ? `${unshown} more left out, to keep this page small.` : !content && whenEmpty;
  return [html("h3", "", title), content, note && html("p", "soft", note)];
}

function showNode(place, isHit) {
  const node = describe(place);
  const lit = (line) => (isHit(line) ? "hit" : "");
  const paragraph = (classes, line) => line && html("p", `${classes} ${lit(line)}`, line);
  const gpuRow = ({ gpu, slot, id, last, loaded, missing, marks, line }) => html("tr", lit(line),
    html("td", "", String(gpu)), html("td", "", slot),
    html("td", "", id, ...marks.map((mark) => html("b", "is-out", mark))),
    missing ? html("td", "is-out tight", "missing") : html("td", "tight", degrees(last)),
    html("td", "tight", degrees(loaded)));
  const eventRow = ({ time, fault, head, rest, line }) => html("tr", lit(line),
    html("td", "tight soft", when(time)),
    html("td", "text", html("b", fault ? "is-fault" : "", head), html("span", "soft", rest)));
  const standing = [
    blockOf(place),
    node.slurm,
    isOut(place) && `drained or down${node.outSince ? ` since ${when(node.outSince)}` : ""}`,
    node.reported && `last report ${when(node.reported)}`,
  ];
  const status = statusOf(place);
  const old = status === "stale" && node.reported && node.reported < written;
  // The page is read long after it was written, so no reading is of now.
  const headings = ["GPU", "Slot", "Serial", node.reported ? `On ${when(node.reported)}` : "", "Under load"];
  byId("node").replaceChildren(`${names[place]} `, html("span", `sign ${status}`), html("small", "", ` ${status}`));
  byId("about").replaceChildren(html("div", "",
    paragraph("reason", node.reason),
    paragraph("", node.step),
    ...node.marks.map(({ line }) => paragraph("notice", line)),
    paragraph("soft", standing.filter(Boolean).join(" · ")),
    paragraph("soft", node.setup),
    paragraph("soft", node.causes),
    old && html("p", "notice", `What follows was ${age(written - node.reported)} old when this page was written.`),
    ...section("GPUs", table(headings, node.gpus.map(gpuRow)), node.moreGpus, "No report."),
    ...section("Hottest GPU, hour by hour", node.heat && temperatures(node.heat), node.moreHeat, "No readings."),
    ...section("Timeline, in your time zone", table(["Time", "Event"], node.events.map(eventRow)),
      node.moreEvents, "Nothing in this period.")));
  if (!panel.open) panel.showModal();
  panel.scrollTop = 0;
}
