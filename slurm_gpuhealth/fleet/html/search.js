
// What a search means: which nodes it names, and which words they must have.

const MAX_NAMES = 100000;
const STATUSES = ["ok", "warn", "fail", "stale"];
const RANGES = /\[(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)\]/;
const byName = new Map(names.map((name, place) => [name.toLowerCase(), place]));
const shapeOf = (name) => name.replace(/\d/g, "0");
const shapes = new Set([...byName.keys()].map(shapeOf));

const isSet = (piece) => byName.has(piece) || (RANGES.test(piece) && piece[0] !== "[" && piece.split("[").length < 6);

// Add the names of gpu[001-016,020] to the list, until that is full.
function expand(pattern, list) {
  const ranges = RANGES.exec(pattern);
  if (!ranges) return list.push(pattern);
  const [before, after] = [pattern.slice(0, ranges.index), pattern.slice(ranges.index + ranges[0].length)];
  for (const range of ranges[1].split(",")) {
    const [low, high = low] = range.split("-");
    if (+low > +high) list.push(before + `[${range}]` + after); // no node is called so
    for (let number = +low; number <= +high && list.length <= MAX_NAMES; number++) {
      expand(before + String(number).padStart(low.length, "0") + after, list);
    }
  }
}

// Return the names as a node set, which Slurm and -w take.
function fold(list) {
  const kinds = new Map();
  for (const name of list) {
    const [, before, digits, after] = /^(.*?)(\d{1,15})(\D*)$/s.exec(name) ?? [0, name, "", ""];
    const key = `${before}\n${after}\n${!digits}`;
    if (!kinds.has(key)) kinds.set(key, { before, after, numbers: [] });
    kinds.get(key).numbers.push(digits);
  }
  return [...kinds.values()].map(({ before, after, numbers }) => {
    if (numbers.length === 1) return before + numbers[0] + after;
    const spans = [];
    for (const digits of numbers.sort((a, b) => a.length - b.length || a - b)) {
      const last = spans.at(-1);
      if (last && String(+last[1] + 1).padStart(last[0].length, "0") === digits) last[1] = digits;
      else spans.push([digits, digits]);
    }
    return `${before}[${spans.map(([low, high]) => (low === high ? low : `${low}-${high}`))}]${after}`;
  }).join(",");
}

// The most important first.
function linesOf(place) {
  const node = describe(place);
  return [
    { line: node.reason }, { line: node.step }, ...node.marks,
    ...node.events.sort((a, b) => b.fault - a.fault), { line: node.causes },
    ...node.gpus, { line: node.setup }, { line: node.slurm }, { line: blockOf(place) }, { line: names[place] },
  ];
}
let haystacks;
const haystackOf = (place) =>
  linesOf(place).map(({ line }) => line).join("\n").toLowerCase() + (isOut(place) ? "\ndrained or down" : "");

// A word must stand whole if it does so anywhere, or xid-13 would also find xid-137.
function term(word) {
  if (STATUSES.includes(word)) return { has: (place) => statusOf(place) === word, in: () => false };
  if (word === "out") return { has: isOut, in: () => false };
  const whole = new RegExp(`(?<![a-z0-9])${word.replace(/[^\w]/g, "\\$&")}(?![a-z0-9])`);
  const inWhole = (text) => text.includes(word) && whole.test(text);
  const test = haystacks.some(inWhole) ? inWhole : (text) => text.includes(word);
  return { has: (place) => test(haystacks[place]), in: test, inPart: test !== inWhole && word };
}

// Node names and sets add up. Each other word narrows them; commas join its alternatives.
function parse(query) {
  haystacks ??= cells.map((_, place) => haystackOf(place));
  const phrase = query.trim().toLowerCase().replace(/\s+/g, " ");
  const words = phrase.split(" ")
    .map((word) => word.replace(/^["'`]+|["'`:;]+$/g, "").match(/(?:\[[^\]]*\]|[^,])+/g))
    .filter(Boolean);
  const anySet = words.some((pieces) => pieces.some(isSet));
  const listed = [];
  const conditions = [];
  for (const pieces of words) {
    if (anySet && pieces.some((piece) => isSet(piece) || shapes.has(shapeOf(piece)))) {
      for (const piece of pieces) expand(piece, listed);
    } else conditions.push(pieces.map(term));
  }
  const named = new Set(listed.map((name) => byName.get(name)));
  const hasPhrase = (text) => words.length > 1 && conditions.length > 0 && text.includes(phrase);
  const met = (text) => conditions.filter((terms) => terms.some((each) => each.in(text))).length;
  return {
    matches: (place) => hasPhrase(haystacks[place])
      || ((!anySet || named.has(place)) && conditions.every((terms) => terms.some((each) => each.has(place)))),
    // How many of the words a text has.
    score: (text) => met(text.toLowerCase()),
    hasAll: (text) => !anySet && conditions.length > 0 && met(text.toLowerCase()) === conditions.length,
    hasWords: conditions.flat().some((each) => "inPart" in each),
    inPart: conditions.flat().map((each) => each.inPart).filter(Boolean),
    absent: [...new Set(listed.filter((name) => !byName.has(name)))],
    tooMany: listed.length > MAX_NAMES,
  };
}
